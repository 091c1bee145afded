#include <unistd.h>

#include <set>

#include "common/base/error.h"
#include "common/files/atomic_file.h"
#include "common/program/command_line.h"
#include "common/program/console.h"
#include "common/program/program.h"
#include "common/run/own_files.h"
#include "common/run/run_directory.h"
#include "scheduler/report/report.h"
#include "scheduler/report/run_reader.h"
#include "scheduler/report/scaling.h"

namespace paceline::report {
namespace {

namespace fs = std::filesystem;

struct Request {
  std::vector<fs::path> directories;
  std::string out;
  bool quiet = false;

  void say(const std::string& text) const {
    if (!quiet) write_output(text);
  }

  void write(const fs::path& path, const std::string& page) const {
    if (is_taken(path, kReportFile)) {
      fail("{} is not one of Paceline's pages, so it is not replaced. Name another with --out.",
           path.string());
    }
    write_file_atomically(path, page);
    say(fmt::format("Wrote {}\n", printable(path.string())));
  }
};

void report_several(const Request& request) {
  std::vector<ScalingPoint> points;
  for (const fs::path& directory : request.directories) {
    const RunRecord run = read_run(directory);
    points.emplace_back(run);
    try {
      request.write(place_run_file(directory, kReportFile), run_page(run));
    } catch (const Error& error) {
      // Runs that are somebody else's can still be compared.
      warn(error.what());
    }
  }
  compare(points);
  const fs::path out = request.out.empty() ? "scaling.html" : request.out;
  request.say(scaling_table(points));
  request.write(out, scaling_page(points, fs::absolute(out).parent_path()));
}

int report_main(int argc, char** argv) {
  Request request;
  std::set<fs::path> seen;
  // Flags end at the first directory, and may go on after it.
  for (std::vector<std::string> words(argv + 1, argv + argc); !words.empty();) {
    CommandLine flags("paceline report",
                      "paceline report [OPTIONS] DIR... rebuilds the report.html of each run, and "
                      "draws the scaling curve of several.");
    std::vector<std::string> rest;
    flags.path("--out", request.out, "the page to write (DIR/report.html, or scaling.html)");
    flags.toggle("--quiet", request.quiet, "print only errors");
    flags.command(rest);
    if (!flags.parse(words)) return 0;
    auto word = rest.begin();
    for (; word != rest.end() && (word == rest.begin() || !word->starts_with('-')); ++word) {
      std::error_code error;
      const fs::path real = fs::canonical(*word, error);
      if (error || seen.insert(real).second) request.directories.emplace_back(*word);
    }
    words.assign(word, rest.end());
  }
  if (request.directories.empty()) {
    fail<UsageError>("name a run directory, as in: paceline report runs/r50");
  }
  // A slip such as `--out run/summary.json` must not cost a run its results.
  if (const fs::path type = fs::path(request.out).extension();
      !request.out.empty() && type != ".html" && type != ".htm") {
    fail<UsageError>("--out names the page to write, so it must end in .html");
  }
  if (request.directories.size() > 1) {
    report_several(request);
    return 0;
  }
  const fs::path& directory = request.directories.front();
  const std::string page = run_page(read_run(directory));
  request.write(
      request.out.empty() ? place_run_file(directory, kReportFile) : fs::path(request.out), page);
  return 0;
}

}  // namespace
}  // namespace paceline::report

int main(int argc, char** argv) {
  return paceline::run_program([&] { return paceline::report::report_main(argc, argv); });
}
