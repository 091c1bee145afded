#include "worker/data/dataset/folder_dataset.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>

#include "common/base/error.h"
#include "common/base/units.h"
#include "common/files/input_file.h"
#include "worker/data/dataset/index_cache.h"
#include "worker/data/dataset/path_patterns.h"
#include "worker/data/formats/recordio.h"
#include "worker/data/image/image_format.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;

// Throws DamagedData where every try would fail alike.
InputFile open_image_file(const fs::path& path) {
  try {
    return InputFile(path);
  } catch (const Error&) {
    if (::access(path.c_str(), R_OK) != 0 &&
        (errno == ENOENT || errno == ENOTDIR || errno == ELOOP || errno == EACCES)) {
      fail<DamagedData>("it cannot be opened ({})", std::generic_category().message(errno));
    }
    if (std::error_code error; !fs::is_regular_file(path, error) && !error) {
      fail<DamagedData>("it is not a file");
    }
    throw;
  }
}

// By its name, or by its content if the name has no extension.
bool is_image(const fs::path& path) {
  if (path.has_extension()) return has_image_extension(path);
  try {
    std::array<std::uint8_t, kImageStartBytes> start{};
    open_image_file(path).read_some(0, std::as_writable_bytes(std::span(start)));
    return !image_format(start).empty();
  } catch (const DamagedData&) {
    return false;
  }
}

bool is_folder(const fs::directory_entry& entry) {
  std::error_code ignored;
  return entry.is_directory(ignored);
}

class FolderIndexer {
 public:
  FolderIndexer(const DataFiles& files, const DataSource& source)
      : roots_(files.paths), source_(source) {}

  SampleIndex run() {
    std::map<std::string, std::vector<std::uint64_t>> roots_by_class;
    for (std::uint64_t root = 0; root < roots_.size(); ++root) {
      index_.segments.push_back({.root = root, .stamp = Stamp::of(roots_[root])});
      for (const fs::directory_entry& entry : list_folder(roots_[root])) {
        if (is_folder(entry)) {
          roots_by_class[entry.path().filename()].push_back(root);
        } else {
          note_if_broken(entry, root, {});
        }
      }
    }
    if (roots_by_class.size() > kLabelLimit) fail("{} has too many classes", source_.path);
    classes_ = roots_by_class.size();
    for (const auto& [name, roots] : roots_by_class) {
      for (const std::uint64_t root : roots) {
        ancestors_ = {roots_[root]};
        add_folder(root, name);
      }
      index_.class_names.push_back(name);
    }
    index_.offsets.shrink_to_fit();
    index_.labels.shrink_to_fit();
    index_.names.shrink_to_fit();
    return std::move(index_);
  }

 private:
  // It may stand for a folder on a disk that is not mounted. As a segment without samples, it
  // outdates the index when that folder is back.
  void note_if_broken(const fs::directory_entry& entry, std::uint64_t root, const fs::path& below) {
    if (std::error_code ignored; entry.is_symlink(ignored) && !entry.exists(ignored)) {
      index_.segments.push_back({root, below / entry.path().filename(), {}, index_.offsets.size()});
    }
  }

  void add_folder(std::uint64_t root, const fs::path& below) {
    const std::size_t label = index_.class_names.size();
    if (source_.progress) {
      source_.progress("Indexing " + source_.path,
                       static_cast<double>(label) / static_cast<double>(classes_));
    }
    const fs::path folder = roots_[root] / below;
    // A link may lead back to a folder on the way here.
    if (std::ranges::any_of(ancestors_, [&](const fs::path& ancestor) {
          std::error_code ignored;
          return fs::equivalent(ancestor, folder, ignored);
        })) {
      return;
    }
    const Stamp stamp = Stamp::of(folder);
    std::vector<fs::path> inner;
    std::vector<fs::directory_entry> strays;
    for (const fs::directory_entry& entry : list_folder(folder)) {
      const fs::path name = entry.path().filename();
      if (is_folder(entry)) {
        inner.push_back(below / name);
      } else if (is_image(entry.path())) {
        index_.offsets.push_back(index_.names.size());
        index_.labels.push_back(static_cast<std::int32_t>(label));
        index_.names.append(name.native()).push_back('\0');
      } else {
        strays.push_back(entry);
      }
    }
    index_.segments.push_back({root, below, stamp, index_.offsets.size()});
    for (const fs::directory_entry& entry : strays) note_if_broken(entry, root, below);
    ancestors_.push_back(folder);
    for (const fs::path& path : inner) add_folder(root, path);
    ancestors_.pop_back();
  }

  const std::vector<fs::path>& roots_;
  const DataSource& source_;
  std::size_t classes_ = 0;
  std::vector<fs::path> ancestors_;
  SampleIndex index_;
};

void warn_of_broken_links(const SampleIndex& index, const DataSource& source, DataFiles& files) {
  const auto is_broken = [](const SampleIndex::Segment& segment) {
    return segment.stamp == Stamp();
  };
  const auto first = std::ranges::find_if(index.segments, is_broken);
  if (first == index.segments.end()) return;
  files.warnings.push_back(
      fmt::format("{} has {}, such as {}.", source.path,
                  format_count(std::ranges::count_if(index.segments, is_broken), "broken link"),
                  path_of(*first, files.paths).native()));
}

void warn_of_odd_classes(const SampleIndex& index, const DataSource& source, DataFiles& files) {
  if (source.split != Split::kTraining) return;
  if (index.class_names.size() == 1) {
    files.warnings.push_back(fmt::format(
        "{} has only one class folder, '{}'. Give the folder that has one for each class.",
        source.path, index.class_names.front()));
  }
  std::vector<bool> used(index.class_names.size());
  for (const std::int32_t label : index.labels) used[label] = true;
  const auto empty = static_cast<std::uint64_t>(std::count(used.begin(), used.end(), false));
  if (empty == 0) return;
  const auto first = std::find(used.begin(), used.end(), false) - used.begin();
  files.warnings.push_back(fmt::format("{} has {} without images, such as '{}' (class {}).",
                                       source.path, format_count(empty, "class folder"),
                                       index.class_names[first], first));
}

class FolderDataset final : public Dataset {
 public:
  FolderDataset(DataFiles files, SampleIndex index)
      : Dataset(std::move(index.labels), {.class_names = std::move(index.class_names),
                                          .warnings = std::move(files.warnings)}),
        roots_(std::move(files.paths)),
        index_(std::move(index)) {}

  std::string describe_sample(std::uint64_t sample) const override {
    return path_of(index_.segments[index_.segment_of(sample)], roots_) /
           &index_.names[index_.offsets[sample]];
  }

  std::span<const std::uint8_t> read(std::uint64_t sample,
                                     std::vector<std::uint8_t>& buffer) const override {
    return read_image_file(describe_sample(sample), buffer);
  }

 private:
  std::vector<fs::path> roots_;
  SampleIndex index_;
};

}  // namespace

std::unique_ptr<Dataset> open_folder_dataset(DataFiles files, const DataSource& source) {
  SampleIndex index =
      cached_index(files, {}, source, [&] { return FolderIndexer(files, source).run(); });
  if (index.offsets.empty()) {
    fail("{} holds neither record files nor folders with images in them", source.path);
  }
  warn_of_broken_links(index, source, files);
  warn_of_odd_classes(index, source, files);
  return std::make_unique<FolderDataset>(std::move(files), std::move(index));
}

std::span<const std::uint8_t> read_image_file(const fs::path& path,
                                              std::vector<std::uint8_t>& buffer) {
  const InputFile file = open_image_file(path);
  if (file.size() >= kRecordLimit)
    fail<DamagedData>("it is beyond the limit of 512 MiB for an image");
  if (buffer.size() < file.size()) buffer.resize(file.size());
  const std::span bytes = std::span(buffer).first(file.size());
  file.read(0, std::as_writable_bytes(bytes));
  return bytes;
}

}  // namespace paceline
