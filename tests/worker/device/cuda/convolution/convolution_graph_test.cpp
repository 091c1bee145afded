// Asks the real cuDNN for plans. In its deviceless mode a description stands in for the card.

#include "worker/device/cuda/convolution/convolution_graph.h"

#include <map>
#include <optional>

#include "tests/support/catch.h"
#include "tests/worker/device/cuda/real_cudnn.h"
#include "worker/device/cuda/convolution/workspace_limit.h"
#include "worker/nn/networks.h"

namespace paceline::cuda {
namespace {

#if CUDNN_VERSION >= 90800

constexpr std::size_t kCardBytes = std::size_t{80} << 30;

struct Card {
  const char* name;
  int version;
  int multiprocessors;
  int shared_bytes;
  int l2_mebibytes;
  int megahertz;
  int memory_megahertz;
};

constexpr Card kA100{"NVIDIA A100-SXM4-80GB", 800, 108, 166'912, 40, 1410, 1593};
constexpr Card kH100{"NVIDIA H100 80GB HBM3", 900, 132, 232'448, 50, 1980, 2619};

// The fields are those that cuDNN demands when it reads a description.
BackendDescriptor describe_card(const Card& card) {
  const std::map<std::string, std::int64_t> numbers{
      {"cudaDeviceId", 0},
      {"deviceVer", card.version},
      {"driverVer", CUDART_VERSION},
      {"isTccDriver", 0},
      {"l2CacheSize", card.l2_mebibytes << 20},
      {"maxCtasPerSM", 32},
      {"maxRegistersPerSM", 65'536},
      {"maxSharedMemoryPerBlock", 49'152},
      {"maxSharedMemoryPerBlockOptin", card.shared_bytes},
      {"maxThreadsPerBlock", 1024},
      {"maxThreadsPerSM", 2048},
      {"memClockRateKHz", card.memory_megahertz * 1000},
      {"multiProcessorCount", card.multiprocessors},
      {"oversizedSharedMemoryPerBlock", 0},
      {"pciDeviceId", 0},
      {"regsPerBlock", 65'536},
      {"reservedSharedMemoryPerBlock", 1024},
      {"smClockRateKHz", card.megahertz * 1000},
      {"supportCoopLaunch", 1},
      {"totalGlobalMem", kCardBytes},
      {"warpSize", 32}};
  std::string json = R"({"maxBlockSize":[1024,1024,64],"maxGridSize":[2147483647,65535,65535],)";
  for (const auto& [name, value] : numbers) json += fmt::format(R"("{}":{},)", name, value);
  json += fmt::format(R"("deviceName":"{}"}})", card.name);
  BackendDescriptor description(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR);
  description.set(CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION,
                  std::vector<char>(json.c_str(), json.c_str() + json.size() + 1));
  description.finalize("the card");
  return description;
}

// The first engine that the heuristics recommend and whose plan fits the workspace, as
// --deterministic would take it. Empty if there is none.
std::optional<ExecutionPlan> first_plan(const BackendDescriptor& card,
                                        const ConvolutionProblem& problem, bool deterministic,
                                        bool tensor_cores) {
  const PlanTarget target{.description = &card};
  for (Engine& engine : find_engines(target, problem, deterministic)) {
    if (!engine.recommended || engine.compiles || (tensor_cores && !engine.tensor_cores)) continue;
    try {
      ExecutionPlan plan(target, std::move(engine));
      if (WorkspaceLimit(kCardBytes).admits(plan.workspace_bytes())) return plan;
    } catch (const Error& refusal) {
      UNSCOPED_INFO(refusal.what());
    }
  }
  return std::nullopt;
}

struct ConvolutionLayer {
  Convolution operation;
  ImageShape input;
};

// By their summaries, so that each shape comes once.
std::map<std::string, ConvolutionLayer> all_convolutions() {
  std::vector<NetworkOptions> networks{{"resnet", 20, {3, 28, 28}, 10},
                                       {"resnet", 18, {3, 224, 224}, 1000},
                                       {"convnet", 0, {1, 28, 28}, 10},
                                       {"lenet", 0, {1, 28, 28}, 10}};
  for (const std::string& name : network_names()) {
    networks.push_back({name, name == "resnet" ? 50 : 0, {3, 224, 224}, 1000});
  }
  std::map<std::string, ConvolutionLayer> found;
  for (const NetworkOptions& network : networks) {
    const Graph graph = build_network(network);
    for (const Layer& layer : graph.layers()) {
      if (const auto* operation = std::get_if<Convolution>(&layer.operation)) {
        const ImageShape input = graph.layers()[layer.inputs.front()].output;
        found.insert({summarize(*operation, input), {*operation, input}});
      }
    }
  }
  return found;
}

std::vector<ConvolutionProblem> problems_of(const ConvolutionLayer& layer, DType type, int batch) {
  const ConvolutionForm form = forms_for(layer.operation, layer.input, type).at(0);
  std::vector<ConvolutionProblem> problems{{form, Direction::kOutput, batch},
                                           {form, Direction::kInput, batch},
                                           {form, Direction::kInput, batch, true},
                                           {form, Direction::kWeights, batch}};
  if (layer.operation.bias && layer.operation.activation == Activation::kRelu) {
    problems.push_back({.form = form, .samples = batch, .fuses_bias_relu = true});
  }
  return problems;
}

void check_all_networks(const Card& card) {
  const BackendDescriptor description = describe_card(card);
  const auto layers = all_convolutions();
  CHECK(layers.size() > 50);
  for (const auto& [summary, layer] : layers) {
    for (const DType type : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
      for (const ConvolutionProblem& problem : problems_of(layer, type, 256)) {
        CAPTURE(summary, name_of(type), problem.direction, problem.accumulates,
                problem.fuses_bias_relu);
        // A first layer may lack TF32, and fused tensor cores, without which it is not fused.
        const bool tensor_cores =
            layer.input.channels >= 8 || (type != DType::kFloat32 && !problem.fuses_bias_relu);
        CHECK(first_plan(description, problem, true, tensor_cores).has_value());
      }
    }
  }
}

TEST_CASE("cuDNN plans every convolution of every network on an A100") {
  if (open_real_cudnn() < 9'08'00) SKIP_TEST("deviceless mode needs cuDNN 9.8");
  check_all_networks(kA100);
}

TEST_CASE("cuDNN plans every convolution of every network on an H100") {
  if (open_real_cudnn() < 9'08'00) SKIP_TEST("deviceless mode needs cuDNN 9.8");
  check_all_networks(kH100);
}

TEST_CASE("cuDNN plans short batches and every form of a first layer") {
  if (open_real_cudnn() < 9'08'00) SKIP_TEST("deviceless mode needs cuDNN 9.8");
  const BackendDescriptor card = describe_card(kH100);
  for (const Window& window : {Window{7, 2, 3}, Window{11, 4, 2}, Window{3, 1, 1}}) {
    for (const DType type : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
      for (const ConvolutionForm& form : forms_for({64, window}, {3, 224, 224}, type)) {
        for (const int samples : {1, 83}) {
          CAPTURE(window.size, name_of(type), form.input.channels, samples);
          CHECK(first_plan(card, {form, Direction::kOutput, samples}, false, false).has_value());
          CHECK(first_plan(card, {form, Direction::kWeights, samples}, false, false).has_value());
        }
      }
    }
  }
}

TEST_CASE("cuDNN has no plan for a wrong shape or for a type that the card lacks") {
  if (open_real_cudnn() < 9'08'00) SKIP_TEST("deviceless mode needs cuDNN 9.8");
  const auto plans = [](const Card& card, const ConvolutionForm& form) {
    try {
      return first_plan(describe_card(card), {form, Direction::kOutput, 256}, true, true)
          .has_value();
    } catch (const Error&) {
      return false;
    }
  };
  ConvolutionForm form = forms_for({64, {3, 1, 1}}, {64, 56, 56}, DType::kBFloat16).at(0);
  CHECK(plans(kH100, form));
  CHECK_FALSE(plans({"Tesla T4", 750, 40, 65'536, 4, 1590, 5001}, form));
  form.output.height += 1;
  CHECK_FALSE(plans(kH100, form));
}

TEST_CASE("fewer of cuDNN's engines are left when results must repeat") {
  if (open_real_cudnn() < 9'08'00) SKIP_TEST("deviceless mode needs cuDNN 9.8");
  const BackendDescriptor card = describe_card(kA100);
  const ConvolutionProblem problem{forms_for({64, {3, 1, 1}}, {64, 56, 56}, DType::kFloat32).at(0),
                                   Direction::kWeights, 256};
  CHECK(find_engines({.description = &card}, problem, true).size() <
        find_engines({.description = &card}, problem, false).size());
}

#else

TEST_CASE("cuDNN plans every convolution of every network") {
  SKIP_TEST("deviceless mode needs cuDNN 9.8");
}

#endif

TEST_CASE("only cuDNN's first choice raises the limit on the workspace") {
  constexpr std::size_t kGib = std::size_t{1} << 30;
  WorkspaceLimit raised(48 * kGib);
  CHECK_FALSE(raised.admits(5 * kGib));
  CHECK(raised.admits(3 * kGib));
  CHECK_FALSE(raised.admits(3 * kGib + 1));
  WorkspaceLimit usual(48 * kGib);
  CHECK(usual.admits(0));
  CHECK(usual.admits(kGib));
  CHECK_FALSE(usual.admits(kGib + 1));
  CHECK_FALSE(WorkspaceLimit(48 * kGib, 100).admits(101));
}

TEST_CASE("cuDNN takes a convolution's arrays with and without a bias and a workspace") {
  open_real_cudnn();
  alignas(16) static std::byte memory[80];
  CHECK_NOTHROW(describe_arrays({memory, memory + 16, memory + 32}, nullptr));
  CHECK_NOTHROW(describe_arrays({memory, memory + 16, memory + 32, memory + 48}, memory + 64));
}

}  // namespace
}  // namespace paceline::cuda
