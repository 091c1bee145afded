#include <chrono>
#include <filesystem>
#include <thread>

#include "common/base/error.h"
#include "common/base/json.h"
#include "common/base/units.h"
#include "common/link/scheduler_link.h"
#include "common/program/command_line.h"
#include "common/program/console.h"
#include "common/program/printable.h"
#include "common/run/own_files.h"
#include "common/run/run_directory.h"
#include "launcher/commands/commands.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;

// A running scheduler rewrites its file every second.
constexpr Seconds kStale{10};

Json ask_scheduler(const MemberConfig& job, Seconds timeout) {
  const Endpoint scheduler{job.scheduler_host, job.scheduler_port};
  Channel channel;
  channel.dial(scheduler, "scheduler", Protection::of_scheduler(job.secret));
  wire::ToScheduler question;
  question.mutable_status_request();
  channel.send("scheduler", question.SerializeAsString());
  for (const Time end = Clock::now() + timeout; Clock::now() < end;) {
    channel.wait(Seconds(0.1), {});
    if (const auto delivery = channel.receive()) {
      wire::ToMember answer;
      return answer.ParseFromString(delivery->header) ? try_parse_json(answer.status()) : Json();
    }
    for (const LinkEvent& event : channel.take_events()) {
      if (event.kind == LinkEvent::Kind::kRefused)
        throw Error(describe_refusal(scheduler, !job.secret.empty()));
      if (event.kind == LinkEvent::Kind::kDown) fail("lost the scheduler at {}", scheduler.text());
    }
  }
  fail("no scheduler answered at {} within {:g} s", scheduler.text(), timeout.count());
}

fs::path latest_run() {
  fs::path latest;
  fs::file_time_type newest = fs::file_time_type::min();
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator("runs", absent)) {
    const fs::file_time_type written = fs::last_write_time(entry.path() / kStatusFile, absent);
    if (absent || written <= newest) continue;
    newest = written;
    latest = entry.path();
  }
  if (latest.empty())
    fail("no job under runs/ is running. Name a run directory, or pass --scheduler HOST:PORT.");
  return latest;
}

// A killed job leaves its file behind. A running one holds the directory's lock, but that may not
// show on another host, where only a change of the file tells.
bool seems_alive(const fs::path& directory) {
  if (is_claimed(directory)) return true;
  const auto read = [&] { return to_line(read_json(find_run_file(directory, kStatusFile))); };
  const std::string first = read();
  for (const Time end = Clock::now() + kStale / 2; Clock::now() < end;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    if (read() != first) return true;
  }
  return false;
}

Json read_status(const fs::path& directory) {
  const fs::path status = find_run_file(directory, kStatusFile);
  if (fs::exists(status) && !seems_alive(directory)) {
    fail("the job in {} was killed, or is suspended on another host", directory.string());
  }
  if (fs::exists(status)) return read_json(status);
  const Json summary = read_json(find_run_file(directory, kSummaryFile));
  if (!summary.is_object()) {
    fail("no job with a scheduler is running in {}{}", directory.string(),
         is_claimed(directory) && fs::exists(log_folder(directory))
             ? " right now: it is starting, restarting or saving its model"
             : "");
  }
  const Json error = summary.value("error", Json());
  fail("the job in {} {}", directory.string(),
       error.is_string() ? "has failed: " + error.get<std::string>() : "has finished");
}

// Shorter pauses are part of any step.
constexpr double kNotablePause = 2;  // seconds

std::string pause_of(const Json& member) {
  const double still = member.value("still_seconds", 0.0);
  if (still < kNotablePause) return "";
  const Json& waits_for = member.at("waits_for");
  return fmt::format("; for {} {}", format_duration(Seconds(still)),
                     (waits_for.is_null() ? member.at("where") : waits_for).get<std::string>());
}

std::string holdup_of(const Json& member) {
  const double awaited = member.value("awaited_seconds", 0.0);
  if (awaited < kNotablePause || member.at("where").is_null()) return "";
  return fmt::format("Has waited {} for worker {} ({}), which is {}\n",
                     format_duration(Seconds(awaited)), to_line(member.at("rank")),
                     member.at("host").get<std::string>(), member.at("where").get<std::string>());
}

std::string row_of(const Json& member) {
  const auto text = [&](const char* field) { return member.at(field).get<std::string>(); };
  const std::string name = fmt::format(
      "{} {}", text("role"), member.at("rank").is_null() ? "?" : to_line(member.at("rank")));
  const double silent = member.at("silent_seconds");
  const std::string state = silent > 3 && text("state") != "done"
                                ? "silent " + format_duration(Seconds(silent))
                                : text("state");
  const std::string detail =
      member.contains("address")
          ? "listens on " + text("address")
          : fmt::format("step {}, {:.1f} samples/sec", member.at("step").get<std::uint64_t>(),
                        member.at("samples_per_sec").get<double>());
  return fmt::format("  {:<12} {:<20} {:<11} {}{}\n", name, text("host"), state, detail,
                     pause_of(member));
}

std::string row_of_table(const Json& table) {
  const auto count = [&](const char* field) { return table.at(field).get<std::uint64_t>(); };
  std::string row =
      fmt::format("  table {}: {} in {}", printable(table.at("name").get<std::string>()),
                  format_count(count("rows"), "row"), format_bytes(count("bytes")));
  if (count("waiting") > 0) row += fmt::format(", {} waiting for admission", count("waiting"));
  if (count("evictions") > 0) row += fmt::format(", {} evicted", count("evictions"));
  return row + "\n";
}

std::string render(const Json& status) {
  const auto text = [&](const char* field) { return status.at(field).get<std::string>(); };
  const auto count = [&](const char* field) { return status.at(field).get<std::uint64_t>(); };
  std::string page =
      fmt::format("{} and {}, scheduler at {}\n", format_count(count("workers"), "worker"),
                  format_count(count("servers"), "server"), text("scheduler"));
  const std::string age = format_duration(Seconds(status.at("seconds").get<double>()));
  if (text("phase") == "gathering") {
    page += fmt::format("Has waited {} for {}\n", age, text("missing"));
  } else {
    page += fmt::format("Is {} in {} mode after {}: step {}{}, {:.1f} samples/sec\n", text("phase"),
                        text("mode"), age, count("step"),
                        count("total_steps") > 0 ? fmt::format(" of {}", count("total_steps")) : "",
                        status.at("samples_per_sec").get<double>());
  }
  if (status.value("min_workers", 0) > 0) {
    page += fmt::format("Needs {}{}; has lost {}, and {} joined\n",
                        format_count(count("min_workers"), "worker"),
                        status.at("short_of_workers").get<bool>() ? ", and waits for more" : "",
                        count("workers_lost"), count("workers_joined"));
  }
  if (const auto backed_up = status.find("backed_up");
      backed_up != status.end() && backed_up->is_boolean()) {
    page +=
        fmt::format("Has {}, and has had {}\n",
                    backed_up->get<bool>() ? "a backup of every shard" : "a shard with no backup",
                    format_count(count("failovers"), "failover"));
  }
  if (status.value("stopping", false)) page += "Is stopping, after a last checkpoint\n";
  for (const Json& member : status.at("members")) page += holdup_of(member);
  for (const Json& member : status.at("members")) page += row_of(member);
  for (const Json& table : status.value("tables", Json::array())) page += row_of_table(table);
  return page;
}

// Only a file can be old. Its time is compared across hosts, so this is no more than a warning.
void warn_if_stale(const Json& status) {
  const Seconds now = std::chrono::system_clock::now().time_since_epoch();
  const Seconds age = now - Seconds(status.at("unix_time").get<double>());
  if (age > kStale)
    warn(fmt::format("this is {} old: the job may be suspended", format_duration(age)));
}

}  // namespace

int status_command(const std::vector<std::string>& arguments) {
  MemberConfig job = MemberConfig::from_environment();
  std::string scheduler;
  double timeout = 5;
  bool as_json = false;
  CommandLine flags(
      "paceline status",
      "paceline status [RUN_DIRECTORY] [OPTIONS]\nShows a running job's members, step and speed. "
      "By default it is the job of the DMLC variables, or the latest under runs/.");
  flags.text("--scheduler", scheduler, "HOST:PORT, to ask over the network");
  flags.secret(job.secret);
  flags.number("--timeout", timeout, {0.1, 1e6}, "seconds to wait for the answer (5)");
  flags.toggle("--json", as_json, "print one JSON object");
  std::vector<std::string> rest;
  flags.command(rest);
  // The directory may stand before the options or after them.
  const bool leads = !arguments.empty() && !arguments.front().starts_with('-');
  if (!flags.parse({arguments.begin() + (leads ? 1 : 0), arguments.end()})) return 0;
  if (leads) rest.push_back(arguments.front());
  if (rest.size() + (scheduler.empty() ? 0 : 1) > 1)
    fail<UsageError>("name one run directory, or one --scheduler");
  if (!scheduler.empty()) job.set_scheduler(scheduler);

  const bool asks = rest.empty() && !job.scheduler_host.empty();
  const Json status = asks ? ask_scheduler(job, Seconds(timeout))
                           : read_status(rest.empty() ? latest_run() : fs::path(rest.front()));
  try {
    const std::string page = render(status);
    if (!asks) warn_if_stale(status);
    write_output(as_json ? to_text(status, 2) : page);
  } catch (const Json::exception&) {
    fail("the job's status is damaged, or comes from another version of Paceline");
  }
  return 0;
}

}  // namespace paceline
