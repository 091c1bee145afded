#include "worker/pack/packing.h"

#include <algorithm>
#include <boost/asio/packaged_task.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/thread_pool.hpp>
#include <deque>
#include <future>
#include <limits>
#include <memory>

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/base/units.h"
#include "worker/data/dataset/class_names.h"
#include "worker/data/formats/image_records.h"
#include "worker/data/loader/data_order.h"
#include "worker/pack/listed_dataset.h"
#include "worker/pack/record_writer.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;

// Records that may wait for the writer. It bounds the memory.
constexpr std::uint64_t kAheadPerThread = 16;

struct Packed {
  std::uint64_t key = 0;
  std::vector<std::uint8_t> record;
  std::optional<DamagedSample> damage;
};

std::unique_ptr<Dataset> open_source(const PackOptions& options, const PackObserver& observer) {
  std::vector<std::string> names;
  if (!options.class_names.empty()) names = read_class_names(options.class_names);
  const fs::path path = options.source;
  if (const std::string extension = lower_case(path.extension());
      extension == ".lst" || extension == ".txt" || extension == ".tsv") {
    return std::make_unique<ListedDataset>(read_image_list(path),
                                           options.root.empty() ? path.parent_path() : options.root,
                                           std::move(names));
  }
  if (!options.root.empty() || options.all_labels) {
    fail<UsageError>("--root and --pack-label belong to a .lst file, and {} is none",
                     options.source);
  }
  std::unique_ptr<Dataset> data = open_dataset(DataSource{.path = options.source,
                                                          .split = options.split,
                                                          .class_names = names,
                                                          .skip_damaged = true,
                                                          .progress = observer.progress});
  if (data->native_shape()) fail("{} is IDX, which is read as it is", options.source);
  if (!names.empty() && data->info().class_names.empty()) {
    fail<UsageError>("--class-names needs class folders or a .lst file, and {} is neither",
                     options.source);
  }
  return data;
}

// The record at `position` in the output. Only for the threads of one packing's pool, which each
// keep a decoder and its buffers until they end.
Packed make_record(const Dataset& data, const PackOptions& options, std::uint64_t position) {
  thread_local ImagePacker packer(options.image);
  thread_local std::vector<std::uint8_t> stored;
  const auto* list = dynamic_cast<const ListedDataset*>(&data);
  const bool shuffle = options.shuffle.value_or(list == nullptr && !options.output.empty());
  const std::uint64_t sample = shuffle ? EpochPermutation(data.size(), 0, 0)[position] : position;
  const std::uint64_t key = list != nullptr ? list->line(sample).key : sample;
  const auto label = static_cast<float>(data.label(sample));
  const std::span<const float> labels =
      options.all_labels ? list->line(sample).labels : std::span(&label, 1);
  try {
    return {key, make_image_record(key, labels, packer.prepare(data.read(sample, stored)))};
  } catch (const DamagedData& damage) {
    return {.damage = DamagedSample{data.describe_sample(sample), damage.what()}};
  }
}

}  // namespace

PackResult pack(const PackOptions& options, const PackObserver& observer) {
  std::optional<RecordWriter> writer;
  if (!options.output.empty()) writer.emplace(options.output, options.overwrite);
  const std::unique_ptr<Dataset> data = open_source(options, observer);
  for (const std::string& warning : data->info().warnings) observer.warn(warning);
  // Before any work, as a name may be refused.
  const std::string class_names = writer ? class_names_text(data->info().class_names) : "";

  PackResult result{.classes = data->classes()};
  const std::uint64_t budget = options.max_bad_samples.value_or(
      writer ? default_max_bad_samples(data->size()) : std::numeric_limits<std::uint64_t>::max());
  const auto skip = [&](const DamagedSample& damage) {
    result.skipped += damage.samples;
    observer.warn(fmt::format("skipped {}: {}", damage.location, damage.reason));
    if (result.skipped > budget) {
      fail(
          "more than {} cannot be used, so nothing was written.\nCheck the paths, or raise "
          "--max-bad-samples.",
          format_count(budget, "image"));
    }
  };
  std::ranges::for_each(data->info().damaged, skip);

  boost::asio::thread_pool pool(options.threads);
  std::deque<std::future<Packed>> pending;
  const std::string activity =
      fmt::format("{} {}", writer ? "Packing" : "Checking", format_count(data->size(), "image"));
  for (std::uint64_t done = 0; done < data->size(); ++done) {
    observer.progress(activity, static_cast<double>(done) / static_cast<double>(data->size()));
    while (pending.size() < std::min(kAheadPerThread * options.threads, data->size() - done)) {
      const auto make = [&, position = done + pending.size()] {
        return make_record(*data, options, position);
      };
      pending.push_back(boost::asio::post(pool, std::packaged_task<Packed()>(make)));
    }
    const Packed packed = pending.front().get();
    pending.pop_front();
    if (packed.damage) {
      skip(*packed.damage);
      continue;
    }
    if (writer) writer->add(packed.key, packed.record);
    ++result.images;
    result.bytes += packed.record.size();
  }
  if (writer && result.images == 0) fail("no image of {} can be used", options.source);
  if (writer) writer->commit(class_names);
  return result;
}

}  // namespace paceline
