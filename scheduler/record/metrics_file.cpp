#include "scheduler/record/metrics_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <utility>

#include "common/base/error.h"
#include "common/program/console.h"
#include "common/run/own_files.h"
#include "common/run/run_directory.h"

namespace paceline {

MetricsFile::MetricsFile(std::filesystem::path directory, bool continues)
    : directory_(std::move(directory)) {
  if (!continues) {
    remove_run_file(directory_, kMetricsFile);
    return;
  }
  text_ = read_metrics(directory_);
  if (text_.empty()) return;
  path_ = find_run_file(directory_, kMetricsFile);
  file_ = FileDescriptor(::open(path_.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC | O_NOFOLLOW));
  written_ = text_.size();
}

void MetricsFile::append(std::string_view line) {
  text_ += line;
  try {
    complete();
  } catch (const Error& error) {
    if (!std::exchange(warned_, true))
      warn(fmt::format("{}. Its lines wait in memory meanwhile.", error.what()));
  }
}

void MetricsFile::complete() {
  if (text_.empty()) return;
  if (!holds_only_what_we_wrote()) start_file();
  if (!file_) start_file();
  while (written_ < text_.size()) {
    const ssize_t count = ::write(file_.get(), text_.data() + written_, text_.size() - written_);
    if (count < 0 && errno != EINTR) fail_errno("cannot write {}", path_.string());
    if (count > 0) written_ += count;
  }
}

// Leaves no file open if a script has taken the name at this very moment.
void MetricsFile::start_file() {
  file_ = {};
  written_ = 0;
  path_ = place_run_file(directory_, kMetricsFile);
  const bool is_spare = path_ != directory_ / kMetricsFile;
  if ((is_spare || is_own(path_, kMetricsFile)) && ::unlink(path_.c_str()) != 0 && errno != ENOENT)
    fail_errno("cannot write {}", path_.string());
  file_ = FileDescriptor(
      ::open(path_.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!file_ && errno != EEXIST) fail_errno("cannot write {}", path_.string());
}

bool MetricsFile::holds_only_what_we_wrote() const {
  struct stat opened = {};
  struct stat named = {};
  if (!file_ || ::fstat(file_.get(), &opened) != 0) return false;
  return ::lstat(path_.c_str(), &named) == 0 && named.st_ino == opened.st_ino &&
         std::cmp_equal(named.st_size, written_);
}

std::string read_metrics(const std::filesystem::path& run, std::uint64_t bytes) {
  const std::filesystem::path path = find_run_file(run, kMetricsFile);
  std::error_code error;
  const std::filesystem::file_status status = std::filesystem::status(path, error);
  if (status.type() == std::filesystem::file_type::not_found || is_directory(status)) return "";
  std::ifstream file(path);
  if (!file) fail_errno("cannot read {}", path.string());
  std::string text;
  for (std::string line; std::getline(file, line) && !file.eof();) {
    if (!is_own_line(line)) continue;
    if (text.size() + line.size() >= bytes) break;
    text += line + '\n';
  }
  if (file.bad()) fail_errno("cannot read {}", path.string());
  return text;
}

}  // namespace paceline
