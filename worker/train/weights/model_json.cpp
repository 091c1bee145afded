#include "worker/train/weights/model_json.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <set>
#include <stdexcept>

#include "common/base/error.h"
#include "common/base/json.h"
#include "common/files/input_file.h"
#include "common/tensor/safetensors.h"
#include "worker/nn/describe.h"
#include "worker/nn/networks.h"

namespace paceline {
namespace {

constexpr int kModelFormat = 1;
constexpr std::string_view kNumberedOrder = "output i stands for label i";

// A float as the short decimal that it was written as.
std::vector<double> decimals(const std::vector<float>& values) {
  std::vector<double> out;
  for (const float value : values) out.push_back(parse_json(fmt::format("{}", value)));
  return out;
}

std::string class_order(bool named, int label_offset) {
  if (named) return "output i stands for class_names[i]";
  return fmt::format("{}{} of the training data", kNumberedOrder,
                     label_offset == 0 ? "" : fmt::format("{:+}", -label_offset));
}

// The first release stated it only in words.
int label_offset_in(const Json& json) {
  if (json.contains("label_offset")) return json["label_offset"];
  const std::string order = json.value("class_order", "");
  const bool shifted = order.starts_with(kNumberedOrder) && order[kNumberedOrder.size()] != ' ';
  return shifted ? -std::stoi(order.substr(kNumberedOrder.size())) : 0;
}

void require_possible(const Inheritance& model) {
  const auto require = [](bool holds, const char* what) {
    if (!holds) throw std::invalid_argument(what);
  };
  const auto channels = static_cast<std::size_t>(model.input.value().channels);
  require(model.mean.size() == channels && model.deviation.size() == channels,
          "mean and std need a value for each channel");
  require(std::ranges::all_of(model.mean, [](float value) { return std::isfinite(value); }) &&
              std::ranges::all_of(model.deviation,
                                  [](float value) { return std::isnormal(value) && value > 0; }),
          "mean must be finite, and std above 0");
  require(model.resize >= 0 || !model.resize, "resize_shorter_side is negative");
  require(std::ssize(model.class_names) <= model.classes, "it names more than num_classes");
  require(std::set(model.class_names.begin(), model.class_names.end()).size() ==
              model.class_names.size(),
          "class_names has a name twice");
  build_network({model.network, model.num_layers, *model.input, model.classes});
}

ModelDescription parse_description(const Json& json) {
  if (const int format = json.at("format"); format != kModelFormat) {
    throw std::invalid_argument(
        fmt::format("it has format {}, and this release reads {}", format, kModelFormat));
  }
  const Json& input = json.at("input");
  const Json& preprocessing = json.at("preprocessing");
  Inheritance model{.origin = Inheritance::Origin::kDescribed,
                    .network = json.at("network"),
                    .input = {{input.at("channels"), input.at("height"), input.at("width")}},
                    .classes = json.at("num_classes"),
                    .label_offset = label_offset_in(json),
                    .mean = preprocessing.at("mean"),
                    .deviation = preprocessing.at("std")};
  if (const Json& depth = json.at("num_layers"); !depth.is_null()) model.num_layers = depth;
  if (const Json& names = json.at("class_names"); !names.is_null()) names.get_to(model.class_names);
  if (const Json& resize = preprocessing.at("resize_shorter_side"); !resize.is_null()) {
    model.resize = resize.get<int>();
  } else if (!preprocessing.value("images_had_input_size", model.input->channels == 1)) {
    model.resize = 0;
  }
  require_possible(model);
  if (!json.contains("params")) return {model, std::nullopt};
  const Json& stamp = json["params"];
  return {model, ParamsStamp{stamp.at("run"), {stamp.at("bytes"), stamp.at("crc32")}}};
}

}  // namespace

std::string format_model_json(const Settings& settings, const Graph& graph,
                              std::vector<std::string> class_names, int label_offset) {
  const int depth = settings.network.num_layers;
  const ImageShape input = settings.network.input;
  const Preprocessing& preprocessing = settings.preprocessing;
  const int resize = preprocessing.validation.resize;
  class_names.resize(std::min<std::size_t>(class_names.size(), settings.network.classes));
  return to_text(Json{{"format", kModelFormat},
                      {"network", settings.network.name},
                      {"num_layers", depth > 0 ? Json(depth) : Json()},
                      {"num_classes", graph.classes()},
                      {"class_order", class_order(!class_names.empty(), label_offset)},
                      {"class_names", class_names.empty() ? Json() : Json(class_names)},
                      {"label_offset", label_offset},
                      {"input",
                       {{"channels", input.channels},
                        {"height", input.height},
                        {"width", input.width},
                        {"colour", input.channels == 1 ? "grey" : "RGB"}}},
                      {"preprocessing",
                       {{"resize_shorter_side", resize > 0 ? Json(resize) : Json()},
                        {"images_had_input_size", preprocessing.images_have_input_size},
                        {"interpolation", "antialiased bilinear"},
                        {"crop", "centre"},
                        {"exif_orientation", "applied"},
                        {"pixel_range", {0, 255}},
                        {"mean", decimals(preprocessing.mean)},
                        {"std", decimals(preprocessing.deviation)}}},
                      {"layers", parse_json(describe_json(graph))}},
                 2);
}

std::string with_stamp(const std::string& model_json, const ParamsStamp& stamp) {
  Json json = parse_json(model_json);
  json["params"] = {
      {"run", stamp.run}, {"bytes", stamp.checksum.bytes}, {"crc32", stamp.checksum.crc}};
  return to_text(json, 2);
}

std::optional<ModelDescription> read_model_json(const std::filesystem::path& path) {
  if (std::error_code error; !std::filesystem::exists(path, error) && !error) return std::nullopt;
  const InputFile file(path);  // which names the cause if it cannot be opened
  const Json json = read_json(file.path());
  try {
    if (json.is_discarded()) throw std::invalid_argument("it is not JSON, or is beyond its limits");
    if (!json.contains("class_order") || !json.contains("network")) return std::nullopt;
    return parse_description(json);
  } catch (const std::exception& error) {
    fail(
        "cannot use {}, which tells how the weights beside it were trained: {:.300}\n  Restore it, "
        "or move it away and give the flags that they were trained with.",
        path.string(), error.what());
  }
}

std::optional<ModelDescription> read_embedded_description(const std::filesystem::path& weights) {
  const SafetensorsReader file(weights);
  if (file.description().empty()) return std::nullopt;
  try {
    return parse_description(parse_json(file.description()));
  } catch (const std::exception& error) {
    fail("cannot use the description in {}: {:.300}\n  Copy its model.json to {}.",
         weights.string(), error.what(), description_path(weights).string());
  }
}

}  // namespace paceline
