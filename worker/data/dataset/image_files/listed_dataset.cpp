#include "worker/data/dataset/image_files/listed_dataset.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "common/base/error.h"
#include "common/base/random.h"
#include "common/base/text.h"
#include "common/base/units.h"
#include "common/files/crc32c.h"
#include "worker/data/dataset/image_files/image_file.h"
#include "worker/data/dataset/image_files/listed_files.h"
#include "worker/data/dataset/path_patterns.h"
#include "worker/data/image/image_format.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;

std::vector<std::int32_t> labels_listed(const std::vector<ListedImage>& images) {
  std::vector<std::int32_t> labels(images.size());
  std::ranges::transform(images, labels.begin(), &ListedImage::label);
  return labels;
}

// Takes the rows of a label file to the samples of a data set.
class ListReader {
 public:
  ListReader(const DataFiles& files, const DataSource& source, const ListOptions& options)
      : path_(files.paths.front()),
        source_(source),
        options_(options),
        file_(read_label_file(InputFile(path_))),
        info_(files.info()) {}

  std::unique_ptr<ListedDataset> run() {
    const std::optional<Subset> subset = choose_subset();
    const fs::path root = files_.find_root(file_, path_, options_.root);
    std::vector<const ListedImage*> missing;
    std::vector<ListedImage> images;
    for (ListedImage& image : file_.images) {
      report_progress(image);
      choose_label(image);
      const std::optional<fs::path> found = files_.find(root, image.path);
      if (found && !is_sample(*found, image)) continue;
      if (image.subset != subset) {
        info_.unused.add(found.value_or(image.path));
      } else if (found) {
        images.push_back(image);
        images.back().path = *found;
      } else {
        missing.push_back(&image);
      }
    }
    account_for_missing(missing, images, root);
    account_for_unlisted();
    if (repeats_ > 0) {
      info_.warnings.push_back(
          fmt::format("{} lists an image again in {}, such as line {}. {}", path_.native(),
                      format_count(repeats_, "line"), first_repeat_,
                      file_.has_keys ? "Each line is a sample." : "Each image is used once."));
    }
    // The splits of one file share no image.
    if (subset) info_.sources.clear();
    info_.class_names = file_.class_names;
    return std::make_unique<ListedDataset>(std::move(images), std::move(info_));
  }

 private:
  std::string location(const ListedImage& image) const {
    return fmt::format("line {} of {}", image.line, path_.native());
  }

  std::string class_of(const ListedImage& image) const {
    return file_.class_names.empty() ? std::to_string(image.label) : file_.class_names[image.label];
  }

  void report_progress(const ListedImage& image) const {
    constexpr std::ptrdiff_t kRowsPerReport = 4096;
    const std::ptrdiff_t row = &image - file_.images.data();
    if (!source_.progress || row % kRowsPerReport != 0) return;
    source_.progress("Finding the images of " + path_.native(),
                     static_cast<double>(row) / static_cast<double>(file_.images.size()));
  }

  std::optional<Subset> choose_subset() const {
    if (!file_.images.front().subset) return std::nullopt;
    const bool training = source_.split == Split::kTraining;
    for (const Subset subset : training ? std::vector{Subset::kTraining}
                                        : std::vector{Subset::kValidation, Subset::kTest}) {
      if (std::ranges::count(file_.images, subset, &ListedImage::subset) > 0) return subset;
    }
    fail("the column that splits {} has no rows for {}", path_.native(),
         training ? "training" : "validation");
  }

  void choose_label(ListedImage& image) const {
    const std::size_t count = image.more_labels.size() + 1;
    if (!source_.label_index) {
      if (count == 1 || options_.several_labels) return;
      fail(
          "{} has {} labels, and an image has one class.\nChoose one with --label-index, from 0 "
          "on, "
          "or store them all with `paceline pack --pack-label`.",
          location(image), count);
    }
    const auto index = static_cast<std::size_t>(*source_.label_index);
    if (index >= count) {
      fail("{} has {}, so none for --label-index {}", location(image), format_count(count, "label"),
           index);
    }
    const float label = index == 0 ? static_cast<float>(image.label) : image.more_labels[index - 1];
    if (label < 0 || label >= kLabelLimit || label != std::floor(label)) {
      fail("{} has {} at --label-index {}, where a whole number between 0 and {} is needed",
           location(image), label, index, kLabelLimit - 1);
    }
    image.label = static_cast<std::int32_t>(label);
    image.more_labels.clear();
  }

  // A table may have a row for each object in an image. A .lst repeats images to weigh them more.
  bool is_sample(const fs::path& found, const ListedImage& image) {
    const ListedImage& first = *first_rows_.emplace(found.native(), &image).first->second;
    if (&first == &image) return true;
    if (first.label != image.label) {
      fail("{} has {} in class {}, and line {} in class {}.\nAn image has one class: remove a row.",
           location(image), found.native(), class_of(image), first.line, class_of(first));
    }
    if (first.subset != image.subset) {
      fail("{} and line {} have {} in different splits.\nRemove one of the rows.", location(image),
           first.line, found.native());
    }
    if (repeats_++ == 0) first_repeat_ = image.line;
    return file_.has_keys;
  }

  // A total below the table, or a header that was not known as one, must not become a class.
  void account_for_missing(const std::vector<const ListedImage*>& missing,
                           const std::vector<ListedImage>& images, const fs::path& root) {
    std::unordered_set<std::int32_t> present;
    for (const ListedImage& image : images) present.insert(image.label);
    for (const ListedImage* image : missing) {
      if (!present.contains(image->label)) {
        fail(
            "{} names '{}', which is not in {}, and no other image of class {} is.\nBring the "
            "images, or remove the row. A header calls its columns 'path' and 'label'.",
            location(*image), image->path, root.native(), class_of(*image));
      }
      info_.damaged.push_back(
          {fmt::format("{} ({})", (root / image->path).native(), location(*image)),
           "there is no such file"});
    }
  }

  // Lists for training and for validation often share one folder.
  void account_for_unlisted() {
    std::vector<fs::path> others = files_.not_found_yet();
    std::erase_if(others, [&](const fs::path& other) {
      std::error_code ignored;
      return other.filename() == path_.filename() && fs::equivalent(other, path_, ignored);
    });
    const auto is_image = [](const fs::path& other) {
      return has_image_extension(other) && !other.filename().native().starts_with('.');
    };
    const auto images =
        std::stable_partition(others.begin(), others.end(), is_image) - others.begin();
    for (const fs::path& other : others) info_.unused.add(other);
    if (images == 0) return;
    info_.warnings.push_back(fmt::format("{} does not list {} beside its own, such as {}.",
                                         path_.native(), format_count(images, "image"),
                                         others.front().native()));
  }

  const fs::path& path_;
  const DataSource& source_;
  const ListOptions& options_;
  LabelFile file_;
  DatasetInfo info_;
  ListedFiles files_;
  std::unordered_map<std::string, const ListedImage*> first_rows_;  // by the file that was found
  std::uint64_t repeats_ = 0;
  std::uint64_t first_repeat_ = 0;
};

// Tables come first, then the names that speak of labels. A folder may have a .txt for each image.
std::vector<fs::path> likely_label_files(const fs::path& folder) {
  constexpr std::size_t kMost = 8;
  std::set<std::pair<int, fs::path>> by_doubt;
  std::error_code error;
  for (fs::directory_iterator at(folder, error); !error && at != end(at); at.increment(error)) {
    const std::string name = lower_case(at->path().filename());
    if (!named_like_label_file(name) || name.starts_with('.')) continue;
    const auto has = [&](const char* word) { return name.find(word) != std::string::npos; };
    if (has("readme") || has("license") || has("submission")) continue;
    const bool telling = has("label") || has("annot") || has("train") || has("val");
    by_doubt.emplace((name.ends_with(".txt") ? 1 : 0) + (telling ? 0 : 2), at->path());
  }
  std::vector<fs::path> paths;
  for (const auto& [doubt, path] : by_doubt) {
    if (paths.size() < kMost) paths.push_back(path);
  }
  return paths;
}

// How many classes `path` puts the images in `folder` into; 0 if it is no label file of theirs.
std::size_t classes_listed(const fs::path& path, const fs::path& folder) {
  constexpr std::uint64_t kLargestTried = 64 << 20;
  try {
    const InputFile input(path);
    if (input.size() > kLargestTried) return 0;
    const LabelFile file = read_label_file(input);
    ListedFiles().find_root(file, path, folder);
    const std::vector<std::int32_t> labels = labels_listed(file.images);
    return std::unordered_set(labels.begin(), labels.end()).size();
  } catch (const Error&) {
    return 0;
  }
}

}  // namespace

ListedDataset::ListedDataset(std::vector<ListedImage> images, DatasetInfo info)
    : Dataset(labels_listed(images), std::move(info)), images_(std::move(images)) {}

std::uint64_t ListedDataset::listing_hash() const {
  std::uint64_t hash = 0;
  for (const ListedImage& image : images_) {
    const std::span name = std::span(image.path).subspan(image.path.rfind('/') + 1);
    hash = derive_seed(hash, crc32c(std::as_bytes(name)));
  }
  return hash;
}

std::span<const std::uint8_t> ListedDataset::read(std::uint64_t sample,
                                                  std::vector<std::uint8_t>& buffer) const {
  return read_image_file(images_[sample].path, buffer);
}

std::unique_ptr<ListedDataset> open_label_file(const DataFiles& files, const DataSource& source,
                                               const ListOptions& options) {
  if (files.paths.size() > 1) {
    fail("{} takes {} and {}.\nGive one label file: join them, or pack each.", source.path,
         files.paths[0].native(), files.paths[1].native());
  }
  return ListReader(files, source, options).run();
}

std::unique_ptr<Dataset> open_listed_dataset(DataFiles files, const DataSource& source) {
  const DataFiles list = std::move(files);
  return open_label_file(list, source, {});
}

std::vector<fs::path> find_annotations(const fs::path& folder, Split /*split*/) {
  const fs::path path = folder / "val_annotations.txt";
  std::error_code ignored;
  if (!fs::exists(path, ignored) || !fs::is_directory(folder / "images", ignored)) return {};
  // People move the images into class folders, and leave the rest where it was.
  const std::vector<fs::directory_entry> entries = list_folder(folder / "images");
  if (std::ranges::none_of(entries, has_image_extension)) return {};
  return {path};
}

void refuse_flat_folder(const fs::path& folder) {
  std::vector<fs::path> candidates = likely_label_files(folder);
  const fs::path above = (folder / "..").lexically_normal();
  std::ranges::copy(likely_label_files(above), std::back_inserter(candidates));
  const auto fitting = std::ranges::find_if(
      candidates, [&](const fs::path& path) { return classes_listed(path, folder) > 0; });
  const std::string advice =
      fitting != candidates.end()
          ? fmt::format("Give its label file instead: {}", fitting->native())
      : candidates.empty()
          ? "Put each class in a folder of its own, or give a label file with lines like: a.jpg,cat"
          : fmt::format("Put each class in a folder of its own, or give a label file, such as {}",
                        candidates.front().native());
  fail("{} holds images, but no class folders.\n{}", folder.native(), advice);
}

void check_against_label_files(const fs::path& folder, std::size_t class_folders) {
  // Images come in a few parts at most, and a list for many classes takes long to read.
  constexpr std::size_t kMostParts = 16;
  if (class_folders > kMostParts) return;
  for (const fs::path& path : likely_label_files(folder)) {
    if (const std::size_t classes = classes_listed(path, folder); classes > class_folders) {
      fail("{} has {} with images, but {} puts them into {}.\nGive that label file instead.",
           folder.native(), format_count(class_folders, "folder"), path.native(),
           format_count(classes, "class"));
    }
  }
}

}  // namespace paceline
