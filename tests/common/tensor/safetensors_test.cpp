#include "common/tensor/safetensors.h"

#include <fstream>
#include <sstream>

#include "common/base/error_types.h"
#include "common/base/random.h"
#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"

namespace paceline::test {
namespace {

using namespace std::string_literals;

template <typename T>
std::string raw(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

std::string file_of(const std::string& header, const std::string& data) {
  return raw<std::uint64_t>({header.size()}) + header + data;
}

struct ModelFile {
  void write(const std::vector<TensorHeader>& tensors, const std::vector<std::string>& data) const {
    write_safetensors(path, tensors, [&](std::size_t i) { return as_bytes(std::span(data[i])); });
  }

  std::string content() const {
    std::ostringstream text;
    text << std::ifstream(path, std::ios::binary).rdbuf();
    return text.str();
  }

  SafetensorsReader open(const std::string& bytes) const {
    std::filesystem::remove(path);
    std::ofstream(path, std::ios::binary) << bytes;
    return SafetensorsReader(path);
  }

  TempDir dir;
  std::filesystem::path path = dir / "model.safetensors";
};

TEST_CASE_METHOD(ModelFile, "a written file has the format's bytes with every tensor aligned") {
  write({{"w", "F32", {1}}, {"n", "I64", {}}}, {"wwww", "nnnnnnnn"});
  CHECK(content() == file_of(R"({"__metadata__":{"format":"pt"},)"
                             R"("n":{"data_offsets":[0,8],"dtype":"I64","shape":[]},)"
                             R"("w":{"data_offsets":[8,12],"dtype":"F32","shape":[1]}}      )",
                             "nnnnnnnnwwww"));
}

TEST_CASE_METHOD(ModelFile, "every floating-point type reads back as float") {
  const TensorHeader odd_name{"a \"b\"\\é", "F32", {1, 2}};
  write({odd_name,
         {"f64", "F64", {2}},
         {"f16", "F16", {2}},
         {"bf16", "BF16", {2}},
         {"none", "F32", {0, 3}},
         {"count", "I64", {}}},
        {raw<float>({1.5F, -2}), raw<double>({1.5, -2}), raw<std::uint16_t>({0x3E00, 0xC000}),
         raw<std::uint16_t>({0x3FC0, 0xC000}), "", raw<std::int64_t>({7})});
  const SafetensorsReader reader(path);
  CHECK(reader.tensors().size() == 6);
  CHECK(*reader.find(odd_name.name) == odd_name);
  for (const std::string& name : {odd_name.name, "f64"s, "f16"s, "bf16"s}) {
    CHECK(reader.read_floats(name) == std::vector{1.5F, -2.0F});
  }
  CHECK(reader.read_floats("none").empty());
  CHECK(reader.find("absent") == nullptr);
  CHECK_THROWS_WITH(reader.read_floats("absent"), Says("has no tensor 'absent'"));
  CHECK_THROWS_WITH(reader.read_floats("count"), Says("has type I64"));
}

TEST_CASE_METHOD(ModelFile, "a file may hold any type of the format beside those that are read") {
  const auto [dtype, bytes] = GENERATE(table<std::string, std::size_t>(
      {{"F4", 2}, {"F6_E3M2", 3}, {"BOOL", 4}, {"F8_E8M0", 4}, {"F8_E5M2FNUZ", 4}, {"C64", 32}}));
  write({{"other", dtype, {4}}, {"w", "F32", {}}}, {std::string(bytes, '\1'), raw<float>({3})});
  const SafetensorsReader reader(path);
  CHECK(reader.read_floats("w") == std::vector{3.0F});
  CHECK_THROWS_WITH(reader.read_floats("other"), Says("has type " + dtype));
}

TEST_CASE_METHOD(ModelFile, "tensors that cannot be written leave no file") {
  CHECK_THROWS_WITH(write({{"w", "F32", {2}}}, {"1234"}), Says("its shape needs 8"));
  CHECK_THROWS_WITH(write({{"w", "U8", {}}, {"w", "U8", {}}}, {"1", "2"}), Says("already taken"));
  CHECK_THROWS_WITH(write({{"\xFF", "U8", {}}}, {"1"}), Says("UTF-8"));
  CHECK(std::filesystem::is_empty(dir.path()));
}

TEST_CASE_METHOD(ModelFile, "other weight formats are refused by name") {
  CHECK_THROWS_WITH(open("PK\3\4 and the rest"), Says("PyTorch checkpoint"));
  CHECK_THROWS_WITH(open("\x80\2 and the rest"), Says("pickle"));
  CHECK_THROWS_WITH(open(raw<std::uint64_t>({0x112, 0, 1})), Says("MXNet .params"));
  CHECK_THROWS_WITH(open("version https://git-lfs"), Says("Git LFS pointer"));
  CHECK_THROWS_WITH(open(""), Says("model.safetensors as safetensors: it is empty"));
}

TEST_CASE_METHOD(ModelFile, "no size in a header is trusted") {
  const auto with = [&](const std::string& shape, const std::string& offsets, int bytes) {
    open(file_of(R"({"w":{"dtype":"F32","shape":)" + shape + R"(,"data_offsets":)" + offsets + "}}",
                 std::string(bytes, 'x')));
  };
  CHECK_NOTHROW(with("[2]", "[0,8]", 8));
  CHECK_THROWS_WITH(with("[2]", "[0,8]", 7), Says("cut short inside tensor 'w'"));
  CHECK_THROWS_WITH(with("[2]", "[0,8]", 9), Says("follow its last tensor"));
  CHECK_THROWS_WITH(with("[3]", "[0,8]", 8), Says("needs 12 bytes"));
  CHECK_THROWS_WITH(with("[1]", "[4,8]", 8), Says("gap"));
  CHECK_THROWS_WITH(with("[-2]", "[0,8]", 8), Says("lacks a valid"));
  CHECK_THROWS_WITH(with("[4294967296,4294967296]", "[0,0]", 0), Says("too large"));
  CHECK_THROWS_WITH(with(std::string(100'000, '['), "[0,8]", 8), Says("nested too deeply"));
  CHECK_THROWS_WITH(open(raw<std::uint64_t>({1000}) + "{}"), Says("cut short"));
  CHECK_THROWS_WITH(open(raw<std::uint64_t>({~0ULL}) + "{}"), Says("the limit is"));
}

TEST_CASE_METHOD(ModelFile, "a wide header is refused where it passes a limit") {
  std::string ones = "1";
  for (int axes = 1; axes < 64; ++axes) ones += ",1";
  const auto entry = [](const std::string& name, const std::string& shape) {
    return '"' + name + R"(":{"dtype":"U8","data_offsets":[0,1],"shape":[)" + shape + "]}";
  };
  CHECK(open(file_of("{" + entry("w", ones) + "}", "x")).find("w")->shape.size() == 64);
  // What follows is not JSON, so it was never reached.
  CHECK_THROWS_WITH(open(file_of("{" + entry("w", ones + ",1,?"), "x")), Says("over 64 axes"));
  CHECK_THROWS_WITH(open(file_of(R"({"w":[0,?)", "")), Says("'w' lacks a valid"));
}

TEST_CASE_METHOD(ModelFile, "a long name and a description are read as they were written") {
  const std::vector<TensorHeader> tensors{{std::string(70'000, 'n'), "U8", {0}}};
  const std::string description = R"({"a":{"dtype":"猫"}})";
  write_safetensors(
      path, tensors, [](std::size_t) { return std::span<const std::byte>(); }, {}, description);
  const SafetensorsReader file(path);
  CHECK((file.tensors() == tensors && file.description() == description));
}

TEST_CASE_METHOD(ModelFile, "metadata and unknown fields are passed over and no name comes twice") {
  const std::string fields = R"({"dtype":"U8","more":{"shape":[-1,[]]},"shape":[0],)"
                             R"("also":[2,"dtype"],"data_offsets":[0,0]})";
  const std::string start = R"({"__metadata__":{"shape":[1.5],"dtype":"x"},"w":)" + fields;
  CHECK(open(file_of(start + "}", "")).tensors() == std::vector<TensorHeader>{{"w", "U8", {0}}});
  CHECK_THROWS_WITH(open(file_of(start + R"(,"w":)" + fields + "}", "")), Says("has 'w' twice"));
  CHECK_THROWS_WITH(open(file_of(start + R"(,"v":{"shape":[0]}})", "")), Says("'v' lacks"));
}

TEST_CASE_METHOD(ModelFile, "a corrupt safetensors file is refused by name or reads in bounds") {
  write({{"a", "F32", {2, 3}}, {"b", "F16", {4}}}, {std::string(24, 'a'), std::string(8, 'b')});
  const std::string good = content();
  const std::string letters = "0123456789[]{},:\"-.eF \xFF";
  Random random(1);
  int refused = 0;
  for (int round = 0; round < 2000; ++round) {
    std::string bytes = good;
    bytes[random.below(bytes.size())] = letters[random.below(letters.size())];
    if (round % 10 == 0) bytes.resize(random.below(bytes.size()));
    try {
      const SafetensorsReader reader = open(bytes);
      for (const TensorHeader& tensor : reader.tensors()) {
        const std::vector<float> values = reader.read_floats(tensor.name);
        REQUIRE(values.size() <= 6);
      }
    } catch (const Error& error) {
      ++refused;
      REQUIRE_THAT(error.what(), Says(path.native()));
    }
  }
  CHECK(refused > 1000);
}

}  // namespace
}  // namespace paceline::test
