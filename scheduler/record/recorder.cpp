#include "scheduler/record/recorder.h"

#include <algorithm>
#include <utility>

#include "common/base/error.h"
#include "common/base/units.h"
#include "common/files/atomic_file.h"
#include "common/protocol/wire_conversion.h"
#include "common/run/run_directory.h"

namespace paceline {
namespace {

// For work that must never cost a run. It is given up at its first failure.
template <typename Action>
void try_while(bool& working, const char* what, Action action) {
  if (!working) return;
  try {
    action();
  } catch (const std::exception& error) {
    working = false;
    warn(fmt::format("this run will have no more {}: {}", what, explain(error)));
  }
}

}  // namespace

Recorder::Recorder(const RecorderConfig& config, const JobConfig& job, Time now)
    : config_(config),
      start_(now - Seconds(config.resumed ? config.resumed->seconds : 0)),
      console_(config.progress),
      files_(config.directory, config.resumed.has_value(),
             [this](const std::string& line) {
               try_while(showing_, "live metrics", [&] { config_.telemetry->record(line); });
             }),
      facts_{.workers = job.workers,
             .servers = config.alone ? 0 : job.servers,
             .restarts = job.restarts,
             .layout = ChunkLayout(job.servers)},
      model_(job.servers),
      trace_(job.trace),
      present_(job.workers) {
  // It reads metrics.jsonl, which a new run has emptied by now.
  config_.telemetry->open(config.directory);
  if (const std::string url = config_.telemetry->metrics_url(); !url.empty())
    print("Metrics are at " + url);
  if (!config.resumed) return;
  facts_.resumed_from = config.resumed->progress.steps;
  log_.resume(*config.resumed);
}

void Recorder::started(const Roster& roster) {
  metrics_.emplace(facts_.workers, roster.mode());
  if (config_.resumed) metrics_->resume(config_.resumed->progress);
  analyst_.emplace(roster, config_.alone, trace_, start_);
  start_is_news_ = true;
  facts_.mode = name_of(roster.mode());
  for (const Member* server : roster.of(wire::SERVER)) {
    facts_.shards.push_back({server->join.host(), {}});
  }
  const std::string members =
      config_.alone ? "1 worker on its own"
                    : fmt::format("{} and {} in {} mode", format_count(facts_.workers, "worker"),
                                  format_count(facts_.servers, "server"), facts_.mode);
  console_.print(fmt::format("Paceline: {}, writing to {}", members, config_.directory.string()));
}

void Recorder::agreed(const wire::Barrier& barrier) {
  if (barrier.has_description()) {
    facts_.description = barrier.description();
    log_.describe(barrier.description());
    analyst_->describe(barrier.description());
    start_is_news_ = true;
    if (barrier.description().loader_only()) metrics_->time_short_runs_whole();
  }
  if (!barrier.has_declaration()) return;
  model_.declare(barrier.declaration());
  for (const wire::Key& key : barrier.declaration().keys()) {
    const std::uint32_t number = facts_.layout.add_key(element_count(layout_of(key).shape));
    analyst_->add_key(facts_.layout.elements(number), !key.unsaved());
    facts_.key_names.push_back(key.name());
  }
  placement_is_news_ = true;
  if (!config_.print_placement) return;
  for (const std::string& line : model_.placement(barrier.declaration())) console_.print(line);
}

void Recorder::reported(const Member& member, const Packet<wire::ToScheduler>& packet, Time now) {
  const wire::ToScheduler& message = packet.header;
  if (member.is_worker()) {
    hear_worker(member.rank, message, now);
  } else if (message.has_weights()) {
    model_.add(message.weights(), packet.payloads);
  } else {
    facts_.shards[member.rank].report = message.shard();
  }
}

void Recorder::hear_worker(int rank, const wire::ToScheduler& message, Time now) {
  if (message.has_step()) {
    if (const auto step = metrics_->add(rank, message.step())) add_step(*step, now);
  } else if (message.has_input()) {
    hear_input(rank, message.input(), now);
  } else if (message.has_epoch()) {
    if (const auto epoch = metrics_->add(rank, message.epoch())) add_epoch(*epoch, now);
  } else if (const auto validation = metrics_->add(message.validation())) {
    log_.validation(*validation);
    files(now).record_epoch("validation", *validation, metrics_->steps(), now - start_);
  }
}

void Recorder::hear_input(int rank, const wire::InputReport& report, Time now) {
  log_.input(rank, report, now);
  for (const wire::SkippedSample& sample : report.skipped()) {
    if (!metrics_->add(sample)) continue;
    files(now).record_skip(sample, now - start_, metrics_->steps());
    if (metrics_->skipped_samples() > report.most_skipped()) {
      fail(
          "cannot use {}: {}\nThat makes {}, and --max-bad-samples is {}. `paceline pack --check "
          "DATA` lists them all.",
          printable(sample.place()), printable(sample.reason()),
          format_count(metrics_->skipped_samples(), "damaged sample"), report.most_skipped());
    }
    log_.skipped(sample);
  }
}

void Recorder::add_step(const JobStep& step, Time now) {
  config_.telemetry->count(metrics_->steps(), metrics_->samples());
  if (const auto window = log_.step(step, now)) files(now).record_window(*window, now - start_);
}

void Recorder::add_epoch(const JobEpoch& epoch, Time now) {
  log_.epoch(epoch);
  files(now).record_epoch("epoch", epoch, metrics_->steps(), now - start_);
}

void Recorder::accounted(const Member& member, const Packet<wire::ToScheduler>& packet, Time now) {
  try_while(analysing_, "verdicts", [&] { take_account(member, packet.header.account(), now); });
}

void Recorder::take_account(const Member& member, const wire::Account& account, Time now) {
  const std::optional<verdict::Verdict> verdict = analyst_->add(member, account, now);
  if (verdict) {
    for (const std::string& line : verdict->lines(next_accounts_ ? "New verdict" : "Verdict")) {
      print(line);
    }
    files(now).record_verdict(*verdict, false, moment(now));
  }
  if (verdict || (next_accounts_ && now >= *next_accounts_)) {
    files(now).record_accounts(*analyst_, moment(now));
    // Ever more seldom, so that the file of a long run stays small.
    next_accounts_ = now + std::max(Seconds(10), (now - start_) / 20);
  }
  if (now >= next_refresh_ && !config_.telemetry->metrics_url().empty()) {
    next_refresh_ = now + Seconds(2);
    const std::string line = RunFiles::accounts_line(*analyst_, moment(now));
    if (!line.empty()) config_.telemetry->refresh(line);
  }
  if (trace_ && analyst_->trace()->complete()) write_trace();
}

void Recorder::lost(const Member& worker, Time now) {
  const Metrics::Completed completed = metrics_->lose(worker.rank);
  for (const JobStep& step : completed.steps) add_step(step, now);
  for (const JobEpoch& epoch : completed.epochs) add_epoch(epoch, now);
  analyst_->lose(worker);
  files(now).record_note("membership", worker.name() + " was lost", --present_, moment(now));
}

void Recorder::entered(const Member& worker, std::uint64_t /*step*/, Time now) {
  metrics_->enter(worker.rank);
  analyst_->enter(worker);
  files(now).record_note("membership", worker.name() + " joined", ++present_, moment(now));
}

void Recorder::regrouped(const wire::Terms& /*terms*/, Time /*now*/) { metrics_->regrouped(); }

RunHistory Recorder::history(Time now) {
  RunHistory history{.seconds = (now - start_).count(),
                     .metrics_bytes = files(now).metrics_bytes()};
  if (metrics_) history.progress = metrics_->progress();
  log_.add_to(history);
  return history;
}

void Recorder::note(const std::string& event, const std::string& text, Time now) {
  print(text);
  files(now).record_note(event, text, present_, moment(now));
}

RunMoment Recorder::moment(Time now) const {
  return {metrics_ ? metrics_->steps() : facts_.resumed_from.value_or(0), now - start_};
}

// The lines that describe a job wait for the first that tells of its progress. A job that fails
// before that leaves an empty file, and so does not keep the next try out of its directory.
RunFiles& Recorder::files(Time now) {
  if (std::exchange(start_is_news_, false)) files_.record_start(facts_, *analyst_, moment(now));
  if (std::exchange(placement_is_news_, false)) files_.record_placement(facts_, moment(now));
  return files_;
}

void Recorder::write_trace() {
  trace_ = false;
  try {
    analyst_->trace()->write(config_.directory / kTraceFile);
    print(fmt::format("The trace is in {}", (config_.directory / kTraceFile).string()));
  } catch (const std::exception& error) {
    warn(explain(error));
  }
}

void Recorder::save_model() {
  const std::string& model_json = facts_.description.model_json();
  if (const std::string key = model_json.empty() ? "" : model_.find_nonfinite(); !key.empty()) {
    fail("key '{}' ended with a NaN or an infinity, so the model was not saved", key);
  }
  model_.write(config_.directory / kWeightsFile);
  if (model_json.empty()) {
    std::error_code ignored;
    std::filesystem::remove(config_.directory / kModelFile, ignored);
  } else {
    write_file_atomically(config_.directory / kModelFile, model_json);
  }
}

std::optional<verdict::Verdict> Recorder::final_verdict(Time now) {
  std::optional<verdict::Verdict> verdict;
  try_while(analysing_, "verdicts", [&] {
    if (analyst_) verdict = analyst_->conclude();
    if (!verdict) return;
    files(now).record_accounts(*analyst_, moment(now));
    files(now).record_verdict(*verdict, true, moment(now));
  });
  return analysing_ ? verdict : std::nullopt;
}

void Recorder::conclude(const Job& job, Time now) {
  console_.settle();
  facts_.error = job.error();
  facts_.seconds = (now - start_).count();
  try {
    if (facts_.error.empty() && job.saves_model() && !model_.empty()) save_model();
  } catch (const std::bad_alloc&) {
    facts_.error = "too little memory to save the model";
  } catch (const Error& error) {
    facts_.error = error.what();
  }
  const std::optional<verdict::Verdict> verdict = final_verdict(now);
  try {
    files_.write_summary(facts_, metrics_ ? &*metrics_ : nullptr,
                         analyst_ && analysing_ ? &*analyst_ : nullptr,
                         verdict ? &*verdict : nullptr);
  } catch (const Error& error) {
    if (facts_.error.empty()) throw;
    warn(error.what());
  }
  if (trace_ && analyst_) write_trace();
  write_report();
  if (facts_.error != job.error()) throw Error(facts_.error);
  if (!facts_.error.empty()) return;
  if (verdict) {
    for (const std::string& line : verdict->lines("Final verdict")) print(line);
  }
  print_outcome();
}

void Recorder::print_outcome() {
  if (!metrics_) {
    console_.print("warning: the workers exited without joining the job.");
    return;
  }
  if (const std::optional<Staleness> staleness = staleness_of(facts_)) {
    print(fmt::format("Staleness: {:.2f} updates on average, and {} at most", staleness->mean,
                      staleness->most));
  }
  std::string line = fmt::format("Done in {}", format_duration(Seconds(facts_.seconds)));
  if (metrics_->steps() > 0) line += ": " + format_count(metrics_->steps(), "step");
  if (const auto rate = metrics_->samples_per_second()) {
    line += fmt::format(" at {:.1f} samples/sec", *rate);
  }
  if (const auto accuracy = metrics_->last_validation().mean("accuracy")) {
    line += fmt::format(", validation accuracy {:.2f}%", *accuracy * 100);
  }
  if (const std::uint64_t skipped = metrics_->skipped_samples(); skipped > 0) {
    line += fmt::format(", {} skipped", format_count(skipped, "damaged sample"));
  }
  console_.print(fmt::format("{}. Results are in {}", line, config_.directory.string()));
}

}  // namespace paceline
