#include "worker/data/dataset/file_formats.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <optional>

#include "common/base/error.h"
#include "common/base/text.h"
#include "worker/data/dataset/idx_dataset.h"
#include "worker/data/dataset/listed_dataset.h"
#include "worker/data/dataset/record_dataset.h"
#include "worker/data/formats/idx_stream.h"
#include "worker/data/formats/image_records.h"
#include "worker/data/formats/recordio.h"
#include "worker/data/formats/tfrecord.h"
#include "worker/data/image/image_format.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;

bool named_like_recordio(const fs::path& path) {
  const std::string extension = lower_case(path.extension());
  return extension == ".rec" || (extension.starts_with(".part") && extension.size() == 8);
}

bool named_like_tfrecord(const fs::path& path) {
  const std::string extension = lower_case(path.extension());
  return extension.starts_with(".tfrec") || (extension.empty() && stated_shards(path) > 0);
}

// Every format of data files. The first that fits a file is taken. A new one has its parser in
// worker/data/formats, a row here, and a mention in kWhatIsRead below.
constexpr std::array kFileFormats{
    FileFormat{.name = "RecordIO",
               .starts_like = starts_like_recordio,
               .open = open_record_dataset,
               .named_like = named_like_recordio,
               .scan = scan_image_records,
               .read = read_image_record,
               .takes_idx = true},
    FileFormat{.name = "TFRecord",
               .starts_like = starts_like_tfrecord,
               .open = open_record_dataset,
               .named_like = named_like_tfrecord,
               .scan = scan_tfrecords,
               .read = read_tfrecord_image},
    FileFormat{.name = "IDX", .starts_like = starts_like_idx, .open = open_idx_dataset},
    FileFormat{.name = "label file",
               .open = open_listed_dataset,
               .named_like = named_like_label_file,
               .find_in = find_annotations},
};

std::vector<std::uint8_t> first_bytes(const fs::path& path) {
  std::vector<std::uint8_t> start(32);
  start.resize(InputFile(path).read_some(0, std::as_writable_bytes(std::span(start))));
  return start;
}

const FileFormat* format_by_content(std::span<const std::uint8_t> start) {
  for (const FileFormat& format : kFileFormats) {
    if (format.starts_like && format.starts_like(start)) return &format;
  }
  return nullptr;
}

[[noreturn]] void refuse_as_data(const fs::path& path) {
  const std::vector<std::uint8_t> start = first_bytes(path);
  if (start.empty()) fail("{} is empty", path.native());
  if (const std::string_view format = image_format(start); !format.empty()) {
    fail("{} is one {} image, not a data set.\n{}", path.native(), format, kWhatIsRead);
  }
  const std::string extension = lower_case(path.extension());
  fail("{} is in no format that Paceline reads.\n{}", path.native(),
       extension == ".idx" ? "Give the .rec file that belongs to it." : kWhatIsRead);
}

}  // namespace

const char* const kWhatIsRead =
    "Give RecordIO (.rec) or TFRecord files, a folder of class folders, a label file (.csv, .txt "
    "or .lst), or an IDX image file.";

std::size_t stated_shards(const fs::path& path) {
  const std::string name = path.filename();
  const std::size_t at = name.rfind("-of-");
  std::size_t count = 0;
  if (at != std::string::npos) std::from_chars(&name[at + 4], name.data() + name.size(), count);
  return count;
}

const FileFormat* format_by_name(const fs::path& path) {
  for (const FileFormat& format : kFileFormats) {
    if (format.scan && format.named_like(path)) return &format;
  }
  return nullptr;
}

DataFiles find_by_format(const fs::path& folder, Split split) {
  for (const FileFormat& format : kFileFormats) {
    if (format.find_in == nullptr) continue;
    std::vector<fs::path> paths = format.find_in(folder, split);
    if (!paths.empty()) return {.format = &format, .paths = std::move(paths)};
  }
  return {};
}

DataFiles pick_record_files(const std::vector<fs::path>& candidates) {
  DataFiles files;
  std::optional<fs::path> recognised;
  for (const fs::path& path : candidates) {
    const FileFormat* named = format_by_name(path);
    if (std::error_code ignored;
        !named && (has_image_extension(path) || !fs::is_regular_file(path, ignored))) {
      continue;
    }
    const std::vector<std::uint8_t> start = first_bytes(path);
    const FileFormat* format = format_by_content(start);
    if (format ? !format->scan : !named || !image_format(start).empty()) continue;
    if (start.empty() && candidates.size() == 1) continue;
    if (format && recognised && format != files.format) {
      fail("{} and {} are of different formats", recognised->native(), path.native());
    }
    if (!recognised) files.format = format ? format : named;
    if (format) recognised = path;
    files.paths.push_back(path);
  }
  return files;
}

DataFiles recognise_files(const std::vector<fs::path>& paths) {
  if (DataFiles files = pick_record_files(paths); !files.paths.empty()) {
    // Of several files only the companions of record files may be passed over in silence.
    for (const fs::path& path : paths) {
      const std::string extension = lower_case(path.extension());
      if (extension != ".idx" && extension != ".lst" && extension != ".classes" &&
          std::ranges::find(files.paths, path) == files.paths.end()) {
        files.warnings.push_back(
            fmt::format("{} is no record file, and is not read.", path.native()));
      }
    }
    return files;
  }
  const FileFormat* format = format_by_content(first_bytes(paths.front()));
  for (const FileFormat& other : kFileFormats) {
    if (!format && !other.starts_like && other.named_like(paths.front())) format = &other;
  }
  if (format == nullptr) refuse_as_data(paths.front());
  return {.format = format, .paths = paths};
}

}  // namespace paceline
