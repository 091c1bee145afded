// When NVIDIA's libraries are opened, and where they are found.

#include <sys/auxv.h>

#include "tests/worker/device/cuda/real_cudnn.h"
#include "tests/worker/device/cuda/simulated_runs.h"

namespace paceline::test {
namespace {

namespace fs = std::filesystem;

TEST_CASE("tensors need neither cuDNN nor cuBLAS and the first layer does") {
  const auto [quirk, name] = GENERATE(table<const char*, const char*>(
      {{"no-cudnn", "cuDNN is missing"}, {"no-cublas", "cuBLAS is missing"}}));
  const Finished finished = simulate({PREPARE_LAYER, "plain", "float32", "fastest"}, quirk);
  CHECK(finished.status == 1);
  CHECK_THAT(finished.output, Says("copied 42 through gpu:0") && Says(name));
}

TEST_CASE("a worker without cuDNN fails at once with advice that spares PyTorch") {
  const TempDir folder;
  Words command =
      words("--network mlp --benchmark 1 --max-steps 1 --gpus 0", {"--out", folder / "run"});
  command.insert(command.begin(), program("paceline-worker"));
  const Finished finished = simulate(command, "no-cudnn");
  CHECK(finished.status == 1);
  CHECK_THAT(finished.output, Says("cuDNN is missing") && Says("new virtual environment") &&
                                  Says("Do not install it beside a PyTorch for another version"));
  CHECK_FALSE(fs::exists(folder / "run"));
}

TEST_CASE("the module loads none of NVIDIA's libraries until it is told of layers") {
  const std::map<std::string, std::string> variables{
      {"PACELINE_CUDA_MODULE", program("../lib/libpaceline-cuda.so")},
      {"CUDA_VISIBLE_DEVICES", "-1"},
      {"LD_DEBUG", "files"}};
  const Finished tensors =
      Process({PREPARE_LAYER, "plain", "float32", "fastest"}, variables).finish();
  CHECK(tensors.count("error: this host has no NVIDIA driver") + tensors.count("finds no GPU") ==
        1);
  CHECK(tensors.count("file=libcudnn") + tensors.count("file=libcublas") == 0);
  const Finished layers =
      Process({program("paceline-worker"), "--network", "mlp", "--benchmark", "1", "--gpus", "0"},
              variables)
          .finish();
  CHECK(layers.count("has no NVIDIA driver, so") + layers.count("finds no GPU") == 1);
  CHECK(layers.count("file=libcudnn") > 0);
}

// The program that loads this one. Told so, it leaves out the system's list of libraries.
std::string loader() {
  Dl_info info{};
  ::dladdr(reinterpret_cast<void*>(::getauxval(AT_BASE)), &info);
  return info.dli_fname;
}

TEST_CASE("cuDNN plans with its parts and NVRTC laid out as pip's wheels are") {
  if (cuda::open_real_cudnn() < 9'08'00) SKIP_TEST("deviceless mode needs cuDNN 9.8");
  const fs::path built = fs::path(BUILT_CUDNN).parent_path();
  if (!fs::exists(built / "libnvrtc.so") || built.string().starts_with("/usr/lib")) {
    SKIP_TEST("it needs cuDNN and NVRTC in one folder that is not the loader's own");
  }
  if (Process({"/usr/bin/env", "python3", "-V"}).finish().status != 0)
    SKIP_TEST("there is no python3");
  const TempDir packages;
  const fs::path cudnn = packages / "nvidia/cudnn/lib";
  const fs::path toolkit =
      packages / "nvidia" / ("cu" + std::to_string(CUDART_VERSION / 1000)) / "lib";
  fs::create_directories(cudnn);
  fs::create_directories(toolkit);
  for (const fs::path& file : fs::directory_iterator(built)) {
    const std::string name = file.filename();
    if (name.starts_with("libcudnn")) fs::create_symlink(file, cudnn / name);
    if (name.starts_with("libnvrtc") || name.starts_with("libcublas")) {
      fs::create_symlink(file, toolkit / name);
    }
  }
  const Finished finished =
      Process({loader(), "--inhibit-cache", fs::read_symlink("/proc/self/exe"),
               "fewer of cuDNN's engines are left when results must repeat"},
              {{"PYTHONPATH", packages.path()},
               {"LD_DEBUG", "libs"},
               {"LD_LIBRARY_PATH", ""},
               {"CUDA_HOME", ""},
               {"CONDA_PREFIX", ""}})
          .finish();
  CHECK(finished.count("All tests passed") == 1);
  for (const fs::path& library :
       {cudnn / "libcudnn.so", cudnn / "libcudnn_graph.so", cudnn / "libcudnn_heuristic.so",
        cudnn / "libcudnn_engines_precompiled.so", toolkit / "libnvrtc.so",
        toolkit / "libnvrtc-builtins.so"}) {
    CAPTURE(library);
    CHECK(finished.count("calling init: " + library.string()) == 1);
  }
}

}  // namespace
}  // namespace paceline::test
