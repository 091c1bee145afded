#include <fmt/core.h>

#include <atomic>
#include <thread>

#include "common/base/error.h"
#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"
#include "tests/worker/data/contents.h"
#include "tests/worker/data/pictures.h"

namespace paceline::test {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr int kSamples = 1200;

struct Cached {
  Cached() {
    source.progress = [&](std::string_view activity, double fraction) {
      if (activity.starts_with("Indexing") && fraction >= 0 && fraction <= 1) ++progress_calls;
    };
  }

  void write_records(float label) const {
    write_recordio(source.path, std::vector<ImageRecord>(kSamples, {label, {1, 2, 3}}));
    settle();
  }

  // An index of files that changed a moment ago is not kept.
  void settle() const {
    const auto time = fs::last_write_time(dir.path()).time_since_epoch();
    std::this_thread::sleep_for(time % 1s == 0s ? 2100ms : 40ms);
  }

  bool opening_builds() {
    progress_calls = 0;
    data = open_dataset(source);
    return progress_calls > 0;
  }

  fs::path index_file() const {
    for (const fs::directory_entry& entry : fs::directory_iterator(source.index_cache)) {
      if (entry.path().extension() == ".index") return entry.path();
    }
    return {};
  }

  TempDir dir;
  DataSource source{.path = dir / "data/a.rec", .skip_damaged = true, .index_cache = dir / "cache"};
  std::atomic<int> progress_calls = 0;
  std::unique_ptr<Dataset> data;
};

TEST_CASE_METHOD(Cached, "an index is built once and kept small and apart from the data") {
  write_records(3);
  Bytes bytes = read_bytes(source.path);
  bytes[36] = 0;  // the second record's marker
  write_bytes(source.path, bytes);
  settle();
  const fs::file_time_type untouched = fs::last_write_time(dir / "data");
  REQUIRE(opening_builds());
  const std::vector<DamagedSample> damage = data->info().damaged;
  CHECK_FALSE(opening_builds());
  CHECK(labels_of(*data) == std::vector(kSamples - 1, 3));
  CHECK(image_of(*data, kSamples - 2) == Bytes{1, 2, 3});
  CHECK((damage.size() == 1 && data->info().damaged == damage));
  CHECK(fs::file_size(index_file()) < 13UL * kSamples);
  CHECK(fs::last_write_time(dir / "data") == untouched);
}

TEST_CASE_METHOD(Cached, "a changed file or .idx is indexed anew even at the same size and date") {
  write_records(3);
  const fs::file_time_type date = fs::last_write_time(source.path);
  opening_builds();
  write_records(4);
  fs::last_write_time(source.path, date);
  CHECK(opening_builds());
  CHECK(data->label(0) == 4);

  source.index_path = dir / "first.idx";
  for (const int count : {1100, 1050}) {
    std::string lines;
    for (int i = 0; i < count; ++i) lines += fmt::format("{}\t{}\n", i, 36 * i);
    write_text(source.index_path, lines);
    settle();
    CHECK(opening_builds());
    CHECK_FALSE(opening_builds());
    CHECK(data->size() == static_cast<std::uint64_t>(count));
  }
}

TEST_CASE_METHOD(Cached, "the index of class folders notices a new image or class at any depth") {
  source.path = dir / "data";
  for (int i = 0; i < kSamples; ++i) write_text(dir / fmt::format("data/b/in/{}.jpg", i), "x");
  std::uint64_t size = kSamples;
  for (const char* added : {"data/b/1.jpg", "data/b/in/new.jpg", "data/a/1.jpg"}) {
    write_text(dir / added, "y");
    settle();
    CHECK(opening_builds());
    CHECK_FALSE(opening_builds());
    CHECK(data->size() == ++size);
    CHECK(image_of(*data, 0) == Bytes{'y'});
  }
  CHECK(data->info().class_names == std::vector<std::string>{"a", "b"});
}

TEST_CASE_METHOD(Cached, "a link to a folder that has gone missing is refused despite the index") {
  source.path = dir / "data";
  source.skip_damaged = true;
  for (int i = 0; i < kSamples; ++i) write_text(dir / fmt::format("data/b/{}.jpg", i), "x");
  write_text(dir / "data/loose.jpg", "x");
  write_text(dir / "disk/1.jpg", "y");
  fs::create_directory_symlink(dir / "disk", dir / GENERATE("data/a", "data/b/more"));
  settle();
  REQUIRE(opening_builds());
  CHECK_FALSE(opening_builds());
  CHECK(data->size() == kSamples + 1);
  CHECK(data->info().damaged.size() == 1);
  fs::rename(dir / "disk", dir / "unmounted");
  CHECK_THROWS_WITH(open_dataset(source), Says("is a broken link") && Says("Mount its disk"));
}

TEST_CASE_METHOD(Cached, "hosts that share a cache keep an index each for their copies of a path") {
  for (const int host : {0, 1}) {
    write_records(static_cast<float>(host));
    REQUIRE(opening_builds());
    fs::rename(dir / "data", dir / std::to_string(host));
  }
  for (const int host : {0, 1}) {
    fs::rename(dir / std::to_string(host), dir / "data");
    CHECK_FALSE(opening_builds());
    CHECK(data->label(0) == host);
    fs::remove_all(dir / "data");
  }
}

TEST_CASE_METHOD(Cached, "a damaged index file is built again") {
  write_records(3);
  opening_builds();
  Random random(1);
  for (int round = 0; round < 40; ++round) {
    Bytes bytes = read_bytes(index_file());
    corrupt(bytes, random);
    write_bytes(index_file(), bytes);
    REQUIRE(opening_builds());
    REQUIRE(labels_of(*data) == std::vector(kSamples, 3));
  }
}

TEST_CASE_METHOD(Cached, "a cache that cannot be written costs only a warning") {
  write_records(3);
  source.index_cache = dir / "data/a.rec/cache";
  CHECK(opening_builds());
  CHECK_THAT(data->info().warnings.at(0), Says("will be built again"));
}

TEST_CASE_METHOD(Cached, "a second opener waits for the first and takes over if that gives up") {
  write_records(3);
  const bool gives_up = GENERATE(false, true);
  std::atomic<bool> building = false;
  std::atomic<bool> awaited = false;
  DataSource first = source;
  first.progress = [&](std::string_view /*activity*/, double /*fraction*/) {
    building = true;
    building.notify_all();
    awaited.wait(false);
    if (gives_up) fail("interrupted");
  };
  bool first_failed = false;
  std::jthread builder([&] {
    try {
      open_dataset(first);
    } catch (const Error&) {
      first_failed = true;
    }
  });
  building.wait(false);
  bool built = false;
  source.progress = [&](std::string_view activity, double /*fraction*/) {
    built = built || activity.starts_with("Indexing");
    awaited = true;
    awaited.notify_all();
  };
  CHECK(open_dataset(source)->size() == kSamples);
  builder.join();
  CHECK(built == gives_up);
  CHECK(first_failed == gives_up);
}

}  // namespace
}  // namespace paceline::test
