#include "worker/pack/record_writer.h"

#include <utility>

#include "common/base/error.h"
#include "common/base/units.h"
#include "worker/data/dataset/class_names.h"
#include "worker/data/formats/label_file.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;

fs::path index_beside(fs::path records) { return records.replace_extension(".idx"); }

// A link counts even if it is broken.
bool is_taken(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

bool is_same_file(const fs::path& first, const fs::path& second) {
  std::error_code ignored;
  return fs::equivalent(first, second, ignored);
}

}  // namespace

RecordWriter::RecordWriter(fs::path path, Options options)
    : path_(std::move(path)),
      options_(std::move(options)),
      names_text_(class_names_text(options_.class_names)) {
  check_outputs();
  std::error_code ignored;
  fs::create_directories(path_.parent_path(), ignored);
  records_.emplace(path_);
}

void RecordWriter::add(std::uint64_t key, std::span<const std::uint8_t> record) {
  records_->write(std::as_bytes(record));
  index_ += fmt::format("{}\t{}\n", key, offset_);
  offset_ += record.size();
}

void RecordWriter::commit() {
  // Everything is written before anything is replaced, so a full disk leaves the old files whole.
  AtomicFile index(index_beside(path_));
  index.write(std::as_bytes(std::span(index_)));
  AtomicFile names(class_names_beside(path_));
  names.write(std::as_bytes(std::span(names_text_)));
  for (AtomicFile* file : {&*records_, &index, &names}) file->sync();
  // Packing takes long, and another program may have made such a file since.
  check_outputs();
  records_->commit();
  index.commit();
  if (keeps_names_file()) return;
  if (!names_text_.empty()) return names.commit();
  std::error_code error;
  fs::remove(class_names_beside(path_), error);
  if (error) fail("cannot remove {}: {}", class_names_beside(path_).native(), error.message());
}

bool RecordWriter::keeps_names_file() const {
  return is_same_file(options_.names_file, class_names_beside(path_));
}

void RecordWriter::check_outputs() const {
  const fs::path names = class_names_beside(path_);
  std::vector<fs::path> outputs = {path_, index_beside(path_)};
  if (!keeps_names_file()) outputs.push_back(names);
  std::vector<std::string> taken;
  for (const fs::path& output : outputs) {
    if (!is_taken(output)) continue;
    taken.push_back(output);
    if (std::error_code ignored; fs::is_directory(output, ignored)) {
      fail("{} is a folder.\nGive the output another name.", output.native());
    }
    for (const fs::path& source : options_.sources) {
      // Such as train.part000 and train.rec, which share train.classes.
      const bool names_differ = output == names &&
                                is_same_file(names, class_names_beside(source)) &&
                                fs::is_regular_file(source) && !named_like_label_file(source) &&
                                read_class_names(names) != options_.class_names;
      if (names_differ || is_same_file(output, source)) {
        fail("the output would replace {}, which is being read.\nGive the output another name.",
             output.native());
      }
    }
  }
  if (names_text_.empty() && is_taken(names) && !is_taken(path_)) {
    fail(
        "{0} would be taken for the class names of {1}.\nIf it has them, pass --class-names {0}. "
        "Otherwise move it away.",
        names.native(), path_.native());
  }
  if (!options_.overwrite && !taken.empty()) {
    const bool one = taken.size() == 1;
    fail("{} {}.\nPass --overwrite to replace {}.", format_list(taken), one ? "exists" : "exist",
         one ? "it" : "them");
  }
}

}  // namespace paceline
