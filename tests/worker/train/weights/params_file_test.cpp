#include "worker/train/weights/params_file.h"

#include <fstream>

#include "common/files/small_file.h"
#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"

namespace paceline::test {
namespace {

// MXNet 1.9.1 wrote versions 2 and 3, and reads the other two: see tests/parity/check_params.py.
std::filesystem::path fixture(int version) {
  return PACELINE_FIXTURES "/params/version" + std::to_string(version) + ".params";
}

const std::vector<float> kMatrix{0, 0, 0, 1.5F, 0, -2, 0, 0, 0, 0, 0.25F, 3};

std::string bytes_of(const std::filesystem::path& path) {
  return read_small_file(path, 1 << 20, "a fixture");
}

void write_matrix(const std::filesystem::path& path, const std::string& name) {
  std::ofstream file(path);
  stream_params(
      {{name, "F32", {4, 3}}}, [](std::size_t) { return std::span(kMatrix); },
      [&](std::span<const std::byte> bytes) {
        file.write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
      });
}

TEST_CASE("every version of MXNet's params is read") {
  const int version = GENERATE(0, 1, 2, 3);
  CHECK(is_params_file(fixture(version)));
  const ParamsReader file(fixture(version));
  CHECK(file.read_floats("arg:matrix") == kMatrix);
  CHECK((version == 3 ? file.tensors().back() : file.tensors().front()) ==
        TensorHeader{"arg:matrix", "F32", {4, 3}});
  if (version == 3) CHECK(file.read_floats("scalar") == std::vector<float>{7});
}

TEST_CASE("params of other widths and sparse ones give the same floats") {
  const ParamsReader file(fixture(2));
  for (const char* name : {"float16", "float64", "row_sparse", "csr"}) {
    CAPTURE(name);
    CHECK(file.read_floats(name) == kMatrix);
  }
  CHECK_THROWS_WITH(file.read_floats("int32"), Says("it has type I32"));
  CHECK_THROWS_WITH(file.read_floats("other"), Says("has no array 'other'"));
}

TEST_CASE("params are written with the bytes that MXNet gives an array") {
  const TempDir folder;
  write_matrix(folder / "a", "arg:matrix");
  CHECK(ParamsReader(folder / "a").read_floats("arg:matrix") == kMatrix);
  constexpr std::size_t kListHeader = 24;
  constexpr std::size_t kArray = 40 + 12 * sizeof(float);
  CHECK(bytes_of(folder / "a").substr(kListHeader, kArray) ==
        bytes_of(fixture(2)).substr(kListHeader, kArray));
}

TEST_CASE("params that are cut short anywhere or too long are refused") {
  const TempDir folder;
  const std::string whole = bytes_of(fixture(GENERATE(0, 2)));
  for (std::size_t length = 0; length < whole.size(); ++length) {
    std::ofstream(folder / "cut") << whole.substr(0, length);
    REQUIRE_THROWS_WITH(ParamsReader(folder / "cut"), Says("cut short"));
  }
  std::ofstream(folder / "long") << whole << "xy";
  CHECK_THROWS_WITH(ParamsReader(folder / "long"), Says("2 bytes follow"));
}

TEST_CASE("params with too many arrays or too long a name are refused by the claim alone") {
  const TempDir folder;
  write_matrix(folder / "a", std::string(4096, 'n'));
  CHECK_NOTHROW(ParamsReader(folder / "a"));
  write_matrix(folder / "a", std::string(4097, 'n'));
  CHECK_THROWS_WITH(ParamsReader(folder / "a"), Says("the limit is 4096"));
  std::ofstream(folder / "b") << bytes_of(folder / "a").substr(0, 16)
                              << std::string("\xA1\x86\1\0\0\0\0\0", 8);
  CHECK_THROWS_WITH(ParamsReader(folder / "b"), Says("claims 100001 arrays"));
}

TEST_CASE("a safetensors header of the length that marks params is not taken for them") {
  const TempDir folder;
  std::ofstream(folder / "a") << std::string("\x12\1\0\0\0\0\0\0{}", 10) << std::string(272, ' ');
  CHECK_FALSE(is_params_file(folder / "a"));
}

}  // namespace
}  // namespace paceline::test
