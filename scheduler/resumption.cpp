#include "scheduler/resumption.h"

#include <fstream>

#include "common/base/error.h"
#include "common/base/units.h"
#include "common/files/atomic_file.h"
#include "common/program/checkpoint_options.h"
#include "common/run/checkpoint_folder.h"
#include "common/run/run_directory.h"
#include "scheduler/checkpoint/checkpoint_files.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;

// The whole lines among the first `bytes` of a file, which may be missing or shorter.
std::string leading_lines(const fs::path& path, std::uint64_t bytes) {
  std::ifstream file(path);
  std::string text;
  for (std::string line;
       std::getline(file, line) && !file.eof() && text.size() + line.size() < bytes;) {
    text += line + '\n';
  }
  return text;
}

// The steps after the checkpoint will be made again, and must not appear twice.
void rewind_metrics(const fs::path& directory, Resumption& resumption) {
  const fs::path source = run_of(resumption.path);
  const fs::path target = directory / kMetricsFile;
  const std::string text =
      source.empty() ? "" : leading_lines(source / kMetricsFile, resumption.history.metrics_bytes);
  std::error_code error;
  if (same_file(source, directory)) {
    fs::resize_file(target, text.size(), error);
  } else {
    write_file_atomically(target, text);
  }
}

// The kernel would grant the memory, and kill some process once it was used.
void require_room_for(const fs::path& checkpoint, std::uint64_t free_memory) {
  if (const std::uint64_t bytes = room_taken_by(checkpoint); bytes > free_memory) {
    fail<CannotResume>(
        "cannot resume {}: the scheduler must hold its {}, and only {} of memory is free.\n  Start "
        "the job from a host with more memory.",
        checkpoint.string(), format_bytes(bytes), format_bytes(free_memory));
  }
}

Resumption read_newest_good(const std::vector<fs::path>& candidates, std::uint64_t free_memory) {
  std::vector<std::string> damage;
  for (const fs::path& path : candidates) {
    try {
      require_room_for(path, free_memory);
      Resumption found{path, read_checkpoint(path)};
      if (found.checkpoint.history.empty()) {
        found.history.progress.steps = found.checkpoint.step;
      } else {
        found.history = parse_history(found.checkpoint.history);
      }
      for (const std::string& line : damage) {
        found.warnings.push_back(fmt::format("{}. Falling back to {}.", line, path.string()));
      }
      return found;
    } catch (const CannotResume&) {
      throw;
    } catch (const NewerFormat& error) {
      fail<CannotResume>("cannot resume {}: {}", path.string(), error.what());
    } catch (const Error& error) {
      damage.push_back(fmt::format("{} is damaged: {}", path.string(), error.what()));
    } catch (const std::bad_alloc&) {
      fail<CannotResume>("cannot resume {}: the scheduler has too little memory to hold it",
                         path.string());
    }
  }
  std::string text;
  for (const std::string& line : damage) text += "\n  " + line;
  fail<CannotResume>("cannot resume: there is no whole checkpoint.{}", text);
}

}  // namespace

std::optional<Resumption> prepare_resumption(const fs::path& directory, const std::string& resume,
                                             bool restarted, std::uint64_t free_memory) {
  const CheckpointFolder folder(directory);
  folder.clear_leftovers();
  std::vector<fs::path> candidates;
  if (restarted || resume == kResumeAuto) candidates = folder.list();
  if (candidates.empty() && !resume.empty() && resume != kResumeAuto) {
    candidates = require_checkpoints(resume);
  }
  if (candidates.empty()) {
    folder.give_up_all_after({});
    return std::nullopt;
  }
  Resumption resumption = read_newest_good(candidates, free_memory);
  for (std::size_t i = 0; candidates[i] != resumption.path; ++i) folder.set_aside(candidates[i]);
  folder.give_up_all_after(same_file(run_of(resumption.path), directory) ? resumption.path
                                                                         : fs::path());
  rewind_metrics(directory, resumption);
  return resumption;
}

}  // namespace paceline
