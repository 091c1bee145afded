#include "worker/data/dataset/dataset.h"

#include <fmt/core.h>
#include <sys/stat.h>

#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"
#include "tests/worker/data/contents.h"

namespace paceline::test {
namespace {

TEST_CASE("a format is recognised by content and not by name") {
  const TempDir dir;
  write_recordio(dir / "train-images-idx3-ubyte", {{.label = 1}});
  CHECK_FALSE(open_dataset(dir / "train-images-idx3-ubyte")->native_shape());
  write_idx(dir / "images.rec", {1, 1, 2}, Bytes{1, 2}, Bytes{0});
  CHECK(open_dataset(dir / "images.rec")->native_shape() == ImageShape{1, 1, 2});
}

TEST_CASE("what is no data set is refused for what it is") {
  const TempDir dir;
  const auto open = [&](const char* name, const Bytes& bytes) {
    write_bytes(dir / name, bytes);
    open_dataset(dir / name);
  };
  CHECK_THROWS_WITH(open_dataset(dir / "absent.rec"), Says("absent.rec: No such file"));
  CHECK_THROWS_WITH(open_dataset(dir.path()), Says("neither class folders nor record files"));
  CHECK_THROWS_WITH(open("a", {}), Says("a is empty"));
  CHECK_THROWS_WITH(open("b", {1, 2, 3}), Says("b is in no format that Paceline reads"));
  CHECK_THROWS_WITH(open_dataset(dir / "*.tfrecord"), Says("no file matches"));
  CHECK_THROWS_WITH(open("c", {0xFF, 0xD8, 0xFF}), Says("one JPEG image"));
  CHECK_THROWS_WITH(open("d.idx", {'0', '\t', '0', '\n'}), Says("Give the .rec file"));
  REQUIRE(::mkfifo((dir / "pipe").c_str(), 0600) == 0);
  CHECK_THROWS_WITH(open_dataset(dir / "pipe"), Says("is a pipe"));
}

TEST_CASE("a label beyond the classes names its sample") {
  const TempDir dir;
  write_recordio(dir / "a.rec", {{.label = 1}, {.label = 10}, {.label = 12}});
  const auto dataset = open_dataset(dir / "a.rec");
  CHECK(dataset->classes() == 13);
  CHECK_NOTHROW(check_labels(*dataset, 13));
  CHECK_THROWS_WITH(check_labels(*dataset, 10),
                    Says("record 1 of") && Says("a.rec (at byte 32) has label 10"));
}

TEST_CASE("the fingerprint follows the labels and their order and count") {
  const TempDir dir;
  const auto fingerprint = [&](const char* name, const Bytes& labels) {
    write_idx(dir / name, {1, 1, 1}, labels, labels);
    return open_dataset(dir / name)->fingerprint();
  };
  const std::uint64_t first = fingerprint("a-images", {0, 1, 2});
  CHECK(first == fingerprint("b-images.gz", {0, 1, 2}));
  CHECK(first != fingerprint("c-images", {0, 2, 1}));
  CHECK(first != fingerprint("d-images", {0, 1, 2, 0}));
}

TEST_CASE("the fingerprint of the images follows them and neither their labels nor their path") {
  const TempDir dir;
  const auto fingerprint = [&](const char* name, float label, const Bytes& second) {
    std::vector<ImageRecord> records(200, {label, {1}});
    records[1].image = second;  // which is not among those that are read
    records[0].image = {second.front()};
    write_tfrecord(dir / name, records);
    return open_dataset(dir / name)->image_fingerprint();
  };
  const std::uint64_t first = fingerprint("a", 0, {1});
  CHECK(first == fingerprint("elsewhere/b.gz", 1, {1}));
  CHECK(first != fingerprint("c", 0, {2}));
  CHECK(first != fingerprint("d", 0, {1, 1}));
}

TEST_CASE("a stray label does not make millions of classes") {
  const TempDir dir;
  write_recordio(dir / "a.rec", {{.label = 0}, {.label = 21'840}});
  CHECK_NOTHROW(check_class_count(*open_dataset(dir / "a.rec")));
  write_recordio(dir / "a.rec", {{.label = 0}, {.label = 9'999'999}, {.label = 1}});
  CHECK_THROWS_WITH(check_class_count(*open_dataset(dir / "a.rec")),
                    Says("record 1 of") && Says("10000000 classes") && Says("only 3"));
}

TEST_CASE("several files are one data set by glob or list or expression or folder") {
  const TempDir dir;
  write_recordio(dir / "part1.rec", {{.label = 1}, {.label = 2}}, dir / "part1.idx");
  write_recordio(dir / "part0.rec", {{.label = 0}}, dir / "part0.idx");
  write_text(dir / "README", "notes");
  const std::string folder = dir.path().native() + "/";
  for (const std::string& path :
       {folder, folder + "part*", folder + "part{0,1}.rec", folder + "part[0-9]+\\.rec",
        folder + "part0.rec;" + folder + "*.rec;"}) {
    CAPTURE(path);
    const auto data = open_dataset(path);
    CHECK(labels_of(*data) == std::vector{0, 1, 2});
    CHECK(data->info().warnings.empty());
    CHECK_THAT(data->describe_sample(2), Says("record 1 of") && Says("part1.rec (at byte 32)"));
  }
  CHECK(labels_of(*open_dataset(folder, folder + "*.idx")) == std::vector{0, 1, 2});
  write_text(dir / "joined", "0\t0\n2\t64\n");
  CHECK(labels_of(*open_dataset(folder, dir / "joined")) == std::vector{0, 2});
  CHECK_THROWS_WITH(open_dataset(folder, dir / "part0.idx"), Says("lists nothing of"));
  write_tfrecord(dir / "part2.rec", {{.label = 0}});
  CHECK_THROWS_WITH(open_dataset(folder), Says("different formats"));
}

TEST_CASE("of many files that cannot be indexed the first is named although it fails last") {
  const TempDir dir;
  std::vector<ImageRecord> records(20'000);
  records.back().label = 0.5F;
  write_recordio(dir / "a.rec", records);
  for (int i = 0; i < 20; ++i) write_recordio(dir / fmt::format("b{}.rec", i), {records.back()});
  CHECK_THROWS_WITH(open_dataset(dir.path()), Says("record 19999 of") && Says("a.rec"));
}

TEST_CASE("class names that only some record files have are refused") {
  const TempDir dir;
  for (const char* name : {"a.rec", "b.rec", "c.rec"}) write_recordio(dir / name, {{.label = 0}});
  write_text(dir / "b.classes", "cat\ndog\n");
  CHECK_THROWS_WITH(open_dataset(dir.path()), Says("a.classes is missing"));
  write_text(dir / "c.classes", "dog\ncat\n");
  CHECK_THROWS_WITH(open_dataset(dir.path()), Says("b.rec and") && Says("c.rec number their"));
}

TEST_CASE("a name that looks like a pattern is taken as it stands if it exists") {
  const TempDir dir;
  write_recordio(dir / "a[1];b.rec", {{.label = 5}});
  CHECK(open_dataset(dir / "a[1];b.rec")->label(0) == 5);
}

TEST_CASE("a folder of mixed shards gives each split only its own") {
  const TempDir dir;
  constexpr int kShards = 140;  // more than are kept open
  for (int i = 0; i < kShards; ++i) {
    write_tfrecord(dir / fmt::format("train-{:05}-of-00140", i), {{static_cast<float>(i), {7}}});
  }
  write_tfrecord(dir / "validation-00000-of-00001", {{.label = 3}, {.label = 4}});
  const auto training = open_dataset(DataSource{.path = dir.path()});
  CHECK(training->size() == kShards);
  CHECK(training->label(139) == 139);
  CHECK(image_of(*training, 139) == Bytes{7});
  CHECK(training->info().warnings.empty());
  const auto validation = open_dataset(DataSource{.path = dir.path(), .split = Split::kValidation});
  CHECK(labels_of(*validation) == std::vector{3, 4});
  CHECK(validation->info().unused.count == kShards);
}

TEST_CASE("a label offset is added and must leave every label a class") {
  const TempDir dir;
  write_tfrecord(dir / "a", {{2, {9}}, {1, {8}}});
  const auto shifted = open_dataset(DataSource{.path = dir / "a", .label_offset = -1});
  CHECK(labels_of(*shifted) == std::vector{1, 0});
  CHECK(shifted->classes() == 2);
  CHECK(image_of(*shifted, 1) == Bytes{8});
  CHECK_THROWS_WITH(open_dataset(DataSource{.path = dir / "a", .label_offset = -2}),
                    Says("record 1 of") && Says("turns into -1"));
}

}  // namespace
}  // namespace paceline::test
