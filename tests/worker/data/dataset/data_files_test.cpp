#include "worker/data/dataset/data_files.h"

#include <fmt/core.h>

#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"
#include "tests/worker/data/contents.h"

namespace paceline::test {
namespace {

using FileNames = std::vector<std::string>;

struct ShardFolder {
  void put(const FileNames& names) const {
    for (const std::string& name : names) write_tfrecord(dir / name, {{0, {1}}});
  }

  DataFiles find(const std::string& pattern = "", Split split = Split::kTraining) const {
    return find_data_files(dir / pattern, split);
  }

  FileNames found(const std::string& pattern = "", Split split = Split::kTraining) const {
    FileNames names;
    for (const auto& path : find(pattern, split).paths) names.push_back(path.filename());
    return names;
  }

  TempDir dir;
};

TEST_CASE_METHOD(ShardFolder, "a shard that a folder or a pattern lacks is named") {
  const auto [names, missing] = GENERATE(table<FileNames, std::string>({
      {{"t-00000-of-00003", "t-00002-of-00003"}, "t-00001-of-00003"},
      {{"t-00000-of-00003", "t-00001-of-00003"}, "t-00002-of-00003"},
      {{"t-2-of-3.tfrecord", "t-3-of-3.tfrecord.gz"}, "t-1-of-3.tfrecord"},
      {{"t-0001.tfrec", "t-0002.tfrec", "t-0004.tfrec"}, "t-0003.tfrec"},
      {{"t_0.tfrec", "t_2.tfrec"}, "t_1.tfrec"},
      {{"t_1.tfrec", "t_3.tfrec"}, "t_2.tfrec"},
  }));
  put(names);
  for (const char* pattern : {"", "t*", "t.[0-9]+.*"}) {
    CHECK_THROWS_WITH(find(pattern), Says("lacks 1 shard: " + (dir / missing).native() + ".\n"));
  }
}

TEST_CASE_METHOD(ShardFolder, "numbers that count no shards may have holes") {
  put({"y2019.tfrec", "y2021.tfrec", "2024-01.tfrec", "2024-03.tfrec", "n01440764.tfrec",
       "n01443537.tfrec"});
  CHECK(found().size() == 6);
}

TEST_CASE_METHOD(ShardFolder, "shards that are chosen by number are taken and the rest named") {
  put({"t-08-of-11", "t-09-of-11", "t-10-of-11"});
  CHECK(found("t-{08..10}-of-11") == FileNames{"t-08-of-11", "t-09-of-11", "t-10-of-11"});
  CHECK_THAT(find("t-0[89]-of-11").warnings.at(0),
             Says("leaves out 9 shards") && Says("t-00-of-11"));
  CHECK(found("{t-{08,10}-of-11,*.rec}").size() == 2);
  CHECK_THROWS_WITH(find("t-{06..10}-of-11"), Says("lacks 2 files") && Says("t-07-of-11"));
  CHECK_THROWS_WITH(find("t-{0..99999999999}"), Says("over 100000 names"));
  CHECK_THROWS_WITH(find("{0..999}{0..999}{0..999}"), Says("over 100000 names"));
}

TEST_CASE_METHOD(ShardFolder, "a record file too many is not passed over and not read twice") {
  put({"train-0-of-2", "train-1-of-2"});
  const auto [extra, fault] = GENERATE(table<std::string, std::string>({
      {"train-2-of-2", "beyond the 2 shards"},
      {"train-0-of-1", "two sets"},
      {"train-1-of-2.bak", "a copy of"},
      {"train-1-of-2 (1)", "a copy of"},
  }));
  put({extra});
  CHECK_THROWS_WITH(find(), Says(extra) && Says(fault));
}

TEST_CASE_METHOD(ShardFolder, "a second download of a shard is not read") {
  put({"a-0.tfrecord.gz", "a-0 (1).tfrecord.gz"});
  CHECK_THROWS_WITH(find(), Says("a-0 (1).tfrecord.gz looks like a copy"));
}

TEST_CASE_METHOD(ShardFolder, "a third split is named before all else that training leaves") {
  put({"train-0-of-1", "x.extra-0-of-1"});
  for (int i = 0; i < 9; ++i) put({fmt::format("test-{}-of-9", i)});
  CHECK(found() == FileNames{"train-0-of-1"});
  CHECK_THAT(find().unused.describe(), Says("10 files: " + (dir / "x.extra-0-of-1").native()));
}

TEST_CASE_METHOD(ShardFolder, "a set of shards may be dealt out among the splits' folders") {
  put({"train/s-0-of-3", "train/s-2-of-3", "val/s-1-of-3"});
  CHECK(found() == FileNames{"s-0-of-3", "s-2-of-3"});
  CHECK(found("val/*", Split::kValidation) == FileNames{"s-1-of-3"});
  CHECK_THROWS_WITH(find("*/s-*"), Says("both training and validation"));
  put({"val/s-0-of-3", "val/s-2-of-3"});
  CHECK_THROWS_WITH(find(), Says("lacks 1 shard") && Says("train/s-1-of-3"));
}

TEST_CASE_METHOD(ShardFolder, "all that lies beside the shards is counted and named") {
  put({"train-0-of-2", "train-1-of-2.gz", "train-0-of-2.gz", "test-0-of-1", "old/train-0-of-1"});
  write_text(dir / ".DS_Store", "x");
  write_text(dir / "README", "x");
  CHECK(found() == FileNames{"train-0-of-2", "train-1-of-2.gz"});
  CHECK_THAT(find().unused.describe(), Says("5 files") && Says("README") &&
                                           Says("train-0-of-2.gz") && Says("old") &&
                                           Says("test-0-of-1") && Says(".DS_Store"));
  CHECK_THROWS_WITH(find("train-0-of-2;" + (dir / "README").native()),
                    Says("README is no TFRecord"));
}

TEST_CASE_METHOD(ShardFolder, "neither split gets the other's files unless they are named") {
  put({"train.tfrecord"});
  CHECK_THROWS_WITH(find("", Split::kValidation), Says("no files for validation"));
  put({GENERATE("val.tfrecord", "test.tfrecord")});
  CHECK_THROWS_WITH(find("*.tfrecord"), Says("both training and validation"));
  CHECK(found("{train,val,test}.*").size() == 2);
  std::filesystem::remove(dir / "train.tfrecord");
  CHECK_THROWS_WITH(find(), Says("no files for training"));
}

TEST_CASE_METHOD(ShardFolder, "folders that are named for splits are not taken for classes") {
  const auto [training, validation] = GENERATE(table<std::string, std::string>(
      {{"train", "val"}, {"seg_train", "seg_test"}, {"Training set", "eval"}, {"train", "test1"}}));
  write_text(dir / training / "sea/1.jpg", "x");
  write_text(dir / validation / "sea/1.jpg", "x");
  CHECK(found() == FileNames{training});
  CHECK(found("", Split::kValidation) == FileNames{validation});
  CHECK_THAT(find().unused.describe(), Says(validation));
  CHECK_THROWS_WITH(find("*"), Says("both training and validation"));
}

TEST_CASE_METHOD(ShardFolder, "flat splits and the parts of a split are not taken for classes") {
  write_text(dir / "flat/train/cat.0.jpg", "x");
  write_text(dir / "flat/test1/1.jpg", "x");
  CHECK_THROWS_WITH(find("flat"), Says("flat/train holds images"));
  for (const std::string part : {"train.X1", "train.X2", "train.X3", "train.X4", "val.X"}) {
    write_text(dir / "parts" / part / "sea/1.jpg", "x");
  }
  CHECK_THROWS_WITH(find("parts"), Says("train.X2 are named for training"));
  CHECK(found("parts/train.*").size() == 4);
}

TEST_CASE_METHOD(ShardFolder,
                 "classes with a split's word stay classes and records do not hide them") {
  write_text(dir / "bullet_train/1.jpg", "x");
  write_text(dir / "test_tube/1.jpg", "x");
  CHECK(open_dataset(dir.path())->classes() == 2);
  write_text(dir / "cat/1.jpg", "x");
  write_text(dir / "dog/1.jpg", "x");
  put({"old.tfrecord"});
  CHECK_THROWS_WITH(find(), Says("both class folders and record files"));
}

TEST_CASE_METHOD(ShardFolder, "shards one level down are pointed to") {
  put({"5.1.0/a.tfrecord"});
  CHECK_THROWS_WITH(open_dataset(dir.path()), Says("5.1.0 is no class folder") && Says("TFRecord"));
}

TEST_CASE_METHOD(ShardFolder, "a file of another kind is called what it is with the way on") {
  using namespace std::string_literals;
  const auto [name, content, what, way] =
      GENERATE(table<std::string, std::string, std::string, std::string>({
          {"train-00000-of-00001.parquet", "PAR1\x15", "Parquet", "pyarrow"},
          {"data.arrow", "\xFF\xFF\xFF\xFF\x10", "Arrow", "pyarrow"},
          {"a.h5", "\x89HDF\r\n\x1A\n", "HDF5", "h5py"},
          {"data.mdb", std::string(16, '\0') + "\xDE\xC0\xEF\xBE", "LMDB", "lmdb"},
          {"a.npy", "\x93NUMPY\x01", "NumPy", "numpy.load"},
          {"a.npz", "PK\x03\x04", "NumPy", "numpy.load"},
          {"a.zip", "PK\x03\x04", "zip", "unzip"},
          {"data_batch_1", "\x80\x02}q", "pickle", "binary version"},
          {"mnist.pkl.gz", "\x80\x02]q", "pickle", "Python"},
          {"a.tar.zst", "\x28\xB5\x2F\xFD", "zstd", "unzstd"},
          {"a.rec.xz", "\xFD\x37zXZ\0"s, "xz", "unxz"},
          {"a.bz2", "BZh91AY&SY", "bzip2", "bunzip2"},
          {"a.tfrecord", "\x78\x9C\x01", "zlib", "GZIP"},
          {"train.rec", "version https://git-lfs.github.com/spec/v1\n", "Git LFS", "git lfs pull"},
          {"train-000.tar", "\n<!DOCTYPE html><title>403", "HTML", "again"},
          {"instances.json", R"({"info": {}, "licenses": [)", "COCO", "label file"},
      }));
  const TempDir above;
  write_text(above / "data" / name, content);
  write_text(dir / name, content);
  for (const std::string& pattern : {name, ""s}) {
    CHECK_THROWS_WITH(find(pattern), Says(name + " is") && Says(what) && Says(way));
  }
  CHECK_THROWS_WITH(open_dataset(above.path()), Says(name + " is") && Says(what));
}

}  // namespace
}  // namespace paceline::test
