// pixels_probe DATA OUTPUT writes, for each sample in order, its label as an int32 and the 224x224
// RGB pixels that validation sees. With WIDTH and HEIGHT after them it writes a centre crop of that
// size, without resizing. It serves tests/parity/check_loader.py and tests/python/test_images.py.

#include <string>

#include "common/base/error.h"
#include "common/files/atomic_file.h"
#include "common/program/program.h"
#include "worker/data/loader/loader.h"

int main(int argc, char** argv) {
  using namespace paceline;
  return run_program([&] {
    if (argc != 3 && argc != 5) fail<UsageError>("usage: pixels_probe DATA OUTPUT [WIDTH HEIGHT]");
    const LoaderOptions options =
        argc == 5 ? LoaderOptions{.shape = {3, std::stoi(argv[4]), std::stoi(argv[3])}}
                  : LoaderOptions{.shape = {3, 224, 224}, .augmentation = {.resize = 256}};
    const std::unique_ptr<Dataset> data = open_dataset(argv[1]);
    Loader loader(*data, options);
    AtomicFile output(argv[2]);
    for (std::uint64_t sample = 0; sample < data->size(); ++sample) {
      loader.request(0, {sample, sample + 1});
      const Batch batch = loader.next();
      output.write(std::as_bytes(std::span(batch.labels, 1)));
      output.write(std::as_bytes(std::span(batch.images, options.shape.size())));
    }
    output.commit();
    return 0;
  });
}
