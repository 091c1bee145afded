#include "worker/data/formats/recordio.h"

#include <cmath>
#include <fstream>

#include "common/base/error.h"
#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"
#include "tests/worker/data/contents.h"
#include "tests/worker/data/pictures.h"
#include "worker/data/dataset/dataset.h"

namespace paceline::test {
namespace {

using namespace std::string_literals;

// Many hold the magic word, in headers too, and so are stored in several parts.
std::vector<ImageRecord> awkward_records(int count, Random& random) {
  const Bytes magic = {0x0A, 0x23, 0xD7, 0xCE};
  std::vector<ImageRecord> records(count);
  for (ImageRecord& record : records) {
    record.label = static_cast<float>(random.below(1000));
    record.more_labels.resize(random.below(3), 0.5F);
    record.id = random.below(3) == 0 ? 0xCED7230A : random.bits();
    for (int pieces = between(random, 0, 5); pieces > 0; --pieces) {
      const Bytes piece = random.below(2) == 0 ? magic : noise(2 * random.below(60), random);
      record.image.insert(record.image.end(), piece.begin(), piece.end());
    }
  }
  return records;
}

// Three records of 32 bytes, labelled 10, 11 and 12.
struct Indexed {
  Indexed() { write_recordio(dir / "a.rec", {{.label = 10}, {.label = 11}, {.label = 12}}); }

  std::vector<int> labels_under(const std::string& index) const {
    write_text(dir / "a.idx", index);
    return labels_of(*open_dataset(dir / "a.rec", dir / "a.idx"));
  }

  TempDir dir;
};

TEST_CASE("the parts of a record are joined with the magic word between them") {
  const TempDir dir;
  write_bytes(dir / "a.rec", Bytes{0x0A, 0x23, 0xD7, 0xCE, 4, 0, 0, 0x20, 'a', 'b', 'c', 'd',
                                   0x0A, 0x23, 0xD7, 0xCE, 1, 0, 0, 0x60, 'e', 0,   0,   0});
  const Bytes whole = {'a', 'b', 'c', 'd', 0x0A, 0x23, 0xD7, 0xCE, 'e'};
  for (std::size_t wanted = 0; wanted < 12; ++wanted) {
    Bytes payload;
    const RecordExtent extent = read_record(InputFile(dir / "a.rec"), 0, wanted, payload);
    CHECK(payload == Bytes(whole.data(), whole.data() + std::min(wanted, whole.size())));
    CHECK(extent.payload_bytes == 9);
    CHECK(extent.next_offset == 24);
  }
}

TEST_CASE("records read back the same with and without an index") {
  const TempDir dir;
  Random random(1);
  const std::vector<ImageRecord> records = awkward_records(200, random);
  write_recordio(dir / "a.rec", records, dir / "a.idx");
  const auto dataset =
      open_dataset(DataSource{.path = dir / "a.rec",
                              .index_path = GENERATE(false, true) ? dir / "a.idx" : "",
                              .label_index = 0});
  REQUIRE(dataset->size() == records.size());
  for (std::size_t i = 0; i < records.size(); ++i) {
    REQUIRE(dataset->label(i) == static_cast<int>(records[i].label));
    REQUIRE(image_of(*dataset, i) == records[i].image);
  }
}

TEST_CASE_METHOD(Indexed, "an index reads the same however it was saved") {
  const std::vector<int> all = {10, 11, 12};
  CHECK(labels_under("9\t64\n2\t0\n5\t32") == all);
  CHECK(labels_under("\xEF\xBB\xBF\r\n0\t0\r\n\r\n1 32 \r\n2\t64\t\r\n\r\n") == all);
  CHECK(labels_under("0\t0\r1\t32\r2\t64\r") == all);
  CHECK_THROWS_WITH(labels_under("\xFF\xFEx\0\t\0"s), Says(".idx is not UTF-8"));
}

TEST_CASE_METHOD(Indexed, "an index may pick some of the records and the others are counted") {
  CHECK(labels_under("2\t64\n0\t0\n") == std::vector{10, 12});
  CHECK_THAT(open_dataset(dir / "a.rec", dir / "a.idx")->info().warnings.at(0),
             Says("chooses 2 records") && Says("leaves out 1."));
}

TEST_CASE_METHOD(Indexed, "a file's own index must reach its end and a choice need not") {
  CHECK_THROWS_WITH(labels_under("0\t0\n"), Says("a.idx stops short") && Says("last 2 records"));
  write_text(dir / "first.idx", "0\t0\n");
  write_text(dir / "rest.idx", "1\t32\n2\t64\n");
  const auto first = open_dataset(dir / "a.rec", dir / "first.idx");
  CHECK_THAT(first->info().warnings.at(0), Says("leaves out 2."));
  CHECK_FALSE(shared_source(*first, *open_dataset(dir / "a.rec", dir / "rest.idx")));
}

TEST_CASE_METHOD(Indexed, "a wrong index is refused with the place") {
  CHECK_THROWS_WITH(labels_under("0\t0\r\n\r\n1\t3x\r\n"), Says("line 3 of"));
  CHECK_THROWS_WITH(labels_under("0\t0\tcat.jpg\n"), Says("line 1 of"));
  CHECK_THROWS_WITH(labels_under("0\t0\n1\t96\n"), Says("(at byte 96)") && Says("a.idx lists it"));
  CHECK_THROWS_WITH(labels_under("0\t8\n2\t64\n"),
                    Says("a.idx lists it, but there is no record marker at byte 8"));
  CHECK_THROWS_WITH(labels_under("0\t32\n1\t32\n"), Says("offset 32 twice"));
  CHECK_THROWS_WITH(labels_under("\n"), Says("lists no records"));
  CHECK_THROWS_WITH(open_dataset(dir / "a.rec", dir / "a.rec"), Says("is not an index"));
}

TEST_CASE("a label that is no class is refused and names its record") {
  const TempDir dir;
  const float label = GENERATE(0.5F, -1.0F, 16777216.0F, NAN, INFINITY);
  write_recordio(dir / "a.rec", {{.label = 16777215.0F}, {.label = label}});
  CHECK_THROWS_WITH(
      open_dataset(dir / "a.rec"),
      Says("record 1 of") && Says(fmt::format("(at byte 32): its label is {}", label)));
}

TEST_CASE("of several labels none is taken until one is chosen") {
  const TempDir dir;
  const std::vector<ImageRecord> records = {{3, {1}, {5, 7}, 0}, {4, {2}, {6, 8}, 1}};
  DataSource source{.path = dir / "a"};
  GENERATE(false, true) ? write_tfrecord(source.path, records)
                        : write_recordio(source.path, records);
  CHECK_THROWS_WITH(open_dataset(source),
                    Says("record 0 of") && Says("has 3 labels") && Says("--label-index"));
  source.label_index = 0;
  CHECK(labels_of(*open_dataset(source)) == std::vector{3, 4});
  source.label_index = 2;
  CHECK(labels_of(*open_dataset(source)) == std::vector{7, 8});
  source.label_index = 3;
  CHECK_THROWS_WITH(open_dataset(source), Says("none for --label-index 3"));
}

TEST_CASE("the index records of a face-recognition file are neither samples nor damage") {
  const TempDir dir;
  // Keys 1 to 4 are images, with a flag behind the person's number. Keys 5 and 6 list the persons.
  std::vector<ImageRecord> records = {{0, {11}, {1}, 1}, {0, {12}, {1}, 2}, {1, {13}, {0}, 3},
                                      {1, {14}, {1}, 4}, {1, {}, {3}, 5},   {3, {}, {5}, 6}};
  records[4].label = GENERATE(1.0F, 0.0F);  // some writers count the keys from 0
  records.insert(records.begin() + GENERATE(0, 4, 6), {5, {}, {7}, 0});
  write_recordio(dir / "train.rec", records, dir / "train.idx");
  const auto data = open_dataset(dir / "train.rec", GENERATE(false, true) ? dir / "train.idx" : "");
  CHECK(labels_of(*data) == std::vector{0, 0, 1, 1});
  CHECK(image_of(*data, 3) == Bytes{14});
  CHECK(data->info().warnings.empty());
}

TEST_CASE("a record that states more labels than it holds is damage") {
  const TempDir dir;
  write_recordio(dir / "a.rec", {{.label = 1}, {.label = 2}});
  Bytes bytes = read_bytes(dir / "a.rec");
  std::fill_n(&bytes[8], 4, 0xFF);
  write_bytes(dir / "a.rec", bytes);
  CHECK_THROWS_WITH(open_dataset(dir / "a.rec"), Says("record 0 of") && Says("header of an image"));
}

TEST_CASE("a record of endless parts is not followed to its end") {
  const TempDir dir;
  Bytes markers;
  for (int i = 0; i < kMostRecordParts; ++i)
    markers.insert(markers.end(), {0x0A, 0x23, 0xD7, 0xCE});
  write_recordio(dir / "a.rec", {{1, Bytes(markers.begin() + 4, markers.end())}, {2, markers}});
  CHECK_THROWS_WITH(open_dataset(dir / "a.rec"), Says("record 1 of") && Says("256 parts"));
}

TEST_CASE("records beyond 4 GiB are read") {
  const TempDir dir;
  write_recordio(dir / "far.rec", {{.label = 7, .image = {1, 2, 3}}});
  const Bytes record = read_bytes(dir / "far.rec");
  constexpr std::int64_t kOffset = std::int64_t{5} << 30;
  write_recordio(dir / "a.rec", {{.label = 1}});
  std::fstream(dir / "a.rec", std::ios::in | std::ios::out | std::ios::binary)
      .seekp(kOffset)
      .write(reinterpret_cast<const char*>(record.data()), std::ssize(record));
  std::ofstream(dir / "a.idx") << "0\t0\n1\t" << kOffset << "\n";

  const auto dataset = open_dataset(dir / "a.rec", dir / "a.idx");
  CHECK(dataset->label(1) == 7);
  CHECK(image_of(*dataset, 1) == Bytes{1, 2, 3});
}

TEST_CASE_METHOD(Indexed, "a RecordIO file that is cut short is refused with the offset") {
  std::filesystem::resize_file(dir / "a.rec", GENERATE(66, 80));
  CHECK_THROWS_WITH(open_dataset(dir / "a.rec"),
                    Says("a.rec from byte 64 on: the file is cut short") && Says("head -c 64"));
}

TEST_CASE("a corrupt RecordIO file or index is refused by name or reads within bounds") {
  const TempDir dir;
  Random random(2);
  std::vector<ImageRecord> good = awkward_records(8, random);
  for (ImageRecord& record : good) record.more_labels.clear();
  write_recordio(dir / "good.rec", good, dir / "good.idx");
  int refused = 0;
  for (int round = 0; round < 900; ++round) {
    Bytes records = read_bytes(dir / "good.rec");
    Bytes index = read_bytes(dir / "good.idx");
    corrupt(round % 3 == 0 ? index : records, random);
    write_bytes(dir / "bad.rec", records);
    write_bytes(dir / "bad.idx", index);
    try {
      const auto dataset = open_dataset(dir / "bad.rec", round % 3 == 2 ? "" : dir / "bad.idx");
      for (std::uint64_t i = 0; i < dataset->size(); ++i) {
        const Bytes image = image_of(*dataset, i);
        REQUIRE(image.size() < records.size());
      }
    } catch (const Error& error) {
      ++refused;
      REQUIRE_THAT(error.what(), Says("bad."));
    }
  }
  CHECK(refused > 300);
}

}  // namespace
}  // namespace paceline::test
