// The input as an IDX file, plain or gzip.

#include "tests/fuzz/memory_file.h"
#include "worker/data/formats/gzip_stream.h"
#include "worker/data/formats/idx_stream.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace paceline;
  const test::MemoryFile input({data, size});
  test::allow_refusal([&] {
    const InputFile file(input.path());
    IdxStream stream(file);
    invariant(starts_like_idx(first_content(file, 4)), "a file was read that is not recognised");
    const std::size_t bytes = stream.read_elements().size();
    invariant(bytes == element_count(stream.shape()) * stream.element_bytes(),
              "the elements do not fit the shape");
    invariant(stream.compressed() || stream.header_bytes() + bytes == size, "bytes were ignored");
  });
  return 0;
}
