#include "worker/pack/record_writer.h"

#include "common/base/error.h"
#include "worker/data/dataset/class_names.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;

fs::path index_beside(fs::path records) { return records.replace_extension(".idx"); }

const fs::path& prepared(const fs::path& path, bool overwrite) {
  std::error_code ignored;
  for (const fs::path& file : {path, index_beside(path), class_names_beside(path)}) {
    if (!overwrite && fs::exists(file, ignored)) {
      fail("{} exists.\nPass --overwrite to replace it.", file.native());
    }
  }
  fs::create_directories(path.parent_path(), ignored);
  return path;
}

}  // namespace

RecordWriter::RecordWriter(const fs::path& path, bool overwrite)
    : path_(path), records_(prepared(path, overwrite)) {}

void RecordWriter::add(std::uint64_t key, std::span<const std::uint8_t> record) {
  records_.write(std::as_bytes(record));
  index_ += fmt::format("{}\t{}\n", key, offset_);
  offset_ += record.size();
}

void RecordWriter::commit(const std::string& class_names) {
  // Everything is written before anything is replaced, so a full disk leaves the old files whole.
  AtomicFile index(index_beside(path_));
  index.write(std::as_bytes(std::span(index_)));
  AtomicFile names(class_names_beside(path_));
  names.write(std::as_bytes(std::span(class_names)));
  records_.commit();
  index.commit();
  if (class_names.empty()) {
    std::error_code ignored;
    fs::remove(class_names_beside(path_), ignored);
  } else {
    names.commit();
  }
}

}  // namespace paceline
