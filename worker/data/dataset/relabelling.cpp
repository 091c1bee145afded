#include "worker/data/dataset/relabelling.h"

#include <algorithm>
#include <unordered_map>

#include "common/base/error.h"
#include "common/base/units.h"

namespace paceline {
namespace {

constexpr std::int32_t kUnknown = -1;

class RelabelledDataset final : public Dataset {
 public:
  // `kept` lists the samples of `stored` that remain.
  RelabelledDataset(std::unique_ptr<Dataset> stored, std::vector<std::uint64_t> kept,
                    std::vector<std::int32_t> labels, DatasetInfo info)
      : Dataset(std::move(labels), std::move(info)),
        stored_(std::move(stored)),
        kept_(kept.size() == stored_->size() ? std::vector<std::uint64_t>() : std::move(kept)) {}

  std::optional<ImageShape> native_shape() const override { return stored_->native_shape(); }

  std::uint64_t listing_hash() const override { return stored_->listing_hash(); }

  std::string describe_sample(std::uint64_t sample) const override {
    return stored_->describe_sample(stored_number(sample));
  }

  std::span<const std::uint8_t> read(std::uint64_t sample,
                                     std::vector<std::uint8_t>& buffer) const override {
    return stored_->read(stored_number(sample), buffer);
  }

 private:
  std::uint64_t stored_number(std::uint64_t sample) const {
    return kept_.empty() ? sample : kept_[sample];
  }

  std::unique_ptr<Dataset> stored_;
  std::vector<std::uint64_t> kept_;  // empty if all remain
};

// Indexing does not verify most records, so a label may be wrong because its record is damaged.
std::optional<DamagedSample> find_damage(const Dataset& data, std::uint64_t sample) {
  try {
    std::vector<std::uint8_t> buffer;
    data.read(sample, buffer);
    return std::nullopt;
  } catch (const DamagedData& damage) {
    return DamagedSample{data.describe_sample(sample), damage.what()};
  }
}

std::unique_ptr<Dataset> shift(std::unique_ptr<Dataset> data, const DataSource& source) {
  DatasetInfo info = data->info();
  std::vector<std::uint64_t> kept;
  std::vector<std::int32_t> labels;
  for (std::uint64_t sample = 0; sample < data->size(); ++sample) {
    const std::int64_t label = std::int64_t{data->label(sample)} + source.label_offset;
    if (label >= 0 && label < kLabelLimit) {
      kept.push_back(sample);
      labels.push_back(static_cast<std::int32_t>(label));
      continue;
    }
    const std::optional<DamagedSample> damage = find_damage(*data, sample);
    if (!damage) {
      fail("{} has label {}, which --label-offset {} turns into {}; a label lies between 0 and {}",
           data->describe_sample(sample), data->label(sample), source.label_offset, label,
           kLabelLimit - 1);
    }
    if (!source.skip_damaged || (kept.empty() && sample + 1 == data->size())) {
      fail("cannot use {}: {}", damage->location, damage->reason);
    }
    info.damaged.push_back(*damage);
  }
  return std::make_unique<RelabelledDataset>(std::move(data), std::move(kept), std::move(labels),
                                             std::move(info));
}

std::unique_ptr<Dataset> match_by_name(std::unique_ptr<Dataset> data, const DataSource& source) {
  std::unordered_map<std::string_view, std::int32_t> wanted;
  for (std::int32_t label = 0; label < std::ssize(source.class_names); ++label) {
    wanted.emplace(source.class_names[label], label);
  }
  DatasetInfo info = data->info();
  std::vector<std::int32_t> new_label;
  for (const std::string& name : info.class_names) {
    const auto found = wanted.find(name);
    new_label.push_back(found == wanted.end() ? kUnknown : found->second);
  }

  std::vector<std::uint64_t> kept;
  std::vector<std::int32_t> labels;
  std::string unknown_class;
  for (std::uint64_t sample = 0; sample < data->size(); ++sample) {
    if (const std::int32_t label = new_label[data->label(sample)]; label != kUnknown) {
      kept.push_back(sample);
      labels.push_back(label);
    } else if (unknown_class.empty()) {
      unknown_class = info.class_names[data->label(sample)];
    }
  }
  if (kept.empty()) {
    fail("no class of {} is one of the model's: it has names like '{}', and the model like '{}'",
         source.path, unknown_class, source.class_names.front());
  }
  if (kept.size() < data->size()) {
    info.warnings.push_back(
        fmt::format("left out {} of {} in classes that the model lacks, such as '{}'.",
                    format_count(data->size() - kept.size(), "image"), source.path, unknown_class));
  }
  info.class_names = source.class_names;
  return std::make_unique<RelabelledDataset>(std::move(data), std::move(kept), std::move(labels),
                                             std::move(info));
}

}  // namespace

std::unique_ptr<Dataset> relabel(std::unique_ptr<Dataset> data, const DataSource& source) {
  const std::vector<std::string>& names = data->info().class_names;
  if (names.empty() && source.label_offset != 0) return shift(std::move(data), source);
  if (names.empty() || source.class_names.empty() || names == source.class_names) return data;
  return match_by_name(std::move(data), source);
}

}  // namespace paceline
