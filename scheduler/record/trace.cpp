#include "scheduler/record/trace.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <span>

#include "common/base/json.h"
#include "common/files/atomic_file.h"
#include "common/protocol/accounting.h"

namespace paceline::verdict {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();

struct SpanStyle {
  int track;
  const char* name;
};

// By Span::Kind.
constexpr std::array<SpanStyle, wire::Span::Kind_ARRAYSIZE> kSpanStyles{
    {{1, "step"},
     {2, "input"},
     {2, "copies and reduction"},
     {2, "non-overlapped communication"},
     {2, "other workers"},
     {3, "communication"},
     {4, "serving"},
     {2, "checkpoint"}}};
constexpr std::array kTracks{"", "steps", "devices idle", "exchange", "server"};

std::string label(const char* what, std::size_t process, std::size_t thread, const Json& name) {
  return to_line(
      {{"ph", "M"}, {"name", what}, {"pid", process}, {"tid", thread}, {"args", {{"name", name}}}});
}

}  // namespace

Trace::Trace(int members, Time start)
    : budget_(span_budget(members)), start_(start), room_(2 * budget_ * members) {}

void Trace::enter(bool worker, int rank, const std::string& name) {
  current_.erase({worker, rank});
  if (end() < kNever) return;
  current_[{worker, rank}] = processes_.size();
  processes_.push_back({.name = name, .worker = worker, .offset = kNever});
}

void Trace::add(bool worker, int rank, const wire::Account& account, Time now) {
  const auto found = current_.find({worker, rank});
  if (found == current_.end() || !std::isnormal(account.clock())) return;
  Process& process = processes_[found->second];
  process.heard = (now - start_).count();
  process.offset = std::min(process.offset, process.heard - account.clock());
  for (const wire::Span& span : account.spans()) {
    if (room_ == 0 || process.spans.size() == budget_) return;
    const double end = span.begin() + span.seconds();
    if (!wire::Span::Kind_IsValid(span.kind()) || !std::isfinite(end)) continue;
    --room_;
    process.spans.push_back({span.kind(), span.begin(), end, span.number()});
  }
}

double Trace::end() const {
  double end = kNever;
  for (const Process& process : processes_) {
    if (process.spans.size() < budget_) continue;
    end = std::min(end, process.spans.back().end + process.offset);
  }
  return end;
}

bool Trace::complete() const {
  const double last = end();
  return std::ranges::all_of(
      current_, [&](const auto& entry) { return processes_[entry.second].heard > last; });
}

std::string Trace::events_of(const Process& process, std::size_t id, double end) {
  // Thread ids must differ between processes.
  const std::size_t threads = id * kTracks.size();
  std::string text = label("process_name", id, 0, process.name);
  for (std::size_t track = process.worker ? 1 : 4; track < (process.worker ? 4 : 5); ++track) {
    text += ",\n" + label("thread_name", id, threads + track, kTracks[track]);
  }
  std::vector<Span> spans = process.spans;
  std::ranges::stable_sort(spans, {}, [](const Span& span) {
    return std::pair(kSpanStyles[span.kind].track, span.begin);
  });
  const auto microseconds = [&](double time) {
    return std::llround(1e6 * std::clamp(time + process.offset, 0.0, std::min(end, 1e9)));
  };
  std::array<long long, kTracks.size()> reached{};
  for (std::size_t i = 0; i < spans.size(); ++i) {
    Span span = spans[i];
    const SpanStyle style = kSpanStyles[span.kind];
    // Calls overlap, and are drawn as one.
    while (span.kind == wire::Span::EXCHANGE && i + 1 < spans.size() &&
           spans[i + 1].kind == span.kind && spans[i + 1].begin <= span.end) {
      span.end = std::max(span.end, spans[++i].end);
    }
    // Slices that overlap only in part, if only by rounding, would be dropped.
    const long long from = std::max(microseconds(span.begin), reached[style.track]);
    const long long to = microseconds(span.end);
    if (to <= from) continue;
    reached[style.track] = to;
    text += fmt::format(
        ",\n"
        R"({{"ph":"X","name":"{}","pid":{},"tid":{},"ts":{},"dur":{}{}}})",
        style.name, id, threads + style.track, from, to - from,
        span.kind == wire::Span::STEP ? fmt::format(R"(,"args":{{"step":{}}})", span.number) : "");
  }
  return text;
}

void Trace::write(const std::filesystem::path& path) const {
  AtomicFile file(path);
  const auto write = [&](std::string_view text) { file.write(std::as_bytes(std::span(text))); };
  write("{\"displayTimeUnit\":\"ms\",\"traceEvents\":[\n");
  for (std::size_t i = 0; i < processes_.size(); ++i) {
    if (i > 0) write(",\n");
    write(events_of(processes_[i], i + 1, end()));
  }
  write("\n]}\n");
  file.commit();
}

}  // namespace paceline::verdict
