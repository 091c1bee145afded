#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "worker/data/formats/file_scan.h"
#include "worker/data/formats/unused_files.h"
#include "worker/data/image/damaged_sample.h"
#include "worker/image_shape.h"

namespace paceline {

// What opening a data set found, besides its samples. Whatever is not a sample is in `damaged`, if
// it may have been meant for one, or else in `unused`.
struct DatasetInfo {
  std::vector<std::string> class_names;        // by label; none if the data names no classes
  std::vector<std::filesystem::path> sources;  // the data files, or the folders of class folders
  std::vector<DamagedSample> damaged;
  UnusedFiles unused;
  std::vector<std::string> warnings;
};

// Labelled images, numbered from 0 and never none. Any number of threads may use it at once.
class Dataset {
 public:
  virtual ~Dataset() = default;

  std::uint64_t size() const { return labels_.size(); }
  int label(std::uint64_t sample) const { return labels_[sample]; }

  // The highest label plus one, or the number of class names if that is more.
  int classes() const { return classes_; }

  // A hash of the count and of the labels in order, to compare the copies on different hosts.
  std::uint64_t fingerprint() const { return fingerprint_; }

  // Tells other images apart, whatever their labels, and is equal for copies under other paths. It
  // is a hash of listing_hash() and of the bytes of 64 samples, which each call reads. Throws
  // Error.
  std::uint64_t image_fingerprint() const;

  // A hash of what is known of every image without reading it, such as its size or its name below
  // the data set's folder.
  virtual std::uint64_t listing_hash() const { return 0; }

  const DatasetInfo& info() const { return info_; }

  // The shape of every image, where the file holds raw pixels (IDX).
  virtual std::optional<ImageShape> native_shape() const { return std::nullopt; }

  // Where a sample is, for messages: "record 7 of train.rec (at byte 81920)".
  virtual std::string describe_sample(std::uint64_t sample) const = 0;

  // The stored bytes of a sample: pixels in native_shape() if there is one, otherwise an image
  // file. They last until `buffer` is next changed. Throws DamagedData, which need not name the
  // sample, or another Error.
  virtual std::span<const std::uint8_t> read(std::uint64_t sample,
                                             std::vector<std::uint8_t>& buffer) const = 0;

 protected:
  // Each label is in [0, kLabelLimit).
  explicit Dataset(std::vector<std::int32_t> labels, DatasetInfo info = {});

 private:
  std::vector<std::int32_t> labels_;
  DatasetInfo info_;
  int classes_ = 0;
  std::uint64_t fingerprint_ = 0;
};

// Which files to take from a folder that holds both kinds.
enum class Split : std::uint8_t { kTraining, kValidation };

// Called on the opening thread, several times a second, with what takes time and which fraction of
// it is done. It may throw, to give up.
using Progress = std::function<void(std::string_view activity, double fraction)>;

struct DataSource {
  std::string path;        // a file, a folder, a pattern, or several of them with ';' between
  std::string index_path;  // RecordIO's .idx files, likewise; or empty
  Split split = Split::kTraining;
  std::optional<int> label_index;  // which label is the class, where records have several
  int label_offset = 0;            // added to the labels of data that does not name its classes
  // The classes that the data must fit, as relabelling.h tells: their names if they have any, or
  // else their count. With neither, the data sets them.
  std::vector<std::string> class_names;
  int numbered_classes = 0;
  std::vector<std::filesystem::path> numbered_sources;  // of the data that set those numbers
  bool names_from_user = false;       // --class-names, which says outright what class 0 is
  bool skip_damaged = false;          // otherwise the first damaged record is an Error
  bool skip_cut_files = false;        // their lost ends too, where those can be counted
  std::filesystem::path index_cache;  // for indexes and unpacked copies; empty: none is kept
  Progress progress;
};

// Opens class folders, or files of a format in file_formats.h, and reads the labels. Throws Error.
std::unique_ptr<Dataset> open_dataset(const DataSource& source);
std::unique_ptr<Dataset> open_dataset(const std::filesystem::path& path,
                                      const std::filesystem::path& index_path = {});

// A file or folder that both data sets read, under whatever name.
std::optional<std::filesystem::path> shared_source(const Dataset& first, const Dataset& second);

// For each class, whether it has a sample.
std::vector<bool> labels_in_use(const Dataset& data);

// How many samples the damage held that was found on opening.
std::uint64_t lost_on_opening(const Dataset& data);

// Whether one of a few samples, taken from all over the data set, is a JPEG.
bool holds_jpegs(const Dataset& dataset);

// For data whose highest label is to set the number of classes. Throws Error, naming its sample,
// if that makes over 32,768 classes of which nine in ten have no image.
void check_class_count(const Dataset& dataset);

// Throws Error, naming the first such sample, if a label is `classes` or more.
void check_labels(const Dataset& dataset, int classes);

}  // namespace paceline
