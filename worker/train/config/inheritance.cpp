#include "worker/train/config/inheritance.h"

#include "common/base/json.h"

namespace paceline {

NLOHMANN_JSON_SERIALIZE_ENUM(Inheritance::Origin,
                             {{Inheritance::Origin::kUndescribed, "undescribed"},
                              {Inheritance::Origin::kDescribed, "described"},
                              {Inheritance::Origin::kMxnet, "mxnet"},
                              {Inheritance::Origin::kUnmarkedParams, "unmarked params"},
                              {Inheritance::Origin::kBesideOther, "beside another"}})

std::string encode(const Inheritance& inheritance) {
  const std::optional<ImageShape>& input = inheritance.input;
  return to_line({{"origin", inheritance.origin},
                  {"file", inheritance.file},
                  {"network", inheritance.network},
                  {"num_layers", inheritance.num_layers},
                  {"input", input ? Json{input->channels, input->height, input->width} : Json()},
                  {"classes", inheritance.classes},
                  {"class_names", inheritance.class_names},
                  {"label_offset", inheritance.label_offset},
                  {"resize", inheritance.resize ? Json(*inheritance.resize) : Json()},
                  {"mean", inheritance.mean},
                  {"std", inheritance.deviation}});
}

Inheritance decode_inheritance(const std::string& text) {
  const Json json = parse_json(text);
  Inheritance inheritance{.origin = json.at("origin"),
                          .file = json.at("file"),
                          .network = json.at("network"),
                          .num_layers = json.at("num_layers"),
                          .classes = json.at("classes"),
                          .class_names = json.at("class_names"),
                          .label_offset = json.at("label_offset"),
                          .mean = json.at("mean"),
                          .deviation = json.at("std")};
  if (const Json& input = json.at("input"); !input.is_null()) {
    inheritance.input = {input.at(0), input.at(1), input.at(2)};
  }
  if (const Json& resize = json.at("resize"); !resize.is_null()) {
    inheritance.resize = resize.get<int>();
  }
  return inheritance;
}

}  // namespace paceline
