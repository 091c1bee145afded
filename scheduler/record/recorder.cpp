#include "scheduler/record/recorder.h"

#include <algorithm>
#include <fstream>
#include <utility>

#include "common/base/error.h"
#include "common/base/units.h"
#include "common/files/atomic_file.h"
#include "common/protocol/wire_conversion.h"
#include "common/run/own_files.h"
#include "common/run/run_directory.h"

namespace paceline {
namespace {

constexpr const char* kEarlierMetricsFolder = "earlier-metrics";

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

// Paceline's PyTorch layer counts a script's steps for it, from 0 in every attempt.
bool numbers_its_own_steps(const RunFacts& facts) {
  return facts.mode == "sync" && !facts.description.local_steps().leased() &&
         std::ranges::none_of(facts.description.settings(), [](const wire::Setting& setting) {
           return setting.name() == "framework" && setting.value().starts_with("PyTorch");
         });
}

// It is of no use after a crash, so it is not synced, and a failure costs only `paceline status`.
void write_status(const std::filesystem::path& run, const std::string& text) {
  const std::filesystem::path draft = run / ".paceline-status.tmp";
  std::error_code ignored;
  try {
    if (std::ofstream(draft) << text << std::flush)
      return std::filesystem::rename(draft, place_run_file(run, kStatusFile), ignored);
  } catch (const Error&) {
    // The next one may succeed.
  }
  std::filesystem::remove(draft, ignored);
}

}  // namespace

Recorder::Recorder(const RecorderConfig& config, std::shared_ptr<RunDisk> disk,
                   const JobConfig& job, const RunHistory* resumed, bool continues, Time now)
    : config_(config),
      start_(now - Seconds(resumed ? resumed->seconds : 0)),
      console_(config.progress),
      writer_(std::move(disk)),
      files_(writer_, resumed != nullptr || continues,
             [this](const std::string& line) {
               try_while(showing_, "live metrics", [&] { config_.telemetry->record(line); });
             }),
      facts_{.workers = job.workers,
             .servers = config.alone ? 0 : job.servers,
             .restarts = job.restarts,
             .layout = ChunkLayout(job.servers)},
      present_(job.workers) {
  const std::string_view lines = files_.metrics().text();
  config_.telemetry->open(writer_, lines);
  if (resumed == nullptr && !lines.empty()) {
    earlier_.emplace(lines);
    earlier_bytes_ = lines.size();
    const RunHistory history = earlier_->after(earlier_->steps());
    resumed_ = facts_.earlier = history.progress;
    start_ -= Seconds(history.seconds);
  }
  if (const std::string url = config_.telemetry->metrics_url(); !url.empty())
    print("Metrics are at " + url);
  if (job.trace) trace_.emplace(job.workers + job.servers, start_);
  if (resumed == nullptr) return;
  resumed_ = facts_.earlier = resumed->progress;
  facts_.resumed_from = resumed_.steps;
  log_.resume(resumed->log);
}

void Recorder::on_event(const job_event::Any& event, Time now) {
  if (const auto* received = std::get_if<job_event::Received>(&event)) {
    const wire::ToScheduler& message = received->packet.header;
    if (message.has_shard()) {
      facts_.shards[received->shard] = {received->from->join.host(), message.shard()};
    }
    facts_.tables.add(received->from->peer, message.has_shard()
                                                ? message.shard().tables()
                                                : message.account().server().tables());
    on_message(*received->from, message, now);
  } else if (const auto* moved = std::get_if<job_event::ShardMoved>(&event)) {
    if (moved->failover) on_failover(moved->shard, now);
  } else if (const auto* server = std::get_if<job_event::ServerEntered>(&event)) {
    add_member(*server->server);
  } else if (const auto* started = std::get_if<job_event::Started>(&event)) {
    on_start(*started->roster);
  } else if (const auto* agreed = std::get_if<job_event::Agreed>(&event)) {
    if (agreed->barrier.has_description()) on_description(agreed->barrier.description());
    if (agreed->barrier.has_declaration()) on_declaration(agreed->barrier.declaration());
  } else if (const auto* lost = std::get_if<job_event::Lost>(&event)) {
    on_loss(lost->worker, now);
  } else if (const auto* entered = std::get_if<job_event::Entered>(&event)) {
    metrics_->enter(entered->worker->rank);
    add_member(*entered->worker);
    files(now).record_note("membership", entered->worker->name() + " joined", ++present_,
                           moment(now));
  } else if (std::holds_alternative<job_event::Regrouped>(event)) {
    metrics_->regrouped();
  } else if (const auto* slowed = std::get_if<job_event::Slowed>(&event)) {
    on_slowness(*slowed);
  } else if (const auto* announced = std::get_if<job_event::Announced>(&event)) {
    print(printable(announced->line));
  }
}

void Recorder::on_slowness(const job_event::Slowed& slowed) {
  log_.slowed(slowed, steps());
  Telemetry::Slowness shown{slowed.samples_per_second};
  for (const auto& [rank, host, length] : slowed.awaited)
    shown.awaited.push_back({rank, printable(host), length.count()});
  config_.telemetry->show(shown);
}

void Recorder::add_member(const Member& member) {
  analyst_->enter(member);
  if (trace_) trace_->enter(member.is_worker(), member.rank, member.name());
}

void Recorder::on_start(const Roster& roster) {
  metrics_.emplace(facts_.workers, roster.mode(), std::move(resumed_));
  analyst_.emplace(roster.mode(), config_.alone);
  for (const Member* worker : roster.of(wire::WORKER)) add_member(*worker);
  start_is_news_ = true;
  facts_.mode = name_of(roster.mode());
  for (const Member* server : roster.of(wire::SERVER)) {
    facts_.shards.push_back({server->join.host(), {}});
    if (!config_.alone) add_member(*server);
  }
  const std::string members =
      config_.alone ? "1 worker on its own"
                    : fmt::format("{} and {} in {} mode", format_count(facts_.workers, "worker"),
                                  format_count(facts_.servers, "server"), facts_.mode);
  console_.print(fmt::format("Paceline: {}, writing to {}", members, disk()->path().string()));
}

void Recorder::on_description(const wire::RunDescription& description) {
  facts_.description = description;
  log_.describe(description);
  analyst_->describe(description);
  start_is_news_ = true;
  if (description.local_steps().leased()) metrics_->lease_steps();
  if (description.loader_only()) metrics_->time_short_runs_whole();
}

void Recorder::on_declaration(const wire::Declaration& declaration) {
  ChunkLayout& layout = facts_.layout;
  placement_is_news_ = true;
  for (const wire::Key& key : declaration.keys()) {
    const std::uint32_t number = layout.add_key(element_count(layout_of(key).shape));
    analyst_->add_key(layout.elements(number));
    facts_.key_names.push_back(key.name());
    if (key.has_table()) facts_.tables.declare(number, key);
    // The others stand for weights that workers hold whole, or read with row_sparse_pull.
    if (key.has_table() && !key.unsaved() && key.row_sparse_shape().empty()) analyst_->add_table();
    if (!config_.print_placement) continue;
    std::string line = fmt::format("  {:<40}", key.name());
    if (key.has_table()) line += "  its rows are spread over all servers";
    for (int server = 0; server < layout.servers(); ++server) {
      const std::uint64_t bytes = layout.elements_on(number, server) * sizeof(float);
      if (bytes > 0) line += fmt::format("  server {}: {}", server, format_bytes(bytes));
    }
    print(line);
  }
}

void Recorder::on_message(const Member& member, const wire::ToScheduler& message, Time now) {
  if (message.has_stepping()) {
    // Its place in the run comes from a checkpoint, and there is none.
    if (earlier_) go_on_after(0, now);
  } else if (message.has_step()) {
    if (!facts_.step_offset) on_first_step(message.step().step(), now);
    if (const auto step = metrics_->add(member.rank, message.step())) add_step(*step, now);
  } else if (message.has_account()) {
    try_while(analysing_, "verdicts", [&] { on_account(member, message.account(), now); });
  } else if (message.has_input()) {
    on_input(member.rank, message.input(), now);
  } else if (message.has_epoch()) {
    if (const auto epoch = metrics_->add(member.rank, message.epoch())) add_epoch(*epoch, now);
  } else if (message.has_validation()) {
    const std::optional<JobEpoch> validation = metrics_->add(message.validation());
    if (!validation) return;
    log_.validation(*validation);
    files(now).record_epoch("validation", *validation, moment(now));
  }
}

void Recorder::on_first_step(std::uint64_t number, Time now) {
  std::uint64_t steps = metrics_->steps();
  if (earlier_ && numbers_its_own_steps(facts_)) steps = earlier_->steps_before(number);
  facts_.step_offset = static_cast<std::int64_t>(number - steps);
  if (earlier_ && steps < earlier_->steps()) set_lines_aside(earlier_->after(steps).metrics_bytes);
  if (earlier_) go_on_after(steps, now);
}

// A script may have restored its weights and not its count of steps.
void Recorder::set_lines_aside(std::uint64_t begin) {
  if (begin >= earlier_bytes_) return;
  const auto lines = std::make_shared<const std::string>(
      files_.metrics().text().substr(begin, earlier_bytes_ - begin));
  writer_.post(kEarlierMetricsFolder, [lines](const std::filesystem::path& run) {
    const std::filesystem::path folder = run / kEarlierMetricsFolder;
    std::filesystem::create_directory(folder);
    std::filesystem::path path;
    for (int number = 1; path.empty() || exists(path); ++number)
      path = folder / fmt::format("{}.jsonl", number);
    write_file_atomically(path, *lines);
    remark(fmt::format("The program reports steps again, so their earlier metrics are now in {}",
                       path.string()));
  });
}

// Steps that are taken again must not appear twice, as after a resume.
void Recorder::go_on_after(std::uint64_t steps, Time now) {
  const RunHistory history = std::exchange(earlier_, std::nullopt).value().after(steps);
  metrics_->go_on_from(history.progress);
  log_.resume(history.log);
  MetricsFile& file = files_.metrics();
  if (history.metrics_bytes < earlier_bytes_) {
    // This attempt's lines so far bear the wrong step too.
    start_is_news_ = true;
    placement_is_news_ = facts_.layout.keys() > 0;
    file.cut_at(history.metrics_bytes);
    try_while(showing_, "live metrics", [&] { config_.telemetry->replay(file.text()); });
  }
  if (steps > 0) note("resume", "Going on after " + format_count(steps, "step"), now);
}

void Recorder::on_input(int rank, const wire::InputReport& report, Time now) {
  if (!report.shares().empty()) return on_shares(report, now);
  log_.input(rank, report, now);
  for (const wire::SkippedSample& sample : report.skipped()) {
    if (!metrics_->add(sample)) continue;
    files(now).record_skip(sample, moment(now));
    if (metrics_->skipped_samples() > report.most_skipped()) {
      fail("cannot use {}: {}\nThat makes {}, and {}", printable(sample.place()),
           printable(sample.reason()), format_count(metrics_->skipped_samples(), "unusable sample"),
           printable(report.limit_text()));
    }
    log_.skipped(sample);
  }
}

void Recorder::on_shares(const wire::InputReport& report, Time now) {
  const ShareHistory::Change change = facts_.shares.add(report);
  analyst_->set_shares(report, change == ShareHistory::Change::kLarge);
  if (change == ShareHistory::Change::kNone) return;
  print(facts_.shares.log_line());
  files(now).record_shares(facts_.shares, moment(now));
}

void Recorder::add_step(const JobStep& step, Time now) {
  facts_.tables.count_step();
  config_.telemetry->count(metrics_->steps(), metrics_->samples());
  if (const auto window = log_.step(step, now))
    files(now).record_window(*window, metrics_->samples(), now - start_);
}

void Recorder::add_epoch(const JobEpoch& epoch, Time now) {
  log_.epoch(epoch);
  files(now).record_epoch("epoch", epoch, moment(now));
}

void Recorder::on_account(const Member& member, const wire::Account& account, Time now) {
  if (trace_) trace_->add(member.is_worker(), member.rank, account, now);
  const std::optional<verdict::Verdict> verdict = analyst_->add(member, account);
  if (verdict) {
    for (const std::string& line : verdict->lines(next_accounts_ ? "New verdict" : "Verdict")) {
      print(line);
    }
    files(now).record_verdict(*verdict, false, moment(now));
  }
  if (verdict || (next_accounts_ && now >= *next_accounts_)) {
    files(now).record_accounts(facts_, *analyst_, moment(now));
    // Ever more seldom, so that the file of a long run stays small.
    next_accounts_ = now + std::max(Seconds(10), (now - start_) / 20);
  }
  if (now >= next_refresh_ && !config_.telemetry->metrics_url().empty()) {
    next_refresh_ = now + Seconds(2);
    const std::string line = RunFiles::accounts_line(facts_, *analyst_, moment(now));
    if (!line.empty()) config_.telemetry->refresh(line);
  }
  if (trace_ && trace_->complete()) write_trace();
}

void Recorder::on_loss(const Member& worker, Time now) {
  const Metrics::Completed completed = metrics_->lose(worker.rank);
  for (const JobStep& step : completed.steps) add_step(step, now);
  for (const JobEpoch& epoch : completed.epochs) add_epoch(epoch, now);
  analyst_->lose(worker);
  files(now).record_note("membership", worker.name() + " was lost", --present_, moment(now));
}

void Recorder::on_failover(int shard, Time now) {
  ++facts_.failovers;
  files(now).record_note("membership", fmt::format("shard {} went to another server", shard),
                         present_, moment(now));
}

RunHistory Recorder::history(Time now) {
  return {metrics_ ? metrics_->progress() : RunProgress(), log_.position(), (now - start_).count(),
          files(now).metrics().size()};
}

void Recorder::note(const std::string& event, const std::string& text, Time now) {
  print(text);
  files(now).record_note(event, text, present_, moment(now));
}

RunMoment Recorder::moment(Time now) const {
  return {metrics_ ? metrics_->steps() : facts_.earlier.steps, now - start_};
}

// The lines that describe a job wait for the first that tells of its progress. A job that fails
// before that leaves no file, and so does not keep the next try out of its directory.
RunFiles& Recorder::files(Time now) {
  if (std::exchange(start_is_news_, false)) files_.record_start(facts_, *analyst_, moment(now));
  if (std::exchange(placement_is_news_, false)) files_.record_placement(facts_, moment(now));
  return files_;
}

void Recorder::write_trace() {
  const auto trace =
      std::make_shared<const verdict::Trace>(std::exchange(trace_, std::nullopt).value());
  writer_.post(kTraceFile, [trace](const std::filesystem::path& run) {
    const std::filesystem::path path = place_run_file(run, kTraceFile);
    trace->write(path);
    remark(fmt::format("The trace is in {}", path.string()));
  });
}

void Recorder::watch_disk() {
  writer_.watch();
  MetricsFile& file = files_.metrics();
  if (!earlier_) file.forget_old_lines();
  const FileIdentity directory = disk()->location().identity();
  if (std::exchange(directory_, directory) == directory) return;
  try_while(showing_, "live metrics", [&] { config_.telemetry->replay(file.text()); });
  if (analyst_ && file.text().size() < file.size()) start_is_news_ = placement_is_news_ = true;
}

void Recorder::publish_status(std::string text) {
  writer_.post(kStatusFile, [text = std::move(text)](const std::filesystem::path& run) {
    if (text.empty()) return remove_run_file(run, kStatusFile);
    write_status(run, text);
  });
}

std::optional<verdict::Verdict> Recorder::final_verdict(Time now) {
  std::optional<verdict::Verdict> verdict;
  try_while(analysing_, "verdicts", [&] {
    if (analyst_) verdict = analyst_->conclude();
    if (!verdict) return;
    files(now).record_accounts(facts_, *analyst_, moment(now));
    files(now).record_verdict(*verdict, true, moment(now));
  });
  return analysing_ ? verdict : std::nullopt;
}

void Recorder::set_model(const std::filesystem::path& weights) {
  facts_.model = weights.lexically_relative(disk()->path());
}

void Recorder::conclude(const std::string& error, Time now) {
  console_.settle();
  facts_.error = error;
  facts_.seconds = (now - start_).count();
  const std::optional<verdict::Verdict> verdict = final_verdict(now);
  if (!error.empty() && facts_.step_offset)
    files(now).record_stop(metrics_->samples(), moment(now));
  try {
    complete_metrics();
  } catch (const std::runtime_error& failure) {
    if (error.empty()) facts_.error = fmt::format("the metrics are cut short: {}", failure.what());
  }
  try {
    files_.write_summary(facts_, metrics_ ? &*metrics_ : nullptr,
                         analyst_ && analysing_ ? &*analyst_ : nullptr,
                         verdict ? &*verdict : nullptr);
  } catch (const std::runtime_error& also) {
    if (error.empty())
      fail("training has ended, but its summary was not written: {}{}", also.what(),
           facts_.model.empty()
               ? ""
               : "\n  The model is in " + (disk()->path() / facts_.model).string());
    warn(also.what());
  }
  if (trace_ && analyst_) write_trace();
  watch_disk();
  try {
    writer_.flush(kTraceFile);
  } catch (const std::exception& failure) {
    warn("the run has no trace: " + explain(failure));
  }
  config_.telemetry->write_report(disk()->location().follow());
  name_spare_files();
  if (!error.empty()) return;
  if (!facts_.error.empty()) throw Error(facts_.error);
  if (verdict) {
    for (const std::string& line : verdict->lines("Final verdict")) print(line);
  }
  print_outcome();
}

void Recorder::name_spare_files() {
  const std::filesystem::path spare = disk()->path() / kSpareFolder;
  std::vector<std::string> names;
  for (const char* name : {kWeightsFile, kModelFile, kSummaryFile, kMetricsFile, kReportFile,
                           kTraceFile, kLogFolder}) {
    if (std::error_code ignored; exists(spare / name, ignored)) names.emplace_back(name);
  }
  if (names.empty()) return;
  print(fmt::format("Your own files in {} were left alone. Look in {} for this run's {}.",
                    disk()->path().string(), spare.string(), format_list(names)));
}

void Recorder::print_outcome() {
  if (!metrics_) {
    console_.print(
        "warning: nothing was measured, because the workers exited without joining the job.\n  A "
        "script joins at its first step with DDP, or when it creates a store. For either, its "
        "Python needs the package paceline. Processes that it starts itself, as with mp.spawn or "
        "torchrun, do not join: leave that to the launcher.");
    return;
  }
  if (const std::optional<std::string> reason = reason_to_observe(facts_))
    print(printable(fmt::format("Paceline only observed, because {}.", *reason)));
  if (const std::optional<Staleness> staleness = staleness_of(facts_)) {
    print(fmt::format("Staleness: {:.2f} updates on average, and {} at most", staleness->mean,
                      staleness->most));
  }
  for (const std::string& table : facts_.tables.log_lines()) print(printable(table));
  std::string line = fmt::format("Done in {}", format_duration(Seconds(facts_.seconds)));
  if (metrics_->steps() > 0) line += ": " + format_count(metrics_->steps(), "step");
  if (const auto rate = metrics_->samples_per_second()) {
    line += fmt::format(" at {:.1f} samples/sec", *rate);
  }
  if (const auto accuracy = metrics_->last_validation().mean("accuracy")) {
    line += fmt::format(", validation accuracy {:.2f}%", *accuracy * 100);
  }
  if (const std::uint64_t skipped = metrics_->skipped_samples(); skipped > 0) {
    line += fmt::format(", {} skipped", format_count(skipped, "unusable sample"));
  }
  console_.print(fmt::format("{}. Results are in {}", line, disk()->path().string()));
}

}  // namespace paceline
