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
#include "common/base/units.h"
#include "worker/data/dataset/class_names.h"
#include "worker/data/dataset/data_files.h"
#include "worker/data/dataset/image_files/listed_dataset.h"
#include "worker/data/dataset/relabelling.h"
#include "worker/data/formats/image_records.h"
#include "worker/data/loader/bit_depth.h"
#include "worker/data/loader/class_guard.h"
#include "worker/data/loader/data_order.h"
#include "worker/pack/record_writer.h"

namespace paceline {
namespace {

// Records that may wait for the writer. It bounds the memory.
constexpr std::uint64_t kAheadPerThread = 16;

struct Packed {
  std::uint64_t sample = 0;
  std::uint64_t key = 0;
  std::vector<std::uint8_t> record;
  std::optional<DamagedSample> damage;
};

struct PackSource {
  std::unique_ptr<Dataset> data;
  const ListedDataset* list = nullptr;  // within `data`, with the same samples; or null
  std::vector<std::string> class_names;
};

PackSource open_source(const PackOptions& options, const PackObserver& observer) {
  DataSource source{.path = options.source,
                    .split = options.split,
                    .label_index = options.label_index,
                    .names_from_user = !options.class_names.empty(),
                    .skip_damaged = true,
                    .skip_cut_files = options.max_bad_samples || options.output.empty(),
                    .progress = observer.progress};
  if (source.names_from_user) source.class_names = read_class_names(options.class_names);
  PackSource opened;
  if (const DataFiles files = find_data_files(source.path, source.split);
      files.format != nullptr && files.format->open == open_listed_dataset) {
    if (options.label_index && options.all_labels) {
      fail<UsageError>("--label-index keeps one label, and --pack-label all. Give one of them.");
    }
    std::unique_ptr<ListedDataset> list = open_label_file(
        files, source, {options.root, options.all_labels || options.output.empty()});
    opened.list = list.get();
    opened.data = relabel(std::move(list), source);
  } else if (!options.root.empty() || options.all_labels) {
    fail<UsageError>(
        "--root and --pack-label belong to a label file (.csv, .txt or .lst), and {} is none",
        options.source);
  } else {
    opened.data = open_dataset(source);
  }
  opened.class_names =
      source.names_from_user ? source.class_names : opened.data->info().class_names;
  return opened;
}

// The record at `position` in the output. Only for the threads of one packing's pool, which each
// keep a decoder and its buffers until they end.
Packed make_record(const PackSource& source, const PackOptions& options, std::uint64_t position) {
  thread_local ImagePacker packer(options.image);
  thread_local std::vector<std::uint8_t> stored;
  const Dataset& data = *source.data;
  const bool shuffle = options.shuffle.value_or(source.list == nullptr && !options.output.empty());
  const std::uint64_t sample = shuffle ? EpochPermutation(data.size(), 0, 0)[position] : position;
  std::uint64_t key = sample;
  std::vector<float> labels = {static_cast<float>(data.label(sample))};
  if (source.list != nullptr) {
    const ListedImage& line = source.list->line(sample);
    key = line.key;
    labels.insert(labels.end(), line.more_labels.begin(), line.more_labels.end());
  }
  try {
    const std::span<const std::uint8_t> bytes = data.read(sample, stored);
    const std::optional<ImageShape> shape = data.native_shape();
    return {sample, key,
            make_image_record(key, labels,
                              shape ? packer.prepare(bytes, *shape) : packer.prepare(bytes))};
  } catch (const DamagedData& damage) {
    return {.sample = sample, .damage = DamagedSample{data.describe_sample(sample), damage.what()}};
  }
}

// Fewer than a run may skip, since nothing in the packed file tells that they are gone.
std::uint64_t default_max_left_out(const Dataset& data) {
  const std::uint64_t images = data.size() + lost_on_opening(data);
  return std::min(default_max_bad_samples(images), std::max<std::uint64_t>(3, images / 20));
}

}  // namespace

PackResult pack(const PackOptions& options, const PackObserver& observer) {
  const PackSource source = open_source(options, observer);
  const Dataset* const data = source.data.get();
  check_bit_depth(*data);
  std::optional<RecordWriter> writer;
  if (!options.output.empty()) {
    writer.emplace(options.output, RecordWriter::Options{.class_names = source.class_names,
                                                         .sources = data->info().sources,
                                                         .names_file = options.class_names,
                                                         .overwrite = options.overwrite});
  }
  for (const std::string& warning : data->info().warnings) observer.warn(warning);

  PackResult result{.classes = std::max<int>(data->classes(), source.class_names.size()),
                    .unused = data->info().unused};
  const std::uint64_t budget = options.max_bad_samples.value_or(
      writer ? default_max_left_out(*data) : std::numeric_limits<std::uint64_t>::max());
  const auto skip = [&](const DamagedSample& damage) {
    result.skipped += damage.samples;
    observer.warn(fmt::format("skipped {}: {}", damage.location, damage.reason));
    if (result.skipped > budget) {
      fail(
          "more than {} cannot be used, so nothing was written.\n`paceline pack --check SOURCE` "
          "names them all. Mend them, or raise --max-bad-samples.",
          format_count(budget, "image"));
    }
  };
  std::ranges::for_each(data->info().damaged, skip);

  ClassGuard guard(*data);
  boost::asio::thread_pool pool(options.threads);
  std::deque<std::future<Packed>> pending;
  const std::string activity =
      fmt::format("{} {}", writer ? "Packing" : "Checking", format_count(data->size(), "image"));
  for (std::uint64_t done = 0; done < data->size(); ++done) {
    observer.progress(activity, static_cast<double>(done) / static_cast<double>(data->size()));
    while (pending.size() < std::min(kAheadPerThread * options.threads, data->size() - done)) {
      const auto make = [&, position = done + pending.size()] {
        return make_record(source, options, position);
      };
      pending.push_back(boost::asio::post(pool, std::packaged_task<Packed()>(make)));
    }
    const Packed packed = pending.front().get();
    pending.pop_front();
    if (packed.damage) {
      if (writer && !options.max_bad_samples) guard.check(packed.sample, packed.damage->reason);
      skip(*packed.damage);
      continue;
    }
    if (writer) writer->add(packed.key, packed.record);
    ++result.images;
    result.bytes += packed.record.size();
  }
  if (writer && result.images == 0) fail("no image of {} can be used", options.source);
  if (writer) writer->commit();
  return result;
}

}  // namespace paceline
