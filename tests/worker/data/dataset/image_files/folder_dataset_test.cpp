#include <fmt/core.h>
#include <sys/stat.h>

#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"
#include "tests/worker/data/contents.h"

namespace paceline::test {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

struct Folders {
  // Each file holds its own path.
  void put(std::initializer_list<const char*> paths) const {
    for (const char* path : paths) write_text(dir / path, path);
  }

  static Names contents(const Dataset& data) {
    Names texts;
    for (std::uint64_t sample = 0; sample < data.size(); ++sample) {
      const Bytes bytes = image_of(data, sample);
      texts.emplace_back(bytes.begin(), bytes.end());
    }
    return texts;
  }

  TempDir dir;
};

TEST_CASE_METHOD(Folders, "classes are numbered in sorted order and stray files are counted") {
  put({"b/2.JPG", "b/10.png", "b/deep/er/x.Jpeg", "Z/a.jpg", "été 猫/ñ [1].jpeg", ".DS_Store",
       "b/.DS_Store", "b/._2.JPG", "b/Thumbs.db", "b/notes.txt", "b/LICENSE", "LOC_synset.txt",
       ".ipynb_checkpoints/a.jpg", "__MACOSX/b/2.JPG", "b/@eaDir/2.JPG/thumb.jpg"});
  write_text(dir / "Z/bare", "\xFF\xD8\xFF");
  const auto data = open_dataset(dir.path());
  CHECK(data->info().class_names == Names{"Z", "b", "été 猫"});
  CHECK(contents(*data) == Names{"Z/a.jpg", "\xFF\xD8\xFF", "b/10.png", "b/2.JPG",
                                 "b/deep/er/x.Jpeg", "été 猫/ñ [1].jpeg"});
  CHECK(labels_of(*data) == std::vector{0, 0, 1, 1, 1, 2});
  CHECK(data->describe_sample(4) == dir / "b/deep/er/x.Jpeg");
  CHECK(data->info().warnings.empty());
  CHECK(data->info().unused.count == 10);
}

TEST_CASE_METHOD(Folders, "an image is used whatever its ending") {
  for (const char* name : {"a/1.jpe", "a/2.JPG_large", "a/3.jpg.1", "b/4.txt", "b/5", "b/6.dat"}) {
    write_text(dir / name, "\xFF\xD8\xFF\xE0");
  }
  put({"b/7.webp", "b/7_boxes.txt"});
  const auto data = open_dataset(dir.path());
  CHECK(labels_of(*data) == std::vector{0, 0, 0, 1, 1, 1, 1});
  CHECK_THAT(data->info().unused.describe(), Says("1 file") && Says("7_boxes.txt"));
}

TEST_CASE_METHOD(Folders, "images beside the class folders count as lost samples") {
  put({"a/1.jpg", "b/1.jpg", "x.jpg", "y.png"});
  const auto data = open_dataset(DataSource{.path = dir.path(), .skip_damaged = true});
  CHECK(data->info().damaged.at(0).samples == 2);
  CHECK_THAT(data->info().damaged.at(0).location, Says("x.jpg"));
}

TEST_CASE_METHOD(Folders, "a few folders that each hold the same many are not taken for classes") {
  put({"x/a/1.jpg", "x/b/1.jpg", "x/c/1.jpg", "y/a/1.jpg", "y/b/1.jpg", "y/c/1.jpg"});
  CHECK(open_dataset(dir.path())->classes() == 2);
  for (int i = 0; i < 14; ++i) write_text(dir / fmt::format("{}/{}/1.jpg", "xy"[i % 2], i / 2), "");
  CHECK_THROWS_WITH(open_dataset(dir.path()), Says("each hold the same 10"));
  CHECK(open_dataset(dir / "*")->classes() == 10);
  CHECK(open_dataset(DataSource{.path = dir.path(), .class_names = {"x", "y"}})->classes() == 2);
}

TEST_CASE_METHOD(Folders, "folders without images are refused for what they hold") {
  write_text(dir / "data/part-0.parquet", "PAR1 and so on");
  CHECK_THROWS_WITH(open_dataset(dir.path()), Says("Parquet"));
}

TEST_CASE_METHOD(Folders, "a class that is still in its archive is refused") {
  put({"a/1.jpg", "a/old.zip", "b/b.tar"});
  CHECK_THROWS_WITH(open_dataset(dir.path()), Says("no images, but the archive b.tar"));
}

TEST_CASE_METHOD(Folders, "a folder is read once however many links lead to it") {
  constexpr int kFolders = 25;
  for (int i = 0; i < kFolders; ++i) write_text(dir / fmt::format("set/a/{}/1.jpg", i), "x");
  for (int i = 0; i < kFolders * kFolders; ++i) {
    fs::create_directory_symlink(fmt::format("../{}", i % kFolders),
                                 dir / fmt::format("set/a/{}/to{}", i / kFolders, i));
  }
  put({"set/b/1.jpg", "outside.jpg"});
  fs::create_directory_symlink("../..", dir / "set/b/above");
  fs::create_directory_symlink(".", dir / "set/self");
  CHECK(open_dataset(dir / "set")->size() == kFolders + 1);
  fs::create_directory_symlink("../a/3", dir / "set/b/stolen");
  CHECK_THROWS_WITH(open_dataset(dir / "set"), Says("b/stolen") && Says("in two classes"));
}

TEST_CASE_METHOD(Folders, "a link to an image is a sample as a copy is and repeats are counted") {
  put({"set/a/1.jpg", "set/b/2.jpg", "set/c/3.jpg", "pool.jpg"});
  fs::create_symlink("../b/2.jpg", dir / "set/a/0.jpg");
  fs::create_symlink("../../pool.jpg", dir / "set/a/4.jpg");
  fs::create_symlink("../../pool.jpg", dir / "set/b/5.jpg");
  fs::create_symlink("3.jpg", dir / "set/c/6.jpg");
  const auto data = open_dataset(dir / "set");
  CHECK(contents(*data) == Names{"set/b/2.jpg", "set/a/1.jpg", "pool.jpg", "set/b/2.jpg",
                                 "pool.jpg", "set/c/3.jpg", "set/c/3.jpg"});
  CHECK(labels_of(*data) == std::vector{0, 0, 0, 1, 1, 2, 2});
  CHECK_THAT(data->info().warnings.at(0), Says("3 links to images") && Says("a/0.jpg"));
}

TEST_CASE_METHOD(Folders, "folders may be nested up to the limit") {
  fs::path folder = dir / "a";
  for (int depth = 0; depth < 32; ++depth) folder /= "d";
  write_text(folder / "1.jpg", "x");
  CHECK(open_dataset(dir.path())->size() == 1);
  fs::create_directory(folder / "d");
  CHECK_THROWS_WITH(open_dataset(dir.path()), Says("limit of 32 folders"));
}

TEST_CASE_METHOD(Folders, "links are followed and loops end and what cannot be opened is damage") {
  put({"elsewhere/x.jpg", "y.jpg", "set/a/1.jpg"});
  fs::create_directory_symlink(dir / "elsewhere", dir / "set/b");
  fs::create_directory_symlink("..", dir / "set/a/up");
  fs::create_directory_symlink(".", dir / "set/a/here");
  fs::create_symlink("../../y.jpg", dir / "set/a/2.jpg");
  CHECK(contents(*open_dataset(dir / "set")) == Names{"set/a/1.jpg", "y.jpg", "elsewhere/x.jpg"});

  fs::create_symlink("gone", dir / "set/a/3.jpg");
  fs::create_symlink("4.jpg", dir / "set/a/4.jpg");
  REQUIRE(::mkfifo((dir / "set/a/5.jpg").c_str(), 0600) == 0);
  const auto data = open_dataset(dir / "set");
  for (const int sample : {2, 3, 4}) CHECK_THROWS_AS(image_of(*data, sample), DamagedData);
}

TEST_CASE_METHOD(Folders, "an empty class folder keeps its number and is pointed out") {
  put({"a/notes.txt", "b/1.jpg", "c/notes.txt"});
  const auto data = open_dataset(dir.path());
  CHECK(data->label(0) == 1);
  CHECK(data->classes() == 3);
  CHECK_THAT(data->info().warnings.at(0), Says("2 class folders without images, such as 'a'"));
}

TEST_CASE_METHOD(Folders, "classes that differ between the splits are matched by name") {
  put({"train/ant/1.jpg", "train/bee/1.jpg", "train/cat/1.jpg", "val/cat/1.jpg"});
  const auto training = open_dataset(dir.path());
  REQUIRE(training->info().class_names == Names{"ant", "bee", "cat"});
  DataSource source{
      .path = dir.path(), .split = Split::kValidation, .class_names = training->info().class_names};
  const auto validation = open_dataset(source);
  CHECK(labels_of(*validation) == std::vector{2});
  CHECK(contents(*validation) == Names{"val/cat/1.jpg"});
}

TEST_CASE_METHOD(Folders, "several folders share their classes by name") {
  put({"day1/a/1.jpg", "day1/c/1.jpg", "day2/b/1.jpg", "day2/c/1.jpg"});
  const auto data = open_dataset(dir / "day*");
  CHECK(labels_of(*data) == std::vector{0, 1, 2, 2});
  CHECK(contents(*data).back() == "day2/c/1.jpg");
  put({"day3/A/1.jpg"});
  CHECK_THROWS_WITH(open_dataset(dir / "day*"), Says("differ only in letter case"));
}

TEST_CASE_METHOD(Folders, "a folder named train is a class unless another split lies beside it") {
  put({"bus/1.jpg", "train/a/1.jpg", "train/b/1.jpg"});
  CHECK(open_dataset(dir.path())->info().class_names == Names{"bus", "train"});
  put({"val/a/1.jpg"});
  CHECK(open_dataset(dir.path())->info().class_names == Names{"a", "b"});
}

TEST_CASE_METHOD(Folders, "a path one level above the class folders is pointed out") {
  put({"pets/photos/cat/1.jpg", "pets/photos/dog/1.jpg"});
  CHECK_THROWS_WITH(open_dataset(dir / "pets"), Says("If those are the classes") && Says("photos"));
  put({"mixed/a/train/1.jpg", "mixed/a/val/1.jpg", "mixed/b/train/1.jpg", "mixed/b/val/1.jpg"});
  CHECK_THROWS_WITH(open_dataset(dir / "mixed"), Says("'train' and 'val', which would be mixed"));
}

TEST_CASE_METHOD(Folders, "a class keeps its number when the model's names repeat") {
  // model.json replaces the bytes of a name that are not UTF-8, so two names may become one.
  put({"zebra/1.jpg"});
  const DataSource source{.path = dir.path(), .class_names = {"\uFFFD", "\uFFFD", "zebra"}};
  CHECK(open_dataset(source)->label(0) == 2);
}

TEST_CASE("JPEGs are found by their content, also behind a sample that cannot be read") {
  const TempDir dir;
  write_text(dir / "a/1.jpg", "\x89PNG");
  CHECK_FALSE(holds_jpegs(*open_dataset(dir.path())));
  write_text(dir / "b/2.png", "\xFF\xD8");
  const auto data = open_dataset(dir.path());
  std::filesystem::remove(dir / "a/1.jpg");
  CHECK(holds_jpegs(*data));
}

}  // namespace
}  // namespace paceline::test
