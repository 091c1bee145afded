#include "worker/train/input/input_description.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "common/base/json.h"
#include "common/base/units.h"

namespace paceline {
namespace {

std::string in_words(const Augmentation& a) {
  std::vector<std::string> parts;
  if (a.random_resized_crop) {
    parts.push_back(fmt::format("random resized crop (area {:g} to {:g}, aspect {:.3g} to {:.3g})",
                                a.min_area, a.max_area, a.min_aspect, a.max_aspect));
  }
  if (a.resize > 0) parts.push_back(fmt::format("shorter side to {}", a.resize));
  if (a.pad > 0) parts.push_back(fmt::format("pad {} with {}", a.pad, a.fill));
  if (a.random_crop) {
    parts.emplace_back("random crop");
  } else if (!a.random_resized_crop && !parts.empty()) {
    parts.emplace_back("centre crop");
  }
  if (a.mirror) parts.emplace_back("mirror");
  for (const auto& [name, amount] :
       {std::pair("brightness", a.colour.brightness), std::pair("contrast", a.colour.contrast),
        std::pair("saturation", a.colour.saturation),
        std::pair("PCA lighting", a.colour.lighting)}) {
    if (amount > 0) parts.push_back(fmt::format("{} {:g}", name, amount));
  }
  return parts.empty() ? "as stored" : fmt::format("{}", fmt::join(parts, ", "));
}

// A float as the short decimal that it was written as.
std::vector<double> decimals(const std::vector<float>& values) {
  std::vector<double> out;
  for (const float value : values) out.push_back(parse_json(fmt::format("{}", value)));
  return out;
}

}  // namespace

std::string describe_input(const Dataset& data, const Augmentation& augmentation) {
  return fmt::format("{}, labels {:08x}; {}", format_count(data.size(), "image"),
                     data.fingerprint() >> 32, in_words(augmentation));
}

std::string describe_input_json(const Settings& settings, std::vector<std::string> class_names,
                                int label_offset) {
  const ImageShape input = settings.network.input;
  const Preprocessing& preprocessing = settings.preprocessing;
  const int resize = preprocessing.validation.resize;
  class_names.resize(std::min<std::size_t>(class_names.size(), settings.network.classes));
  const std::string order =
      !class_names.empty() ? "output i stands for class_names[i]"
      : label_offset == 0
          ? "output i stands for label i of the training data"
          : fmt::format("output i stands for label i{:+} of the training data", -label_offset);
  return to_text(Json{{"class_order", order},
                      {"class_names", class_names.empty() ? Json() : Json(class_names)},
                      {"input",
                       {{"channels", input.channels},
                        {"height", input.height},
                        {"width", input.width},
                        {"colour", input.channels == 1 ? "grey" : "RGB"}}},
                      {"preprocessing",
                       {{"resize_shorter_side", resize > 0 ? Json(resize) : Json()},
                        {"interpolation", "antialiased bilinear"},
                        {"crop", "centre"},
                        {"exif_orientation", "ignored"},
                        {"pixel_range", {0, 255}},
                        {"mean", decimals(preprocessing.mean)},
                        {"std", decimals(preprocessing.deviation)}}}},
                 -1);
}

std::vector<std::string> class_names_of_model(const std::filesystem::path& path) {
  try {
    return read_json(path).at("class_names");
  } catch (const Json::exception&) {
    return {};
  }
}

}  // namespace paceline
