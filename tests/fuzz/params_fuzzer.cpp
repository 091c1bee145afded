// The input as an MXNet .params file.

#include "tests/fuzz/memory_file.h"
#include "worker/train/weights/params_file.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace paceline;
  const test::MemoryFile input({data, size});
  test::allow_refusal([&] {
    const ParamsReader file(input.path());
    for (const TensorHeader& tensor : file.tensors()) {
      test::allow_refusal([&] {
        // Callers read only arrays of the shape that they want, and a sparse one may claim any.
        const std::uint64_t count = element_count(tensor.shape);
        if (count > (1 << 20)) return;
        invariant(file.read_floats(tensor.name).size() == count, "an array does not fit its shape");
      });
    }
  });
  return 0;
}
