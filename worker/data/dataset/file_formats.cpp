#include "worker/data/dataset/file_formats.h"

#include <algorithm>
#include <charconv>

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/files/input_file.h"
#include "worker/data/formats/idx_stream.h"
#include "worker/data/formats/recordio.h"
#include "worker/data/formats/tfrecord.h"
#include "worker/data/image/image_format.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;

std::vector<std::uint8_t> first_bytes(const fs::path& path) {
  std::vector<std::uint8_t> start(32);
  start.resize(InputFile(path).read_some(0, std::as_writable_bytes(std::span(start))));
  return start;
}

std::optional<DataFormat> record_format(std::span<const std::uint8_t> start) {
  if (starts_like_recordio(start)) return DataFormat::kRecordIo;
  if (starts_like_tfrecord(start)) return DataFormat::kTfRecord;
  return std::nullopt;
}

[[noreturn]] void refuse_as_data(const fs::path& path) {
  const std::vector<std::uint8_t> start = first_bytes(path);
  if (start.empty()) fail("{} is empty", path.native());
  if (const std::string_view format = image_format(start); !format.empty()) {
    fail("{} is one {} image, not a data set.\n{}", path.native(), format, kWhatIsRead);
  }
  const std::string extension = lower_case(path.extension());
  fail("{} is neither RecordIO, TFRecord nor IDX.\n{}", path.native(),
       extension == ".idx"   ? "Give the .rec file that belongs to it."
       : extension == ".lst" ? "Give the .rec file that `paceline pack` makes of it."
                             : kWhatIsRead);
}

}  // namespace

std::size_t stated_shards(const fs::path& path) {
  const std::string name = path.filename();
  const std::size_t at = name.rfind("-of-");
  std::size_t count = 0;
  if (at != std::string::npos) std::from_chars(&name[at + 4], name.data() + name.size(), count);
  return count;
}

std::optional<DataFormat> format_by_name(const fs::path& path) {
  const std::string extension = lower_case(path.extension());
  if (extension == ".rec" || (extension.starts_with(".part") && extension.size() == 8)) {
    return DataFormat::kRecordIo;
  }
  if (extension.starts_with(".tfrec") || (extension.empty() && stated_shards(path) > 0)) {
    return DataFormat::kTfRecord;
  }
  return std::nullopt;
}

DataFiles pick_record_files(const std::vector<fs::path>& candidates) {
  DataFiles files;
  std::optional<fs::path> recognised;
  for (const fs::path& path : candidates) {
    const std::optional<DataFormat> named = format_by_name(path);
    if (std::error_code ignored;
        !named && (has_image_extension(path) || !fs::is_regular_file(path, ignored))) {
      continue;
    }
    const std::vector<std::uint8_t> start = first_bytes(path);
    const std::optional<DataFormat> format = record_format(start);
    if (!format && (!named || starts_like_idx(start) || !image_format(start).empty())) continue;
    if (start.empty() && candidates.size() == 1) continue;
    if (format && recognised && format != files.format) {
      fail("{} and {} are of different formats", recognised->native(), path.native());
    }
    if (!recognised) files.format = format ? *format : *named;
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
  if (!starts_like_idx(first_bytes(paths.front()))) refuse_as_data(paths.front());
  if (paths.size() > 1) {
    fail("{} is IDX or gzip, of which only one IDX image file is read, not {} files",
         paths.front().native(), paths.size());
  }
  return {.format = DataFormat::kIdx, .paths = paths};
}

}  // namespace paceline
