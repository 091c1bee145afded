#include "worker/data/formats/webdataset.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"
#include "tests/worker/data/contents.h"

namespace paceline::test {
namespace {

struct Shard {
  // Returns the offset of its header.
  std::size_t add(const std::string& name, const std::string& content, char type = '0') {
    std::string header(512, '\0');
    header.replace(0, name.size(), name);
    header.replace(124, 11, fmt::format("{:011o}", content.size()));
    header.replace(148, 8, 8, ' ');
    header[156] = type;
    header.replace(257, 5, "ustar");
    header.replace(148, 6, fmt::format("{:06o}", std::accumulate(header.begin(), header.end(), 0)));
    const std::size_t offset = bytes.size();
    bytes += header + content + std::string(-content.size() % 512, '\0');
    return offset;
  }

  // Sample i has label i and an image of 2,000 bytes. Returns their offsets.
  std::vector<std::size_t> add_samples(int count) {
    std::vector<std::size_t> offsets(count);
    for (int i = 0; i < count; ++i) {
      offsets[i] = add(fmt::format("{}.cls", i), std::to_string(i));
      add(fmt::format("{}.jpg", i), std::string(2000, 'x'));
    }
    return offsets;
  }

  std::unique_ptr<Dataset> open(std::size_t end_mark = 1024) {
    write_text(source.path, bytes + std::string(end_mark, '\0'));
    return open_dataset(source);
  }

  TempDir dir;
  DataSource source{.path = dir / "a.tar", .skip_damaged = true};
  std::string bytes;
};

TEST_CASE_METHOD(Shard, "a sample's members are found by their name in any order and any form") {
  add("d/", "", '5');
  add("d/b.JPG", "B");
  add("d/a.cls", "4\r\n");
  add("d/a.txt", "a caption");
  add("d/a.webp", "A");
  add("d/b.json", R"({"width": 3, "label": 2})");
  add("e/a.png", "C");
  add("e/a.json", R"({"label": "9"})");
  add("e/a.label", "7");
  add("d/a.cls", "5");
  add("d/a.webp", "D");
  const auto data = open();
  CHECK(labels_of(*data) == std::vector{2, 4, 7, 5});
  CHECK(image_of(*data, 1) == Bytes{'A'});
  CHECK_THAT(data->describe_sample(2), Says("e/a.png, record 2 of"));
  CHECK(data->info().damaged.empty());
  CHECK(data->info().unused.count == 0);
}

TEST_CASE_METHOD(Shard, "long names and sizes come from the headers before a member") {
  const std::string key(150, 'k');
  add("././@LongLink", key + ".cls", 'L');
  add("kkk", "6");
  add("pax", "13 mtime=1.5\n164 path=" + key + ".jpg\n", 'x');
  add("kkk", "image");
  const auto data = open();
  CHECK(labels_of(*data) == std::vector{6});
  CHECK_THAT(data->describe_sample(0), Says(key + ".jpg"));

  add("pax", "29 size=18446744073709551615\n", 'x');
  add("b.jpg", "");
  CHECK_THROWS_WITH(open(), Says("cut short"));
}

TEST_CASE_METHOD(Shard, "headers and labels of a shard beyond their limits are refused") {
  add_samples(1);
  add("b.jpg", "B");
  add("b.json", std::string(kLongestLabelMember + 1, ' '));
  CHECK_THAT(open()->info().damaged.at(0).reason, Says("b.json is beyond the limit"));
  for (int i = 0; i < 1100; ++i) add("pax", "13 mtime=1.5\n", 'x');
  CHECK_THROWS_WITH(open(), Says("beyond the limit of 1 MiB"));
}

TEST_CASE_METHOD(Shard, "every member of a shard that is no sample is counted and named") {
  add_samples(1);
  add("README", "notes");
  add("._0.jpg", "a Mac's attributes");
  add("0.mask.png", "M");
  add("lone.jpg", "L");
  add("blind.cls", "1");
  add("link.jpg", "", '1');
  add("link.cls", "1");
  add("named.jpg", "N");
  add("named.json", R"({"label": "cat", "id": 3})");
  const auto data = open();
  CHECK(data->size() == 1);
  CHECK_THAT(data->info().unused.describe(),
             Says("3 files") && Says("README in") && Says("0.mask.png"));
  const std::vector<DamagedSample>& damage = data->info().damaged;
  REQUIRE(damage.size() == 4);
  CHECK_THAT(damage[0].reason, Says("lone.jpg has no .cls or .json"));
  CHECK_THAT(damage[1].reason, Says("no image") && Says("blind.cls"));
  CHECK_THAT(damage[2].reason, Says("link.jpg is a link"));
  CHECK_THAT(damage[3].reason, Says("\"label\" (string)") && Says("\"id\" (number)"));
}

TEST_CASE_METHOD(Shard, "a shard's sample with several labels or images is not guessed at") {
  add("a.jpg", "A");
  GENERATE(false, true) ? add("a.cls", "3 5") : add("a.json", R"({"labels": [3, 5]})");
  CHECK_THROWS_WITH(open(), Says("has 2 labels"));
  source.label_index = 1;
  CHECK(open()->label(0) == 5);
  add("a.png", "B");
  CHECK_THROWS_WITH(open(), Says("several images") && Says("a.png"));
}

TEST_CASE_METHOD(Shard, "a shard that is cut anywhere is refused") {
  add_samples(3);
  const std::string whole = bytes;
  for (std::size_t size = 4096; size <= whole.size(); size += 256) {
    bytes = whole.substr(0, size);
    CAPTURE(size);
    REQUIRE_THROWS_WITH(open(0), Says("a.tar from byte") && Says("cut short"));
  }
}

TEST_CASE_METHOD(Shard, "a damaged header costs one sample and a hole costs all that it held") {
  const std::vector<std::size_t> offsets = add_samples(30);
  const auto [from, to, lost] = GENERATE_REF(table<std::size_t, std::size_t, std::uint64_t>({
      {offsets[5], offsets[5] + 1, 1},
      {offsets[5] + 1024, offsets[5] + 1025, 1},
      {offsets[5], offsets[7], 2},
      {offsets[5] + 1024, offsets[20], 15},
      {offsets[20], bytes.size(), 10},
  }));
  bytes.replace(from, to - from, to - from, '\0');
  source.skip_cut_files = to == bytes.size();
  const auto data = open();
  CHECK(data->size() == 30 - lost);
  REQUIRE(data->info().damaged.size() == 1);
  CHECK(data->info().damaged[0].samples == lost);
}

TEST_CASE_METHOD(Shard, "shards that were joined are read to the end") {
  add_samples(2);
  bytes.resize(10240);
  add_samples(3);
  const auto data = open();
  CHECK(labels_of(*data) == std::vector{0, 1, 0, 1, 2});
  CHECK(data->info().damaged.empty());
}

TEST_CASE_METHOD(Shard, "a shard that was closed without a sample is named") {
  add_samples(2);
  open();
  write_bytes(dir / "b.tar", Bytes(10240));
  CHECK_THAT(open_dataset(dir.path())->info().unused.describe(), Says("b.tar (no samples)"));
}

TEST_CASE_METHOD(Shard, "an archive of class folders is called that and hides no folders") {
  source.path = dir / GENERATE("a.tar", "a.tar.gz");
  add("cat/1.jpg", "A");
  add("dog/1.jpg", "B");
  CHECK_THROWS_WITH(open(),
                    Says("is a tar archive") && Says("cat/1.jpg and dog/1.jpg") && Says("tar -xf"));
  CHECK_THROWS_WITH(open_dataset(dir.path()), Says("is a tar archive"));
  write_text(dir / "cat/1.jpg", "A");
  write_text(dir / "dog/1.jpg", "B");
  CHECK(labels_of(*open_dataset(dir.path())) == std::vector{0, 1});
}

}  // namespace
}  // namespace paceline::test
