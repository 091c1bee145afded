#include "worker/nn/memory_plan.h"

#include <algorithm>
#include <limits>
#include <map>

#include "common/base/random.h"
#include "tests/support/catch.h"
#include "worker/nn/networks.h"
#include "worker/nn/replica.h"

namespace paceline {
namespace {

// Follows a pass through a plan, and knows which array each part of the arena holds.
class Rehearsal {
 public:
  Rehearsal(const Graph& graph, bool trains)
      : layers_(graph.layers()), plan_(plan_memory(graph, trains)) {}

  // Each step writes before it reads, which also catches an overlap within the step.
  void forward(std::size_t i) {
    write(output(i));
    for (const std::size_t input : layers_[i].inputs) read(output(input));
  }

  void backward(std::size_t i) {
    const Layer& layer = layers_[i];
    const bool loss = i + 1 == layers_.size();
    if (!loss && !plan_.layers[i].gradient) {
      REQUIRE(layer.parameters.empty());
      return;
    }
    const std::size_t input = layer.inputs[0];
    if (plan_.layers[input].gradient) {
      REQUIRE(plan_.layers[i].accumulates == holds(gradient(input)));
      write(gradient(input));
    }
    if (!loss) read(gradient(i));
    if (backward_reads(layer.operation).input) read(output(input));
    if (backward_reads(layer.operation).output) read(output(i));
    if (layer.inputs.size() > 1) {
      REQUIRE(gradient(layer.inputs[1]).begin == gradient(i).begin);
      write(gradient(layer.inputs[1]));
    }
  }

  void read_logits() const { read(output(layers_.back().inputs[0])); }

 private:
  struct Array {
    std::string name;
    std::uint64_t begin = 0;
    std::uint64_t end = 0;
  };

  Array array(const char* what, std::size_t i, std::uint64_t offset) const {
    return {what + layers_[i].name, offset, offset + layers_[i].output.size()};
  }
  Array output(std::size_t i) const { return array("output of ", i, plan_.layers[i].output); }
  Array gradient(std::size_t i) const {
    return array("gradient of ", i, plan_.layers[i].gradient.value());
  }

  bool holds(const Array& wanted) const { return intact_.contains(wanted.name); }

  void read(const Array& wanted) const {
    if (!holds(wanted)) FAIL("the " << wanted.name << " is read but not there");
  }

  void write(const Array& fresh) {
    REQUIRE(fresh.end <= plan_.size);
    std::erase_if(intact_, [&](const auto& old) {
      return std::max(old.second.begin, fresh.begin) < std::min(old.second.end, fresh.end);
    });
    intact_[fresh.name] = fresh;
  }

  const std::vector<Layer>& layers_;
  MemoryPlan plan_;
  std::map<std::string, Array> intact_;
};

TEST_CASE("no array is overwritten before its last use in any network at random sizes") {
  const bool trains = GENERATE(true, false);
  Random random(5);
  const auto between = [&](int low, int high) {
    return low + static_cast<int>(random.below(high - low + 1));
  };
  for (const std::string& name : network_names()) {
    for (const int depth : {18, 50, 101}) {
      const Graph graph = build_network({name,
                                         name == "resnet" ? depth : 0,
                                         {between(1, 4), between(70, 300), between(70, 300)},
                                         between(1, 5000)});
      CAPTURE(name, trains, graph.input().height, graph.input().width);
      Rehearsal rehearsal(graph, trains);
      for (std::size_t i = 0; i < graph.layers().size(); ++i) rehearsal.forward(i);
      for (std::size_t i = graph.layers().size(); trains && i-- > 0;) rehearsal.backward(i);
      rehearsal.read_logits();
    }
  }
}

TEST_CASE("gradients need almost no room of their own and inference needs little at all") {
  const Graph graph = build_network({"resnet50", 0, {3, 224, 224}, 1000});
  std::uint64_t activations = 0;
  for (const Layer& layer : graph.layers()) activations += layer.output.size();
  CHECK(plan_memory(graph, true).size < activations);
  CHECK(plan_memory(graph, false).size < activations / 8);
}

TEST_CASE("the memory estimate covers the plan and saturates instead of overflowing") {
  const Graph graph = build_network({"resnet50", 0, {3, 224, 224}, 1000});
  const std::uint64_t planned = plan_memory(graph, true).size * sizeof(float) * 16;
  CHECK(Replica::memory_needed(graph, 16) > planned);
  CHECK(Replica::memory_needed(graph, 16) < planned + planned / 5);

  const Graph huge = build_network({"vgg16", 0, {4096, 65536, 65536}, 1 << 24});
  CHECK(Replica::memory_needed(huge, std::numeric_limits<int>::max()) ==
        std::numeric_limits<std::uint64_t>::max());
}

}  // namespace
}  // namespace paceline
