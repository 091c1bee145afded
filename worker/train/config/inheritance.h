#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "worker/image_shape.h"

namespace paceline {

// What a run takes over with its first weights, unless flags say otherwise. What is empty or zero
// is not known.
struct Inheritance {
  enum class Origin : std::uint8_t {
    kUndescribed,     // random weights, or a safetensors file that tells nothing
    kDescribed,       // by a model.json or the like, which the fields below come from
    kMxnet,           // a .params file with a -symbol.json
    kUnmarkedParams,  // a .params file on its own, which MXNet or Paceline may have written
    kBesideOther,     // it fits the model.json of another file, which may or may not hold for it
  };

  Origin origin = Origin::kUndescribed;
  std::string file;  // of the weights, on worker 0's host

  std::string network;
  int num_layers = 0;
  std::optional<ImageShape> input;
  int classes = 0;
  std::vector<std::string> class_names;
  int label_offset = 0;
  std::optional<int> resize;  // none: its images were raw ones, and had the input's size
  std::vector<float> mean;
  std::vector<float> deviation;

  bool operator==(const Inheritance&) const = default;
};

// JSON, for other workers and for checkpoints.
std::string encode(const Inheritance& inheritance);

// Throws std::exception unless `encode` could have written `text`.
Inheritance decode_inheritance(const std::string& text);

}  // namespace paceline
