#include "worker/data/loader/loader.h"

#include <algorithm>
#include <atomic>
#include <fstream>
#include <map>
#include <set>
#include <thread>

#include "common/base/error.h"
#include "common/files/host_resources.h"
#include "tests/support/catch.h"
#include "tests/support/sanitizer.h"
#include "tests/support/temp_dir.h"
#include "tests/worker/data/pictures.h"
#include "worker/data/loader/image_cache.h"

namespace paceline::test {
namespace {

struct Sample {
  std::uint64_t id;
  int label;
  std::uint64_t seed;
  Bytes image;

  bool operator==(const Sample&) const = default;
};

// JPEGs of very different sizes. Record i has label i.
std::vector<ImageRecord> skewed_records(int count) {
  Random random(count);
  std::vector<ImageRecord> records;
  for (int i = 0; i < count; ++i) {
    const ImageShape shape{3, i % 5 == 0 ? 120 : between(random, 12, 24), between(random, 12, 40)};
    records.push_back({static_cast<float>(i), encode_jpeg(shape, noise(shape.size(), random))});
  }
  return records;
}

// One image many times over, with something done at each read.
class RepeatedImage final : public Dataset {
 public:
  RepeatedImage(std::size_t count, std::function<void()> on_read)
      : Dataset(std::vector<std::int32_t>(count)), on_read_(std::move(on_read)) {}

  std::string describe_sample(std::uint64_t sample) const override {
    return std::to_string(sample);
  }

  std::span<const std::uint8_t> read(std::uint64_t /*sample*/, Bytes& /*buffer*/) const override {
    on_read_();
    return image_;
  }

 private:
  std::function<void()> on_read_;
  Bytes image_ = skewed_records(1).front().image;
};

// Whole, cut short, garbage, empty, and damaged only near the bottom.
std::vector<ImageRecord> dirty_records() {
  std::vector<ImageRecord> records = skewed_records(45);
  records[5].image.resize(records[5].image.size() - 60);
  records[6].image.assign(90, 3);
  records[7].image.clear();
  Bytes& late = records[10].image;
  late.erase(late.end() - std::ssize(late) / 4, late.end() - 2);
  return records;
}

struct Job {
  std::unique_ptr<Dataset> open(const std::vector<ImageRecord>& records) const {
    write_recordio(dir / "a.rec", records);
    return open_dataset(dir / "a.rec");
  }

  // One epoch as `workers` see it, step by step and in rank order, each prefetching all it may.
  std::vector<Sample> run_epoch(const Dataset& dataset, int workers, std::uint64_t epoch) {
    const std::uint64_t global = static_cast<std::uint64_t>(workers) * options.batch;
    std::vector<std::vector<Sample>> steps((dataset.size() + global - 1) / global);
    for (int rank = 0; rank < workers; ++rank) {
      Loader loader(dataset, options);
      std::uint64_t ahead = 0;
      for (std::uint64_t step = 0; step < steps.size(); ++step) {
        for (; ahead < std::min(steps.size(), step + options.depth); ++ahead) {
          const Range batch{ahead * global, std::min((ahead + 1) * global, dataset.size())};
          loader.request(epoch, slice_of(batch, workers, rank));
        }
        const Batch batch = loader.next();
        for (const DamagedSample& damage : batch.skipped) skipped.insert(damage.location);
        for (int i = 0; i < batch.count; ++i) {
          const std::uint8_t* image = batch.images + i * options.shape.size();
          steps[step].push_back({batch.ids[i], batch.labels[i], batch.seeds[i],
                                 Bytes(image, image + options.shape.size())});
        }
      }
    }
    std::vector<Sample> samples;
    for (const auto& step : steps) samples.insert(samples.end(), step.begin(), step.end());
    return samples;
  }

  TempDir dir;
  std::set<std::string> skipped;
  LoaderOptions options{.shape = {3, 8, 8},
                        .augmentation = {.random_resized_crop = true, .mirror = true},
                        .shuffle = true,
                        .seed = 5,
                        .batch = 4,
                        .threads = 2,
                        .depth = 3};
};

TEST_CASE_METHOD(Job, "workers use every sample once whatever the size of the data set") {
  const int size = GENERATE(1, 2, 11, 12, 13, 37);
  const auto dataset = open(skewed_records(size));
  for (int epoch = 0; epoch < 4; ++epoch) {
    std::set<int> labels;
    for (const Sample& sample : run_epoch(*dataset, 3, epoch)) {
      REQUIRE(sample.id == static_cast<std::uint64_t>(sample.label));
      REQUIRE(labels.insert(sample.label).second);
    }
    REQUIRE(std::ssize(labels) == size);
  }
}

TEST_CASE_METHOD(Job, "an epoch does not depend on threads or depth or batch size or workers") {
  Random random(1);
  write_idx(dir / "images", {3, 9, 9}, noise(std::size_t{243} * 900, random), noise(900, random));
  const auto dataset =
      GENERATE(false, true) ? open_dataset(dir / "images") : open(skewed_records(61));
  const std::vector<Sample> expected = run_epoch(*dataset, 1, 2);
  for (const int threads : {1, 3, 16}) {
    options.threads = options.cores = threads;
    options.depth = between(random, 1, 5);
    options.batch = threads == 3 ? 800 : between(random, 1, 20);
    REQUIRE(run_epoch(*dataset, threads == 3 ? 1 : between(random, 2, 4), 2) == expected);
  }
}

TEST_CASE_METHOD(Job, "order and crops and dropout seeds change with the epoch and the seed") {
  const auto dataset = open(skewed_records(40));
  const std::vector<Sample> first = run_epoch(*dataset, 2, 0);
  const bool same_seed = GENERATE(true, false);
  options.seed += same_seed ? 0 : 1;
  const std::vector<Sample> second = run_epoch(*dataset, 2, same_seed ? 1 : 0);

  std::map<std::uint64_t, std::size_t> place_in_first;
  for (std::size_t i = 0; i < first.size(); ++i) place_in_first[first[i].id] = i;
  int same_place = 0;
  int same_worker = 0;
  int same_crop = 0;
  std::set<std::uint64_t> seeds;
  for (std::size_t i = 0; i < second.size(); ++i) {
    const std::size_t before = place_in_first[second[i].id];
    same_place += before == i ? 1 : 0;
    same_worker += before / 4 % 2 == i / 4 % 2 ? 1 : 0;
    same_crop += first[before].image == second[i].image ? 1 : 0;
    seeds.insert({first[i].seed, second[i].seed});
  }
  CHECK(same_place <= 5);
  CHECK(same_worker <= 30);
  CHECK(same_crop <= 1);
  CHECK(seeds.size() == 80);
}

TEST_CASE_METHOD(Job, "without shuffling or augmentation every epoch is the file in order") {
  const auto dataset = open(skewed_records(10));
  options.shuffle = false;
  options.augmentation = {};
  const std::vector<Sample> first = run_epoch(*dataset, 2, 0);
  const std::vector<Sample> later = run_epoch(*dataset, 2, 3);
  for (std::size_t i = 0; i < 10; ++i) {
    CHECK(first.at(i).id == i);
    CHECK(first.at(i).image == later.at(i).image);
  }
}

TEST_CASE_METHOD(Job, "a damaged image fails its own batch only and is named by file and offset") {
  std::vector<ImageRecord> records = skewed_records(8);
  records[1].image.resize(100);
  records[2].image.clear();
  const std::uint64_t offset = write_recordio(dir / "a.rec", records)[1];
  const auto dataset = open_dataset(dir / "a.rec");
  options.shuffle = false;
  options.threads = 4;
  Loader loader(*dataset, options);
  for (int round = 0; round < 20; ++round) {
    loader.request(0, {0, 4});
    loader.request(0, {4, 8});
    REQUIRE_THROWS_WITH(loader.next(), Says(fmt::format("a.rec (at byte {}): the JPEG", offset)));
    REQUIRE(loader.next().labels[3] == 7);
  }
}

TEST_CASE_METHOD(Job, "skipping damaged samples leaves the others as they are and in order") {
  options.augmentation = {.mirror = true, .colour = {0.4, 0.4, 0.4, 0.1}};
  std::vector<ImageRecord> records = dirty_records();
  records[10] = skewed_records(45)[10];
  std::vector<Sample> expected = run_epoch(*open(skewed_records(45)), 1, 0);
  std::erase_if(expected, [](const Sample& sample) { return sample.id >= 5 && sample.id <= 7; });
  options.skip_damaged = true;
  for (const int threads : {1, 5}) {
    options.threads = options.cores = options.batch = threads;
    CHECK(run_epoch(*open(records), 2, 0) == expected);
  }
  REQUIRE(skipped.size() == 3);
  CHECK_THAT(*skipped.begin(), Says("record 5 of") && Says("a.rec (at byte "));
}

TEST_CASE_METHOD(Job, "a failing disk stops the batch and is not skipped as damage") {
  options.skip_damaged = true;
  const RepeatedImage data(4, [] { fail("Input/output error"); });
  CHECK_THROWS_WITH(run_epoch(data, 1, 0), Says("Input/output error"));
}

TEST_CASE_METHOD(Job, "pixels and skips do not depend on what the cache holds") {
  const auto dataset = open(dirty_records());
  options.skip_damaged = true;
  options.cache_side = GENERATE(0, 5, 14);
  options.batch = 45;
  const auto run = [&](std::uint64_t bytes, int threads) {
    CacheMemory memory(bytes);
    options.cache = &memory;
    options.threads = options.cores = threads;
    Loader loader(*dataset, options);
    std::vector<Bytes> epochs;
    for (int epoch = 0; epoch < 12; ++epoch) {
      loader.request(epoch, {0, 45});
      const Batch batch = loader.next();
      epochs.emplace_back(batch.images, batch.images + batch.count * options.shape.size());
    }
    CHECK(memory.used() <= bytes);
    return epochs;
  };
  const std::vector<Bytes> without_room = run(1, 1);
  CHECK(run(3000, 4) == without_room);
  CHECK(run(1 << 20, 3) == without_room);
  // The image that is damaged near its bottom is skipped only when the crop reaches there.
  std::set<std::size_t> counts;
  for (const Bytes& epoch : without_room) counts.insert(epoch.size() / options.shape.size());
  CHECK(counts == std::set<std::size_t>{41, 42});
}

TEST_CASE_METHOD(Job, "the cache spares the reads of the share that fits") {
  std::atomic<int> reads = 0;
  const RepeatedImage data(100, [&] { ++reads; });
  const int fitting = GENERATE(30, 100);
  options.cache_side = 8;
  options.batch = 100;
  const auto reads_in_second_epoch = [&](CacheMemory& memory) {
    options.cache = &memory;
    Loader loader(data, options);
    for (int epoch = 0; epoch < 2; ++epoch) {
      reads = 0;
      loader.request(epoch, {0, 100});
      loader.next();
    }
    return reads.load();
  };
  CacheMemory ample(1 << 20);
  reads_in_second_epoch(ample);
  CacheMemory limited(ample.used() / 100 * fitting);
  CHECK(reads_in_second_epoch(limited) == 100 - fitting);
}

TEST_CASE_METHOD(Job, "validation pixels are the same with and without the cache") {
  const auto dataset = open(skewed_records(20));
  options.augmentation = {.resize = 10};
  const std::vector<Sample> plain = run_epoch(*dataset, 1, 0);
  CacheMemory memory(1 << 20);
  options.cache = &memory;
  options.cache_side = 10;
  const std::vector<Sample> cached = run_epoch(*dataset, 1, 0);
  for (std::size_t i = 0; i < plain.size(); ++i) {
    CHECK(difference(plain[i].image, cached.at(i).image).mean < 0.1);
  }
}

TEST_CASE_METHOD(Job, "threads beyond the cores start only when reads leave the cores idle") {
  const bool slow_disk = GENERATE(false, true);
  const RepeatedImage data(4, [&] {
    if (slow_disk) std::this_thread::sleep_for(std::chrono::milliseconds(5));
  });
  options.threads = 64;
  options.cores = 2;
  Loader loader(data, options);
  for (int epoch = 0; epoch < 10; ++epoch) {
    loader.request(epoch, {0, 4});
    loader.next();
  }
  CHECK((slow_disk ? loader.active_threads() > 8 : loader.active_threads() == 2));
}

TEST_CASE_METHOD(Job, "decoders stay on the CPUs they are given and the caller stays free") {
  const std::vector<int> before = allowed_cpus();
  options.cpus = {before.back()};
  std::atomic<int> strays = 0;
  const RepeatedImage data(20, [&] { strays += allowed_cpus() == options.cpus ? 0 : 1; });
  CHECK(run_epoch(data, 1, 0).size() == 20);
  CHECK(strays == 0);
  CHECK(allowed_cpus() == before);
}

TEST_CASE_METHOD(Job, "with a million records memory is flat and decoders add only their buffers") {
  SKIP_UNDER_SANITIZER("memory is not flat");
  constexpr std::uint64_t kRecords = 1'000'000;
  constexpr std::uint64_t kMiB = 1 << 20;
  write_recordio(dir / "one.rec", {{.image = encode_png({1, 1, 1}, Bytes{9})}});
  const Bytes record = read_bytes(dir / "one.rec");
  {
    std::ofstream file(dir / "a.rec", std::ios::binary);
    for (std::uint64_t i = 0; i < kRecords; ++i) {
      file.write(reinterpret_cast<const char*>(record.data()), std::ssize(record));
    }
  }
  const std::uint64_t empty = resident_bytes();
  const auto dataset = open_dataset(dir / "a.rec");
  REQUIRE(dataset->size() == kRecords);
  const std::uint64_t indexed = resident_bytes();
  CHECK(indexed < empty + 64 * kRecords);

  options.threads = options.cores = 16;
  options.batch = 1000;
  Loader loader(*dataset, options);
  std::uint64_t warm = 0;
  for (std::uint64_t epoch = 0; epoch < 60; ++epoch) {
    loader.request(epoch, {epoch * 16'000, epoch * 16'000 + 1000});
    REQUIRE(loader.next().count == 1000);
    if (epoch == 20) warm = resident_bytes();
  }
  CHECK(warm < indexed + 16 * kMiB / 2);
  CHECK(resident_bytes() < warm + kMiB);
}

TEST_CASE_METHOD(Job, "a held batch stays intact inside the loader's one block") {
  const auto dataset = open(skewed_records(12));
  Loader loader(*dataset, options);
  const std::span<std::byte> block = loader.memory();
  CHECK(block.size() == Loader::memory_needed(options));
  loader.request(0, {0, 4});
  Batch held;
  held = loader.next();
  const Bytes before(held.images, held.images + 4 * options.shape.size());
  for (int epoch = 1; epoch < 10; ++epoch) {
    loader.request(epoch, {4, 8});
    loader.request(epoch, {8, 12});
    loader.next();
    const Batch batch = loader.next();
    REQUIRE(static_cast<const void*>(batch.images) >= block.data());
    REQUIRE(static_cast<const void*>(batch.ids + 4) <= block.data() + block.size());
  }
  CHECK(std::equal(before.begin(), before.end(), held.images));

  // The loader then ends with these requests open.
  loader.request(0, {0, 4});
  loader.request(0, {0, 4});
  CHECK_THROWS_WITH(loader.request(0, {0, 4}), Says("depth"));
}

TEST_CASE_METHOD(Job, "a loader that cannot work or fit in memory is refused at once") {
  const auto dataset = open(skewed_records(1));
  CHECK_THROWS_AS(Loader(*dataset, {.shape = {3, 8, 8}, .threads = 0}), UsageError);
  CHECK_THROWS_AS(Loader(*dataset, {.shape = {3, 8, 8}, .batch = 0}), UsageError);
  CHECK_THROWS_WITH(Loader(*dataset, {.shape = {3, 16'000, 16'000}, .batch = 1 << 30}),
                    Says("MiB is available"));
}

}  // namespace
}  // namespace paceline::test
