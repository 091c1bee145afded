#include "worker/train/input/inputs.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/units.h"
#include "common/files/host_resources.h"
#include "worker/data/dataset/class_names.h"
#include "worker/data/dataset/index_cache.h"
#include "worker/data/dataset/relabelled_dataset.h"
#include "worker/data/dataset/relabelling.h"
#include "worker/data/image/jpeg_decoder.h"
#include "worker/data/loader/bit_depth.h"
#include "worker/data/loader/cpu_placement.h"
#include "worker/train/input/overlap.h"

namespace paceline {
namespace {

constexpr double kGigabyte = 1e9;
// When reads are slow, up to so many threads share a core.
constexpr int kThreadsPerCore = 8;
constexpr int kMostThreads = 512;

bool is_named(const Dataset* data) { return !data->info().class_names.empty(); }

bool has_label(const Dataset& data, int label) {
  for (std::uint64_t sample = 0; sample < data.size(); ++sample) {
    if (data.label(sample) == label) return true;
  }
  return false;
}

int cache_side(const Flags& flags, const Settings& settings) {
  return flags.cache_side.value_or(settings.preprocessing.validation.resize);
}

std::string describe_input(const Dataset& data, const Augmentation& augmentation) {
  return fmt::format("{}, labels {:08x}; {}", format_count(data.size(), "image"),
                     data.fingerprint() >> 32, summarize(augmentation));
}

}  // namespace

Inputs::Inputs(const Flags& flags, const Inheritance& inherited,
               std::optional<std::uint64_t> resumed_labels, KVStore& store)
    : flags_(&flags),
      store_(&store),
      class_names_(flags.class_names.empty() ? inherited.class_names
                                             : read_class_names(flags.class_names)),
      label_offset_(flags.given.contains("--label-offset") ? flags.label_offset
                                                           : inherited.label_offset) {
  training_ = open(flags.data_train, flags.data_train_idx, Split::kTraining, inherited.classes);
  if (training_ && resumed_labels) number_as_resumed(*resumed_labels);
  validation_ = open(flags.data_val, flags.data_val_idx, Split::kValidation,
                     training_ ? std::max(training_->classes(), inherited.classes)
                               : flags.num_classes.value_or(inherited.classes));
  if (sets().empty()) return;
  check_label_offset();
  if (!training_ && flags.class_names.empty() && inherited.class_names.empty() &&
      class_numbers(class_names_) && !std::ranges::is_sorted(class_names_)) {
    report_warning(fmt::format(
        "the folders of {} are in the order of their numbers. If the weights were trained on "
        "sorted folders (0, 1, 10, ...), give that order with --class-names.",
        flags.data_val));
  }
  if (!flags.num_classes && inherited.classes == 0) check_class_count(*sets().front());
  if (training_) training_images_ = training_->image_fingerprint();
  if (validation_) validation_images_ = validation_->image_fingerprint();
  if (training_ && validation_) {
    const auto warning = check_overlap({training_.get(), flags.data_train, training_images_},
                                       {validation_.get(), flags.data_val, validation_images_});
    if (warning) report_warning(*warning);
  }
  if (flags.cache_gb > 0 && sets().front()->native_shape()) {
    report_warning("--cache-gb does nothing for IDX and CIFAR images, which need no decoding.");
  }

  std::uint64_t samples = 0;
  for (const Dataset* data : sets()) samples += data->size() + lost_on_opening(*data);
  max_bad_samples_ = flags.max_bad_samples.value_or(default_max_bad_samples(samples));
  if (store.rank() != 0) return;
  for (const Dataset* data : sets()) report_skipped(data->info().damaged);
}

std::unique_ptr<Dataset> Inputs::open(const std::string& path, const std::string& index_path,
                                      Split split, int numbered_classes) {
  if (path.empty()) return nullptr;
  const auto report_progress = [this, next = Time()](std::string_view activity,
                                                     double fraction) mutable {
    if (Clock::now() < next) return;
    next = Clock::now() + Seconds(0.05);
    store_->report(InputReport{.activity = std::string(activity), .fraction = fraction});
  };
  std::unique_ptr<Dataset> data =
      open_dataset(DataSource{.path = path,
                              .index_path = index_path,
                              .split = split,
                              .label_index = flags_->label_index,
                              .label_offset = label_offset_,
                              .class_names = class_names_,
                              .numbered_classes = class_names_.empty() ? numbered_classes : 0,
                              .numbered_sources = training_ ? training_->info().sources
                                                            : std::vector<std::filesystem::path>(),
                              .names_from_user = !flags_->class_names.empty(),
                              .skip_damaged = true,
                              .skip_cut_files = flags_->max_bad_samples.has_value(),
                              .index_cache = default_index_cache(),
                              .progress = report_progress});
  check_bit_depth(*data);
  store_->report(InputReport{.fraction = 1});  // without an activity, it ends the last
  for (const std::string& warning : data->info().warnings) report_warning(warning);
  if (class_names_.empty() && !training_) class_names_ = data->info().class_names;
  return data;
}

// The first release passed over images with odd endings, and sorted folders such as 0 to 11 as
// text. Its runs go on so. Any other difference stays, and ends the resume.
void Inputs::number_as_resumed(std::uint64_t labels) {
  if (training_->fingerprint() != labels) training_ = without_new_images(std::move(training_));
  if (training_->fingerprint() == labels || !flags_->class_names.empty() ||
      !is_named(training_.get())) {
    return;
  }
  std::ranges::sort(class_names_);
  training_ =
      relabel(std::move(training_), {.path = flags_->data_train, .class_names = class_names_});
}

// All workers have the same, so only rank 0's is passed on.
void Inputs::report_warning(const std::string& text) {
  if (store_->rank() == 0) store_->report(InputReport{.warnings = {text}});
}

// The job fails once its workers have skipped more different samples than the limit.
void Inputs::report_skipped(std::span<const DamagedSample> damage) {
  for (const auto& [location, reason, samples] : damage) {
    if (!skipped_.insert(location).second) continue;
    store_->report(InputReport{
        .skipped = {{location, reason, samples}},
        .most_skipped = max_bad_samples_,
        .limit_text =
            fmt::format("--max-bad-samples is {}. `paceline pack --check DATA` lists them all.",
                        max_bad_samples_)});
  }
}

void Inputs::check_label_offset() {
  if (flags_->label_offset != 0 && std::ranges::all_of(sets(), is_named)) {
    fail<UsageError>(
        "--label-offset is for numbered labels, and this data names its classes. --class-names "
        "numbers them as you like.");
  }
  if (const Dataset* data = sets().front(); !is_named(data) && !has_label(*data, 0)) {
    report_warning(fmt::format(
        "no image of {} is in class 0. If its labels start at 1, pass --label-offset {}.",
        training_ ? flags_->data_train : flags_->data_val, label_offset_ - 1));
  }
}

std::vector<const Dataset*> Inputs::sets() const {
  std::vector<const Dataset*> both = {training_.get(), validation_.get()};
  std::erase(both, nullptr);
  return both;
}

void Inputs::add_to(RunContext& context) const {
  if (training_) context.samples = training_->size();
  if (sets().empty()) return;
  const Dataset& data = *sets().front();
  context.classes = std::max(data.classes(), static_cast<int>(class_names_.size()));
  context.native_shape = data.native_shape();
}

double Inputs::cache_bytes(const Settings& settings) const {
  const double most = flags_->cache_gb * kGigabyte;
  const double side = cache_side(*flags_, settings);
  double bytes = 0;
  for (const Dataset* data : sets()) {
    // Photographs are mostly 4:3 or 3:2.
    const double image = side > 0 ? 1.5 * side * side * settings.network.input.channels : most;
    if (!data->native_shape()) bytes += image * static_cast<double>(data->size());
  }
  return std::min(bytes, most);
}

void Inputs::check(const Settings& settings) const {
  for (const Dataset* data : sets()) check_labels(*data, settings.network.classes);
  if (const std::uint64_t room = available_memory();
      cache_bytes(settings) * store_->num_local_workers() > static_cast<double>(room)) {
    fail("--cache-gb {:g} for {} on this host does not fit in the {} that is free",
         flags_->cache_gb, format_count(store_->num_local_workers(), "worker"), format_bytes(room));
  }
}

double Inputs::memory_needed(const Settings& settings) const {
  const auto batches = static_cast<double>(Loader::memory_needed(
      {.shape = settings.network.input, .batch = settings.batch, .depth = Feed::kDepth}));
  return batches * (validation_ ? 2 : 1) + cache_bytes(settings);
}

double Inputs::memory_per_sample(const Settings& settings) const {
  return (memory_needed(settings) - cache_bytes(settings)) / settings.batch;
}

LoaderOptions Inputs::pool_options(const Settings& settings, std::vector<std::string> gpus) const {
  const int available = available_cores();
  DecodingCores share =
      choose_decoding_cores({allowed_cpus(), available, store_->num_local_workers(),
                             store_->num_local_servers(), store_->local_rank(), std::move(gpus)});
  LoaderOptions options{.shape = settings.network.input,
                        .seed = flags_->seed,
                        .batch = settings.batch,
                        .cpus = std::move(share.cpus),
                        .skip_damaged = true,
                        .guard_classes = !flags_->max_bad_samples,
                        .cache_side = cache_side(*flags_, settings)};
  if (flags_->data_threads) {
    options.threads = *flags_->data_threads;
    options.cores = std::min(options.threads, available);
    if (options.cores > std::ssize(options.cpus)) options.cpus.clear();
    return options;
  }
  // One thread copies raw images faster than several can share the work.
  const bool copies = std::ranges::all_of(
      sets(), [&](const Dataset* data) { return data->native_shape() == options.shape; });
  options.cores = copies ? 1 : std::min(share.count, kMostThreads);
  options.threads = copies ? 1 : std::min(options.cores * kThreadsPerCore, kMostThreads);
  options.on_demand = true;
  return options;
}

std::vector<Setting> Inputs::describe(const Settings& settings) const {
  std::vector<Setting> lines;
  const Preprocessing& preprocessing = settings.preprocessing;
  if (flags_->benchmark) lines.push_back({"training set", "a fixed, random batch in each worker"});
  const auto add_set = [&](const std::string& split, const std::string& path, const Dataset& data,
                           std::uint64_t images, const Augmentation& augmentation) {
    lines.push_back({split + " file", path, true});
    lines.push_back({split + " set", describe_input(data, augmentation)});
    // Workers compare it, and so find a host whose copy differs.
    lines.push_back({split + " hash", fmt::format("{:08x}, of its images", images >> 32)});
    if (data.info().unused.count > 0) {
      lines.push_back({split == "training" ? "not trained on" : "not validated",
                       data.info().unused.describe(), true});
    }
  };
  if (training_) {
    add_set("training", flags_->data_train, *training_, training_images_, preprocessing.training);
  }
  if (validation_) {
    add_set("validation", flags_->data_val, *validation_, validation_images_,
            preprocessing.validation);
  }
  lines.push_back(
      {"pixels", fmt::format("mean {}; deviation {}", fmt::join(preprocessing.mean, ", "),
                             fmt::join(preprocessing.deviation, ", "))});
  if (sets().empty()) return lines;
  const LoaderOptions pool = pool_options(settings, {});
  lines.push_back(
      {"decoding",
       fmt::format("{}{} on {} in each worker; skips up to {}",
                   pool.on_demand ? "as needed, up to " : "", format_count(pool.threads, "thread"),
                   format_count(pool.cores, "core"),
                   format_count(max_bad_samples_, "unusable sample")),
       true});
  if (!JpegDecoder::has_fast_huffman() &&
      std::ranges::any_of(sets(), [](const Dataset* data) { return holds_jpegs(*data); })) {
    lines.push_back({"JPEG decoder",
                     "about two thirds of the usual speed: this build had no jpegint.h, which the "
                     "fast Huffman decoder needs",
                     true});
  }
  if (cache_bytes(settings) > 0) {
    lines.push_back({"image cache", fmt::format("{:g} GB in each worker", flags_->cache_gb), true});
    lines.push_back({"cached images", pool.cache_side > 0
                                          ? fmt::format("shorter side at most {}", pool.cache_side)
                                          : "as stored"});
  }
  return lines;
}

Feeds Inputs::make_feeds(const Settings& settings, Device* device, std::vector<std::string> gpus) {
  LoaderOptions options = pool_options(settings, std::move(gpus));
  if (cache_bytes(settings) > 0) {
    const auto asked = static_cast<std::uint64_t>(flags_->cache_gb * kGigabyte);
    options.cache =
        &cache_.emplace(std::min(asked, available_memory() / store_->num_local_workers()));
  }
  const auto skip = [this](std::span<const DamagedSample> damage) { report_skipped(damage); };
  options.augmentation = settings.preprocessing.training;
  options.shuffle = true;
  options.batch = settings.most_batch;
  if (training_) {
    training_feed_ = make_file_feed(*training_, options, device, skip);
  } else if (flags_->benchmark) {
    const auto first = static_cast<std::uint64_t>(store_->rank()) * settings.batch;
    training_feed_ = make_synthetic_feed(options, settings.network.classes, first, *device);
  }
  options.augmentation = settings.preprocessing.validation;
  options.shuffle = false;
  options.batch = settings.batch;
  // The side of the training images must not change what validation sees.
  options.cache_side = options.augmentation.resize;
  if (!validation_) return {training_feed_.get()};
  validation_feed_ = make_file_feed(*validation_, options, device, skip);
  return {training_feed_.get(), validation_feed_.get(), validation_->size(),
          lost_on_opening(*validation_)};
}

}  // namespace paceline
