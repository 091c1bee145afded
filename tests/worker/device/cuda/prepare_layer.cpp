// Usage: prepare_layer LAYER DTYPE fastest|deterministic|library
// Opens GPU 0 as for another library's tensors, and copies a value there and back. Then it prepares
// one layer, and prints how that is computed.

#include <fmt/core.h>

#include <map>
#include <string>

#include "common/base/error.h"
#include "worker/device/gpus.h"
#include "worker/device/operations.h"

namespace paceline {
namespace {

void copy_through(Device& device) {
  const int sent = 42;
  int arrived = 0;
  const Memory memory = device.allocate(sizeof(sent));
  const std::unique_ptr<Stream> stream = device.make_stream();
  stream->copy(&sent, memory.get(), sizeof(sent));
  stream->copy(memory.get(), &arrived, sizeof(sent));
  stream->synchronize();
  fmt::print("copied {} through {}\n", arrived, device.description());
}

void prepare(const std::string& layer, DType type, const std::string& tuning) {
  const std::map<std::string, Operation> layers{
      {"plain", Convolution{16, {3, 2, 1}}},
      {"first", Convolution{16, {3, 2, 1}}},
      {"accumulating", Convolution{16, {3, 2, 1}}},
      {"bias-relu", Convolution{16, {3, 1, 1}, true, Activation::kRelu}},
      {"batch-norm", BatchNorm{.relu = true}},
      {"response-norm", LocalResponseNorm{.alpha = 4}}};
  const std::map<std::string, Tuning> tunings{{"fastest", Tuning::kFastest},
                                              {"deterministic", Tuning::kDeterministic},
                                              {"library", Tuning::kLibrary}};
  const ImageShape input{layer == "first" ? 3 : 8, 9, 7};
  const auto devices = open_gpus({.ordinals = {0}, .tuning = tunings.at(tuning)});
  copy_through(*devices.front());
  const auto kernel =
      devices.front()->operations().prepare({.operation = layers.at(layer),
                                             .input = input,
                                             .output = output_shape(layers.at(layer), input),
                                             .batch = 4,
                                             .type = type,
                                             .accumulates = layer == "accumulating"});
  fmt::print("method [{}] fallback [{}]\n", kernel->method(), kernel->fallback());
}

}  // namespace
}  // namespace paceline

int main(int count, char** words) {
  try {
    if (count != 4) paceline::fail("a layer, a type and a tuning are needed");
    paceline::prepare(words[1], paceline::parse_dtype(words[2]), words[3]);
  } catch (const std::exception& error) {
    fmt::print("error: {}\n", error.what());
    return 1;
  }
}
