#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <utility>

#include "common/base/random.h"
#include "common/program/member_config.h"
#include "common/program/program.h"
#include "launcher/process/process_tree.h"
#include "tests/jobs/runs.h"
#include "tests/support/catch.h"
#include "tests/support/toy_data.h"

namespace paceline::test {
namespace {

namespace fs = std::filesystem;

// Batch norm, momentum, augmentation and residuals all have state that a restart could lose.
constexpr const char* kFlags =
    "--network convnet --batch-size 8 --num-epochs 3 --disp-batches 1 --random-mirror 1 "
    "--pad-size 1 --random-crop 1 --gc-type 2bit --gc-threshold 0.05";
constexpr const char* kLastEpoch = "Epoch[2] Train-accuracy";
constexpr int kSamples = 328;

int setting(const char* variable, int otherwise) {
  const std::string text = environment_variable(variable);
  return text.empty() ? otherwise : std::stoi(text);
}

using Counts = std::map<std::string, int>;

// Kills and freezes the processes of one job.
class Saboteur {
 public:
  Saboteur(const Words& command, fs::path directory, Random& random, Counts& counts)
      : job_(command), directory_(std::move(directory)), random_(random), counts_(counts) {}

  // Returns false if it found nobody to strike.
  bool strike() {
    const std::string moment = await_moment();
    std::map<std::string, pid_t> victims = job_.members();
    if (finished_ || victims.empty()) return false;
    for (const auto& [name, pid] : victims) seen_.push_back(pid);
    // However short the soak, it begins with the freeze of a member.
    const bool first = counts_.empty();
    if (!first && victims.contains("server 0")) victims["agent"] = parent_of(victims["server 0"]);
    const auto& [name, pid] =
        *std::next(victims.begin(), static_cast<int>(random_.below(victims.size())));
    constexpr std::array kSignals{SIGKILL, SIGKILL, SIGKILL, SIGKILL,
                                  SIGSTOP, SIGSTOP, SIGSTOP, SIGTERM};
    const int drawn = kSignals[random_.below(kSignals.size())];
    const int signal = first ? SIGSTOP : drawn;
    const std::optional<Descendant> victim = look_up_process(pid);
    // An agent that has just died has left its members to another parent.
    const std::vector<pid_t> ours = job_.descendants();
    if (!victim || victim->ended || std::ranges::count(ours, pid) == 0 || ::kill(pid, signal) != 0)
      return false;
    const std::string fault = signal_name(signal) + " to " + name.substr(0, name.find(' '));
    ++counts_[fault];
    ++counts_[moment];
    story_ += fmt::format("{} {} after {} bytes of output\n", fault, moment, job_.output().size());
    recovering_ = true;
    return true;
  }

  bool finished() const { return finished_.has_value(); }
  const std::string& story() const { return story_; }

  Finished finish() {
    if (!finished_) finished_ = job_.finish();
    for (const pid_t pid : seen_) CHECK(ends_soon(pid));
    return *finished_;
  }

 private:
  std::string await_moment() {
    const std::uint64_t choice = random_.below(12);
    if (recovering_ && choice == 0) {
      linger(0.05);
      return "during the last fault";
    }
    if (std::exchange(recovering_, false)) await_recovery();
    wait_until([this] { return !job_.members().empty(); });
    if (choice < 3) {
      linger(0.3);
      return "in start-up";
    }
    if (choice == 3) {
      await(kLastEpoch);
      linger(0.03);
      return "at the end";
    }
    for (auto steps = 1 + random_.below(12); steps > 0; --steps) await("Speed:");
    if (choice < 6) {
      wait_until([this] { return is_saving(); });
      return "while saving";
    }
    linger(0.02);
    return "in training";
  }

  void await_recovery() {
    const auto next = [this] {
      return std::min(job_.output().find("Restart ", read_),
                      job_.output().find("Going on with", read_));
    };
    wait_until([&] { return next() != std::string::npos; });
    if (!finished_) read_ = next() + 1;
  }

  bool is_saving() const {
    std::error_code none;
    for (fs::directory_iterator entry(directory_ / "checkpoints", none), end; entry != end;
         entry.increment(none)) {
      if (entry->path().filename().string().starts_with(".unfinished-")) return true;
    }
    return false;
  }

  void linger(double longest) {
    const Time end =
        Clock::now() + Seconds(longest * static_cast<double>(random_.below(1000)) / 1000);
    wait_until([&] { return Clock::now() >= end; });
  }

  // Until it next says that.
  void await(const std::string& text) {
    wait_until([&] { return job_.output().find(text, read_) != std::string::npos; });
    if (!finished_) read_ = job_.output().find(text, read_) + text.size();
  }

  void wait_until(const std::function<bool()>& done) {
    for (const Time end = Clock::now() + Seconds(100); !finished_ && !done();) {
      if (Clock::now() > end) FAIL("the job hangs, after\n" << story_ << job_.output());
      finished_ = job_.poll();
    }
  }

  Process job_;
  fs::path directory_;
  Random& random_;
  Counts& counts_;
  std::optional<Finished> finished_;
  bool recovering_ = false;
  std::size_t read_ = 0;
  std::vector<pid_t> seen_;
  std::string story_;
};

// Runs jobs with `options` until they have had `faults`, and shows each beside an undisturbed one.
void soak(int faults, const std::string& options,
          const std::function<void(const Run& run, const Run& calm)>& check) {
  Random random(setting("PACELINE_SOAK_SEED", 1));
  Runs runs;
  const auto data = write_toy_idx(runs.folder(), kSamples);
  const Run calm = runs.train(options, data, words(kFlags));
  REQUIRE(calm.count(kLastEpoch) == 1);
  Counts counts;
  for (int struck = 0; struck < faults; ++counts["jobs"]) {
    const Words command = runs.train_command(
        options + " --max-restarts 1000 --checkpoint-steps 3 --timeout 1 --start-timeout 60", data,
        words(kFlags));
    Saboteur saboteur(command, runs.collect({}).directory, random, counts);
    while (struck < faults && !saboteur.finished()) struck += saboteur.strike() ? 1 : 0;
    const Run run = runs.collect(saboteur.finish());
    CAPTURE(saboteur.story(), run.output);
    REQUIRE(run.status == 0);
    CHECK(run.number("/samples") == calm.number("/samples"));
    CHECK(run.number("/restarts") == run.count("Restart "));
    CHECK(run.count("error: ") + run.count("To continue") == 0);
    check(run, calm);
    counts["restarts"] += run.count("Restart ");
  }
  CHECK(counts["restarts"] > 0);
  for (const auto& [what, count] : counts) fmt::print("{:4} {}\n", count, what);
}

// PACELINE_SOAK_FAULTS and PACELINE_SOAK_SEED make a longer or another one.
TEST_CASE("a soak of kills and freezes ends with the bytes of an undisturbed run") {
  soak(setting("PACELINE_SOAK_FAULTS", 3), "-n 2", [](const Run& run, const Run& calm) {
    CHECK((run.model_bytes() == calm.model_bytes()));
    CHECK(run.number("/steps") == calm.number("/steps"));
  });
}

TEST_CASE("an elastic job outlasts kills and freezes and counts every sample once", "[slow]") {
  soak(setting("PACELINE_SOAK_FAULTS", 4), "-n 3 -s 1 --min-workers 2",
       [](const Run& run, const Run& calm) {
         CHECK(run.weights().size() == calm.weights().size());
       });
}

}  // namespace
}  // namespace paceline::test
