#include "worker/data/dataset/records/unpacked_files.h"

#include <algorithm>
#include <future>

#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"
#include "tests/worker/data/contents.h"
#include "tests/worker/data/pictures.h"
#include "worker/data/dataset/sample_index.h"
#include "worker/data/formats/gzip_stream.h"

namespace paceline::test {
namespace {

namespace fs = std::filesystem;

struct GzipShard {
  GzipShard() { write_tfrecord(source.path, {{1, image}, {0, {7}}}); }

  TempDir dir;
  Random random{1};
  Bytes image = noise(3000, random);
  DataSource source{.path = dir / "a.tfrecord.gz", .index_cache = dir / "cache"};
};

TEST_CASE_METHOD(GzipShard, "gzip is unpacked once for all readers and again when it changes") {
  const auto copy_stamp = [&] {
    return Stamp::of(UnpackedFiles({source.path}, source).paths().at(0));
  };
  auto other = std::async(std::launch::async, copy_stamp);
  const Stamp first = copy_stamp();
  CHECK(first.size > 3000);
  CHECK(other.get().size == first.size);
  const fs::path copy = UnpackedFiles({source.path}, source).paths().at(0);
  fs::create_hard_link(copy, dir / "same");
  const auto data = open_dataset(source);
  CHECK(fs::equivalent(copy, dir / "same"));
  CHECK(image_of(*data, 0) == image);
  CHECK_THAT(data->describe_sample(1), Says("record 1 of " + source.path));

  write_tfrecord(source.path, {{1, image}, {0, {8}}});
  CHECK(image_of(*open_dataset(source), 1) == Bytes{8});
}

TEST_CASE_METHOD(GzipShard,
                 "without a writable cache the copy of a gzip file goes with its reader") {
  write_text(source.index_cache, "a file");
  if (GENERATE(false, true)) source.index_cache.clear();
  CHECK(image_of(*open_dataset(source), 0) == image);
  std::optional<UnpackedFiles> files(std::in_place, std::vector<fs::path>{source.path}, source);
  const fs::path copy = files->paths().at(0);
  CHECK(fs::exists(copy));
  files.reset();
  CHECK_FALSE(fs::exists(copy.parent_path()));
}

TEST_CASE_METHOD(GzipShard, "all members of a gzip file are read and no damage to it passes") {
  const Bytes member = read_bytes(source.path);
  Bytes bytes = member;
  bytes.insert(bytes.end(), member.begin(), member.end());
  source.path = dir / "joined.tfrecord";
  source.skip_damaged = true;
  write_bytes(source.path, bytes);
  CHECK(open_dataset(source)->size() == 4);
  write_bytes(source.path, std::span(bytes).first(bytes.size() - 1));
  CHECK_THROWS_WITH(open_dataset(source), Says("joined.tfrecord is cut short"));
  bytes[member.size() + GENERATE(0, 1500)] ^= 1;
  write_bytes(source.path, bytes);
  CHECK_THROWS_WITH(open_dataset(source), Says("joined.tfrecord is damaged"));
}

TEST_CASE("a gzip bomb is refused at the start") {
  const TempDir dir;
  write_bytes(dir / "one.gz", Bytes(1 << 20));
  const Bytes member = read_bytes(dir / "one.gz");
  Bytes bomb;
  for (int i = 0; i < 2000; ++i) bomb.insert(bomb.end(), member.begin(), member.end());
  write_bytes(dir / "bomb", bomb);
  const InputFile file(dir / "bomb");
  GzipStream stream(file, 1 << 20);
  Bytes content(4 << 20);
  CHECK_THROWS_WITH(stream.read_some(content), Says("over 100 times its size"));
}

}  // namespace
}  // namespace paceline::test
