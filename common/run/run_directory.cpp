#include "common/run/run_directory.h"

#include <fcntl.h>
#include <sys/file.h>

#include <array>
#include <ctime>
#include <fstream>
#include <thread>
#include <utility>

#include "common/base/error.h"
#include "common/base/json.h"
#include "common/files/atomic_file.h"
#include "common/program/checkpoint_options.h"
#include "common/program/console.h"
#include "common/run/checkpoint_folder.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;

// What a job that continues a finished run writes over, even if it takes no step. The summary
// vouches for the others, so it is the last to be set aside and the last to come back.
constexpr std::array kResults{kMetricsFile, kReportFile, kSummaryFile};

fs::path set_aside(const fs::path& directory, const char* result) {
  return directory / fmt::format(".finished-{}", result);
}

// Returns whether it is new.
bool make_directory(const fs::path& path) {
  std::error_code error;
  const bool made = fs::create_directories(path, error);
  if (error) {
    fail("cannot create the run directory {}: {}\n  Choose another with --out.", path.string(),
         error.message());
  }
  return made;
}

fs::path make_fresh_directory() {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  std::array<char, 32> stamp{};
  std::strftime(stamp.data(), stamp.size(), "%Y%m%d-%H%M%S", ::localtime_r(&now, &local));
  for (int attempt = 1;; ++attempt) {
    fs::path path = fs::path("runs") / stamp.data();
    if (attempt > 1) path += fmt::format("-{}", attempt);
    if (make_directory(path)) return path;
  }
}

void require_nothing_to_lose(const fs::path& path, bool automatic, const fs::path& source,
                             bool has_checkpoints) {
  if (same_file(run_of(source), path) && has_checkpoints) {
    fail(
        "{} has later checkpoints than {}. Choose another --out, or pass --overwrite to give them "
        "up.",
        path.string(), source.filename().string());
  }
  if (has_checkpoints) {
    fail(
        "{} holds an earlier run. Choose another --out, or pass --overwrite.\n  To continue it, "
        "pass --resume auto.",
        path.string());
  }
  const bool has_model = fs::exists(path / kWeightsFile);
  if (has_model && automatic) {
    fail<CannotResume>(
        "{} holds a finished run, and no checkpoint to continue from. Choose another --out, or "
        "pass --overwrite.",
        path.string());
  }
  // A run that was stopped before its first checkpoint has nothing to go on from but the start.
  const bool has_metrics = fs::exists(path / kMetricsFile) && !fs::is_empty(path / kMetricsFile);
  if (has_model || (has_metrics && !automatic)) {
    fail("{} holds an earlier run. Choose another --out, or pass --overwrite.", path.string());
  }
}

// Returns false if another run holds it. Some network file systems have no locks, which is no
// reason to refuse them.
bool take_lock(const FileDescriptor& lock, const fs::path& directory) {
  constexpr int kTries = 1000;
  for (int tries = 0; ::flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;) {
    // Whoever only asks whether it is claimed holds it for a moment too.
    if (is_claimed(directory) || ++tries == kTries) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return true;
}

// Returns whether the run had finished.
bool set_results_aside(const fs::path& directory) {
  const Json summary = read_json(directory / kSummaryFile);
  if (!summary.is_object() || summary.value("status", Json()) != "ok") return false;
  for (const char* result : {kMetricsFile, kReportFile}) {
    std::error_code error;
    fs::copy_file(directory / result, set_aside(directory, result),
                  fs::copy_options::overwrite_existing, error);
    if (error) fs::remove(set_aside(directory, result), error);
  }
  fs::rename(directory / kSummaryFile, set_aside(directory, kSummaryFile));
  return true;
}

bool bring_results_back(const fs::path& directory) {
  std::error_code error;
  if (!fs::exists(directory / kWeightsFile, error)) return false;
  for (const char* result : kResults)
    fs::rename(set_aside(directory, result), directory / result, error);
  return !error;
}

void drop_results_set_aside(const fs::path& directory) {
  std::error_code ignored;
  for (const char* result : kResults) fs::remove(set_aside(directory, result), ignored);
}

std::uint64_t count_in(const Json& object, const char* field) {
  const auto found = object.find(field);
  return found != object.end() && found->is_number_unsigned() ? found->get<std::uint64_t>() : 0;
}

// Since the results were set aside. A scheduler that was killed leaves only its metrics to go by.
bool has_taken_a_step(const fs::path& directory) {
  const Json summary = read_json(directory / kSummaryFile);
  if (count_in(summary, "steps") > count_in(summary, "resumed_from_step")) return true;
  const std::uint64_t finished = count_in(read_json(set_aside(directory, kSummaryFile)), "steps");
  std::ifstream metrics(directory / kMetricsFile);
  for (std::string line; std::getline(metrics, line);) {
    if (count_in(try_parse_json(line), "step") > finished) return true;
  }
  return false;
}

}  // namespace

RunClaim::RunClaim(fs::path path, bool overwrite, const std::string& resume)
    : path_(std::move(path)) {
  const bool automatic = resume == kResumeAuto;
  if (automatic && path_.empty()) fail<UsageError>("--resume auto needs --out");
  // Before anything is made or changed, in case there is nothing to resume.
  const fs::path source =
      automatic || resume.empty() ? fs::path() : require_checkpoints(resume).front();
  if (path_.empty() && !source.empty() && !is_checkpoint(resume)) path_ = run_of(source);
  if (path_.empty()) path_ = make_fresh_directory();
  make_directory(path_);
  lock_ = FileDescriptor(::open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!lock_ || ::access(path_.c_str(), W_OK) != 0) {
    fail_errno("cannot write to the run directory {}", path_.string());
  }
  if (!take_lock(lock_, path_)) {
    fail("another run is writing to {}. Choose another --out.", path_.string());
  }
  const CheckpointFolder checkpoints(path_);
  const std::vector<fs::path> kept = checkpoints.list();
  const bool continues = !kept.empty() && (automatic || same_file(kept.front(), source));
  if (continues) {
    if (set_results_aside(path_)) finished_at_ = checkpoints.newest_step();
  } else {
    if (!overwrite) require_nothing_to_lose(path_, automatic, source, !kept.empty());
    if (const fs::path old = checkpoints.newest_given_up();
        !old.empty() && !overwrite && source.empty()) {
      warn(fmt::format(
          "starting from the beginning, since an earlier --overwrite gave up the checkpoints "
          "here.\n  This run's first one removes them. To continue from them instead, pass "
          "--resume {} with another --out.",
          old.string()));
    }
    checkpoints.give_up_all_after(same_file(run_of(source), path_) ? source : fs::path());
    drop_results_set_aside(path_);
    for (const char* stale : {kTraceFile, kReportFile}) fs::remove(path_ / stale);
  }
  fs::remove(path_ / kSummaryFile);
  fs::remove(path_ / kStatusFile);
}

bool RunClaim::undo_false_start() noexcept try {
  if (!lock_ || !finished_at_) return false;
  const std::uint64_t step = *std::exchange(finished_at_, std::nullopt);
  return fs::exists(set_aside(path_, kSummaryFile)) &&
         CheckpointFolder(path_).newest_step() <= step && !has_taken_a_step(path_) &&
         bring_results_back(path_);
} catch (const std::exception&) {
  // They stay aside, and a resume that has nothing to do brings them back.
  return false;
}

bool is_claimed(const fs::path& directory) {
  const FileDescriptor folder(::open(directory.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  return folder && ::flock(folder.get(), LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

bool restore_finished_summary(const fs::path& directory, std::uint64_t resumed_steps,
                              std::uint64_t steps) {
  const Json summary = read_json(set_aside(directory, kSummaryFile));
  const bool restored = steps == resumed_steps && summary.is_object() &&
                        summary.value("steps", Json()) == steps && bring_results_back(directory);
  if (!restored) drop_results_set_aside(directory);
  return restored;
}

void record_failure(const fs::path& directory, const std::string& error, int workers, int servers) {
  std::error_code ignored;
  fs::remove(directory / kStatusFile, ignored);
  Json summary = read_json(directory / kSummaryFile);
  if (!summary.is_object()) summary = blank_summary(workers, servers);
  summary["status"] = "failed";
  summary["error"] = error;
  write_file_atomically(directory / kSummaryFile, to_text(summary, 2));
}

}  // namespace paceline
