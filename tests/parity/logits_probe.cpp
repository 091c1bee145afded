// Prints a network's logits for the checks in Python, as raw float32 on standard output: first with
// the batch's statistics, then with the running ones.
//
// usage: logits_probe NETWORK CLASSES BATCH SIDE WEIGHTS.safetensors [LAYERS] < RGB-PIXELS

#include <cstdio>
#include <string>
#include <vector>

#include "common/base/error.h"
#include "common/tensor/safetensors.h"
#include "worker/device/cpu/cpu_device.h"
#include "worker/nn/networks.h"
#include "worker/nn/replica.h"

namespace paceline {
namespace {

std::vector<float> load_weights(const Graph& graph, const std::string& path) {
  const SafetensorsReader reader(path);
  std::vector<float> weights(graph.parameter_floats());
  for (const Parameter& parameter : graph.parameters()) {
    const std::vector<float> values = reader.read_floats(parameter.name);
    if (reader.find(parameter.name)->shape != shape_in_file(parameter.layout)) {
      fail("{} has another shape in {}", parameter.name, path);
    }
    to_memory_order(parameter.layout, values, {&weights[parameter.offset], parameter.count});
  }
  return weights;
}

void probe(const std::vector<std::string>& arguments) {
  if (arguments.size() != 5 && arguments.size() != 6)
    fail("usage: logits_probe NETWORK CLASSES BATCH SIDE WEIGHTS [LAYERS] < PIXELS");
  const int batch = std::stoi(arguments[2]);
  const int side = std::stoi(arguments[3]);
  const Graph graph =
      build_network({.name = arguments[0],
                     .num_layers = arguments.size() > 5 ? std::stoi(arguments[5]) : 0,
                     .input = {3, side, side},
                     .classes = std::stoi(arguments[1]),
                     .dropout = 0.0F});
  std::vector<float> weights = load_weights(graph, arguments[4]);
  std::vector<std::uint8_t> images(graph.input().size() * batch);
  if (std::fread(images.data(), 1, images.size(), stdin) != images.size())
    fail("too few pixels on standard input");
  const std::vector<std::int32_t> labels(batch);
  BatchMetrics metrics;

  const auto device = make_cpu_device({});
  Replica replica(*device, graph,
                  {.batch = batch,
                   .weights = weights.data(),
                   .mean = {123.675F, 116.28F, 103.53F},
                   .deviation = {58.395F, 57.12F, 57.375F},
                   .trains = false});
  const auto stream = device->make_stream();
  for (const bool training : {true, false}) {
    replica.begin({.training = training,
                   .live = batch,
                   .images = images.data(),
                   .labels = labels.data(),
                   .metrics = &metrics});
    for (std::size_t layer = 0; layer < graph.layers().size(); ++layer)
      replica.forward(*stream, layer);
    stream->synchronize();
    std::fwrite(replica.logits(), sizeof(float) * graph.classes(), batch, stdout);
  }
}

}  // namespace
}  // namespace paceline

int main(int argc, char** argv) {
  try {
    paceline::probe({argv + 1, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
