#include <fmt/core.h>
#include <sys/fsuid.h>

#include <algorithm>
#include <fstream>

#include "common/base/error.h"
#include "common/files/crc32c.h"
#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"
#include "tests/worker/data/contents.h"
#include "tests/worker/data/pictures.h"
#include "worker/data/formats/tfrecord.h"

namespace paceline::test {
namespace {

enum class Container : std::uint8_t { kRecordIo, kIndexedRecordIo, kTfRecord };

// Record i has label i.
struct Records {
  Records(Container kind, int count) : container(kind) {
    Random random(count);
    for (int i = 0; i < count; ++i) {
      records.push_back({static_cast<float>(i),
                         noise(between(random, 2000, 2400), random),
                         {},
                         static_cast<std::uint64_t>(i)});
    }
    offsets = container == Container::kTfRecord ? write_tfrecord(path, records)
                                                : write_recordio(path, records, dir / "a.idx");
    bytes = read_bytes(path);
  }

  std::unique_ptr<Dataset> open(const Bytes& content, bool skip_cut = false) const {
    write_bytes(path, content);
    const bool indexed = container == Container::kIndexedRecordIo;
    return open_dataset(DataSource{.path = path,
                                   .index_path = indexed ? dir / "a.idx" : "",
                                   .skip_damaged = true,
                                   .skip_cut_files = skip_cut});
  }

  Container container;
  TempDir dir;
  std::filesystem::path path = dir / (container == Container::kTfRecord ? "a.tfrecord" : "a.rec");
  std::vector<ImageRecord> records;
  std::vector<std::uint64_t> offsets;
  Bytes bytes;
};

auto any_container() {
  return Catch::Generators::values(
      {Container::kRecordIo, Container::kIndexedRecordIo, Container::kTfRecord});
}

TEST_CASE("a flipped bit in the framing costs that record alone and names its offset") {
  const Records set(GENERATE(any_container()), 5);
  const std::size_t framing = set.container == Container::kTfRecord ? 12 : 8;
  for (const int victim : {0, 2, 4}) {
    for (std::size_t bit = 0; bit < 8 * framing; ++bit) {
      // RecordIO cannot tell a length that is a little short. That shows when the image is decoded.
      if (framing == 8 && bit >= 32 && bit < 44) continue;
      CAPTURE(set.container, victim, bit);
      Bytes bytes = set.bytes;
      bytes[set.offsets[victim] + bit / 8] ^= 1 << bit % 8;
      const auto data = set.open(bytes);
      std::vector<int> expected = {0, 1, 2, 3, 4};
      std::erase(expected, victim);
      REQUIRE(labels_of(*data) == expected);
      REQUIRE(image_of(*data, 3) == set.records[expected[3]].image);
      REQUIRE(data->info().damaged.size() == 1);
      REQUIRE(data->info().damaged[0].location ==
              describe_record(set.path, victim, set.offsets[victim]));
      REQUIRE(data->describe_sample(3) ==
              describe_record(set.path, expected[3], set.offsets[expected[3]]));
    }
  }
}

std::uint64_t lost_samples(const Dataset& data) {
  std::uint64_t lost = 0;
  for (const DamagedSample& damage : data.info().damaged) lost += damage.samples;
  return lost;
}

TEST_CASE("a cut file counts for all that its index lists and is refused unless that is allowed") {
  const Records set(GENERATE(Container::kRecordIo, Container::kIndexedRecordIo), 10);
  const Bytes cut(set.bytes.data(), &set.bytes[set.offsets[6] + GENERATE(0, 3, 10, 1000)]);
  CHECK_THROWS_WITH(set.open(cut),
                    Says("a.rec from byte") && Says("cut short") && Says("without 4 records"));
  const auto data = set.open(cut, true);
  CHECK(labels_of(*data) == std::vector{0, 1, 2, 3, 4, 5});
  CHECK(lost_samples(*data) == 4);
  CHECK(data->info().damaged.at(0).location == describe_record(set.path, 6, set.offsets[6]));
}

TEST_CASE("a cut file is always refused if nothing tells what it lacks") {
  const Records set(GENERATE(Container::kRecordIo, Container::kTfRecord), 5);
  write_text(set.dir / "a.idx", "0\t0\n1\t4\n");  // of other records
  const Bytes cut(set.bytes.data(), &set.bytes[set.offsets[3] + GENERATE(3, 10, 1000)]);
  CHECK_THROWS_WITH(set.open(cut, true), Says(fmt::format("head -c {}`", set.offsets[3])));
}

TEST_CASE("an empty or a cut shard counts for as much as the others hold") {
  const Records set(Container::kTfRecord, 10);
  const int kept = GENERATE(0, 4);
  write_bytes(set.dir / "b.tfrecord",
              std::span(set.bytes).first(kept == 0 ? 0 : set.offsets[kept] + 50));
  DataSource source{.path = set.dir.path(), .skip_damaged = true};
  CHECK_THROWS_WITH(open_dataset(source),
                    Says("b.tfrecord") && Says(kept == 0 ? "is empty" : "cut short"));
  source.skip_cut_files = true;
  CHECK(lost_samples(*open_dataset(source)) == 10U - kept);
}

TEST_CASE("a file whose download left zeros for the rest is refused as a cut one is") {
  const Records set(GENERATE(Container::kRecordIo, Container::kTfRecord), 10);
  Bytes bytes = set.bytes;
  std::fill(bytes.begin() + static_cast<std::ptrdiff_t>(set.offsets[6]), bytes.end(), 0);
  CHECK_THROWS_WITH(set.open(bytes), Says("Copy it again") && Says("without 4 records"));
  CHECK(lost_samples(*set.open(bytes, true)) == 4);
}

TEST_CASE("a long stretch that is lost counts for the records that it held") {
  const Records set(GENERATE(any_container()), 60);
  const bool listed = set.container == Container::kIndexedRecordIo ||
                      (set.container == Container::kRecordIo && GENERATE(false, true));
  if (!listed) std::filesystem::remove(set.dir / "a.idx");
  Bytes bytes = set.bytes;
  std::fill(&bytes[set.offsets[10]], &bytes[set.offsets[50]], 0);
  const auto data = set.open(bytes);
  CHECK(data->size() == 20);
  CHECK(std::abs(static_cast<int>(lost_samples(*data)) - 40) <= (listed ? 0 : 1));
}

TEST_CASE("an error about a TFRecord lists its keys") {
  const TempDir dir;
  write_tfrecord(dir / "a", {{.label = 1, .label_key = "target"}});
  CHECK_THROWS_WITH(open_dataset(dir / "a"), Says("no int64 under image/class/label or label") &&
                                                 Says("\"target\" (int64)") &&
                                                 Says("\"image/encoded\" (bytes)") &&
                                                 Says("\"image/object/bbox/xmin\" (float)"));
}

TEST_CASE("no changed byte of a TFRecord file passes unnoticed or adds a class") {
  const Records set(Container::kTfRecord, 4);
  Random random(2);
  for (int round = 0; round < 600; ++round) {
    Bytes bytes = set.bytes;
    // The fields lie at the ends of a record.
    const std::uint64_t at = set.offsets[between(random, 1, 3)] + between(random, -90, 90);
    bytes[at] ^= between(random, 1, 255);
    const auto data = set.open(bytes);
    CAPTURE(at);
    REQUIRE(data->classes() <= 4);
    std::size_t noticed = data->info().damaged.size();
    for (std::uint64_t sample = 0; sample < data->size(); ++sample) {
      try {
        const Bytes image = image_of(*data, sample);
        REQUIRE(image == set.records[data->label(sample)].image);
      } catch (const DamagedData&) {
        ++noticed;
      }
    }
    REQUIRE(noticed == 1);
  }
}

TEST_CASE("a TFRecord label that is no class is refused and names its record") {
  const TempDir dir;
  const auto offsets = write_tfrecord(dir / "a", {{.label = 1}, {.label = GENERATE(-1.0F, 1e9F)}});
  CHECK_THROWS_WITH(open_dataset(DataSource{.path = dir / "a", .skip_damaged = true}),
                    Says(describe_record(dir / "a", 1, offsets[1]) + ": its label is"));
}

TEST_CASE("a TFRecord label that damage puts out of the offset's range costs only its record") {
  const TempDir dir;
  const auto offsets = write_tfrecord(dir / "a", {{2, {9}}, {1, {8}}, {1, {7}}});
  write_tfrecord(dir / "b", {{2, {9}}, {0, {8}}, {1, {7}}});
  Bytes bytes = read_bytes(dir / "a");
  *std::ranges::mismatch(bytes, read_bytes(dir / "b")).in1 = 0;
  write_bytes(dir / "a", bytes);
  DataSource source{.path = dir / "a", .label_offset = -1};
  CHECK_THROWS_WITH(open_dataset(source), Says("does not match its checksum"));
  source.skip_damaged = true;
  const auto data = open_dataset(source);
  CHECK(labels_of(*data) == std::vector{1, 0});
  CHECK(image_of(*data, 1) == Bytes{7});
  CHECK(data->info().damaged.at(0).location == describe_record(dir / "a", 1, offsets[1]));
}

TEST_CASE("a stray file that may not be read is left out but a record file is not") {
  namespace fs = std::filesystem;
  const Records set(Container::kTfRecord, 2);
  const fs::path secret = set.dir / GENERATE("notes.txt", "b.tfrecord");
  write_text(secret, "private");
  fs::permissions(secret, fs::perms::none);
  fs::permissions(set.dir.path(), fs::perms::all);
  // Root may read anything, unless this thread goes to files as somebody else.
  constexpr uid_t kNobody = 65534;
  const std::shared_ptr<void> restore(nullptr,
                                      [was = ::setfsuid(kNobody)](void*) { ::setfsuid(was); });
  if (!std::ifstream(set.path)) SKIP_TEST("other users cannot reach temporary folders");
  if (secret.extension() == ".tfrecord") {
    CHECK_THROWS_WITH(open_dataset(set.dir.path()), Says("b.tfrecord") && Says("denied"));
    return;
  }
  const auto data = open_dataset(set.dir.path());
  CHECK(data->size() == 2);
  CHECK_THAT(data->info().unused.describe(), Says("notes.txt (cannot be read)"));
}

TEST_CASE("a TFRecord beyond 4 GiB is read") {
  const Records set(Container::kTfRecord, 1);
  constexpr std::int64_t kOffset = std::int64_t{5} << 30;
  std::ofstream(set.dir / "far", std::ios::binary)
      .seekp(kOffset)
      .write(reinterpret_cast<const char*>(set.bytes.data()), std::ssize(set.bytes));
  Bytes buffer;
  CHECK(std::ranges::equal(read_tfrecord_image(InputFile(set.dir / "far"), kOffset, buffer),
                           set.records[0].image));
}

TEST_CASE("records that hold no images are counted and refused") {
  const TempDir dir;
  Bytes file;
  for (int i = 0; i < 3; ++i)
    file.insert(file.end(), {0x0A, 0x23, 0xD7, 0xCE, 2, 0, 0, 0, 'h', 'i', 0, 0});
  write_bytes(dir / "text.rec", file);
  CHECK_THROWS_WITH(open_dataset(dir / "text.rec"), Says("has 3 records, and no image"));
}

}  // namespace
}  // namespace paceline::test
