#include "worker/data/loader/bit_depth.h"

#include <fmt/format.h>

#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"
#include "tests/worker/data/pictures.h"
#include "worker/data/loader/loader.h"

namespace paceline::test {
namespace {

struct WideImages {
  void put(const std::string& name, int count, std::uint8_t shade, bool wide = true) const {
    for (int i = 0; i < count; ++i) {
      write_bytes(dir / fmt::format("{}/{}.png", name, i),
                  encode_png({1, 1, 1}, Bytes{shade}, {.wide = wide}));
    }
  }

  TempDir dir;
};

TEST_CASE_METHOD(WideImages, "dark 16-bit images among others are all used") {
  put("black", 5, 0);
  put("dark", 15, 9);
  GENERATE(false, true) ? put("bright", 4, 200) : put("narrow", 60, 200, false);
  const auto data = open_dataset(dir.path());
  CHECK_NOTHROW(check_bit_depth(*data));
  Loader loader(*data, {.shape = {1, 1, 1}, .batch = 80, .skip_damaged = true});
  loader.request(0, {0, data->size()});
  CHECK(loader.next().skipped.empty());
}

TEST_CASE_METHOD(WideImages, "a data set of 12 bits stored in 16 is refused with the way on") {
  put("a", 50, 15);
  put("b", 3, 200, false);
  CHECK_THROWS_WITH(check_bit_depth(*open_dataset(dir.path())),
                    Says("at most 12 of its 16 bits") && Says("multiply 16"));
}

}  // namespace
}  // namespace paceline::test
