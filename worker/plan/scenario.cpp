#include "worker/plan/scenario.h"

namespace paceline {

ModelledJob Scenario::at(int workers) const {
  ModelledJob sized = job;
  sized.workers = workers;
  sized.shared_servers = shared_servers.value_or(sized.worker_hosts());
  sized.dedicated_servers = dedicated_servers;
  return sized;
}

std::vector<LayerCost> layers_of(const NetworkOptions& network) {
  const Graph graph = build_network(network);
  std::vector<LayerCost> layers;
  for (const Layer& layer : graph.layers()) {
    if (layer.parameters.empty()) continue;
    LayerCost& cost = layers.emplace_back();
    cost.work = multiply_adds(layer.operation, graph.layers()[layer.inputs.front()].output);
    for (const std::size_t index : layer.parameters) {
      cost.elements += static_cast<double>(graph.parameters()[index].count);
    }
  }
  return layers;
}

}  // namespace paceline
