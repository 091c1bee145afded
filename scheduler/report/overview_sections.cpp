// The top of a run's page: which run it is, its verdict and its main figures.

#include <fmt/chrono.h>

#include <algorithm>
#include <cmath>
#include <ctime>

#include "scheduler/report/figures.h"
#include "scheduler/report/sections.h"

namespace paceline::report {
namespace {

using State = RunRecord::State;

constexpr std::size_t kMostItems = 8;

std::string start_time(const RunRecord& run) {
  if (!(run.began > 0 && run.began < 1e11)) return "";
  return fmt::format("{:%Y-%m-%d %H:%M} UTC", fmt::gmtime(static_cast<std::time_t>(run.began)));
}

Html panel(const char* colour, const Html& kicker, const Html& headline, const Html& body,
           const Html& advice = {}) {
  return html(
      "<div class=\"finding {}{}\"><div><p class=\"kicker\">{}</p><h2>{}</h2>{}</div>{}</div>\n",
      {colour, advice.empty() ? "" : " advised", kicker, headline, body, advice});
}

// Sets what stands between backticks as code.
Html with_code(std::string_view text) {
  Html shown;
  for (text = text.substr(0, Html::kLongestText);;) {
    const std::size_t open = text.find('`');
    const std::size_t close = open == text.npos ? open : text.find('`', open + 1);
    if (close == text.npos) return shown += text;
    shown +=
        html("{}<code>{}</code>", {text.substr(0, open), text.substr(open + 1, close - open - 1)});
    text.remove_prefix(close + 1);
  }
}

// The speed now in grey, and what a remedy adds in green. `most` fills the bar.
Html gain(double now, double expected, double most) {
  if (!(now > 0 && expected > now)) return {};
  return html(
      R"(<div class="gain" title="from {} to {} a second"><span class="bar">)"
      R"(<i class="plain" style="width:{}"></i><i class="good" style="width:{}"></i></span>)"
      R"(<b>+{}</b></div>)",
      {rounded(now), rounded(expected), css_percent(now / most),
       css_percent((expected - now) / most), percent(expected / now - 1)});
}

double highest_expected_rate(const VerdictText& verdict) {
  double most = 0;
  for (const Finding& finding : verdict.findings) {
    for (const Finding::Remedy& remedy : finding.remedies)
      most = std::max(most, remedy.expected_rate);
  }
  return most;
}

Html finding_panel(const VerdictText& verdict, const Finding& finding, bool first) {
  Html remedies;
  for (std::size_t i = 0; i < std::min(finding.remedies.size(), kMostItems); ++i) {
    const Finding::Remedy& remedy = finding.remedies[i];
    remedies += html("<li>{}{}</li>",
                     {with_code(remedy.text),
                      gain(verdict.rate, remedy.expected_rate, highest_expected_rate(verdict))});
  }
  const std::size_t cause = find_label(finding.cause);
  const bool known = cause < kBottlenecks.size();
  return panel(
      known ? kBottlenecks[cause].name : "plain",
      html("{} · {}",
           {first ? "Verdict" : "Also", known ? kBottlenecks[cause].limit : finding.cause}),
      finding.headline, html("<p>{}</p>", {with_code(finding.evidence)}),
      remedies.empty()
          ? Html()
          : html("<div><p class=\"kicker\">What to change</p><ul>{}</ul></div>", {remedies}));
}

Html ending_panel(const RunRecord& run) {
  const std::string when =
      run.steps > 0 ? "after " + counted(run.steps, "step") : "before any step";
  if (run.state == State::kFailed) {
    return panel("bad", "Failed", "The run failed " + when + ".",
                 html("<pre>{}</pre>", {run.error}));
  }
  if (run.state == State::kStopped) {
    return panel("plain", "Stopped", "The run was stopped " + when + ".",
                 html("<pre>{}</pre>", {run.error}));
  }
  if (run.state != State::kCrashed) return {};
  return panel("bad", "Crashed", "The run stopped without a summary.",
               html("<p>It was killed {}, or its host went down.</p>", {when}));
}

const char* reason_for_no_verdict(const RunRecord& run) {
  if (run.state == State::kRunning) return "The first one comes within a minute of the first step.";
  if (std::isnan(run.began)) {
    return "This run's files hold no account of its time. Those of older releases never do.";
  }
  return "The run ended before enough of its steps were timed.";
}

Html tile(const Html& name, const std::string& figure, const std::string& detail) {
  if (figure.empty()) return {};
  return html("<div><dt>{}</dt><dd>{}<small>{}</small></dd></div>", {name, figure, detail});
}

}  // namespace

std::string run_name(const RunRecord& run) {
  std::error_code ignored;
  std::filesystem::path path = std::filesystem::absolute(run.directory, ignored).lexically_normal();
  if (!path.has_filename()) path = path.parent_path();
  return path.has_filename() ? path.filename().string() : run.directory.string();
}

std::string network_name(const RunRecord& run) {
  const std::string network = run.setting("network");
  return network.substr(0, network.find(','));
}

const char* state_name(State state) {
  constexpr std::array kNames{"running", "crashed", "stopped", "failed", "finished"};
  return kNames.at(static_cast<std::size_t>(state));
}

Html heading(const RunRecord& run) {
  const bool alone = run.servers == 0;
  Html facts;
  for (const std::string& fact :
       {network_name(run), counted(run.workers, "worker") + (alone ? " on its own" : ""),
        alone ? "" : counted(run.servers, "server"),
        run.local_steps > 0 ? counted(run.local_steps, "local step")
        : alone             ? ""
                            : run.mode,
        start_time(run)}) {
    if (!fact.empty()) facts += html("{}<span>{}</span>", {facts.empty() ? "" : " · ", fact});
  }
  const char* colour = run.state == State::kFinished  ? "good"
                       : run.state == State::kRunning ? "first"
                       : run.state == State::kStopped ? "plain"
                                                      : "bad";
  return html(
      "<header><p class=\"kicker\">Paceline run</p><div><h1>{}</h1>"
      "<span class=\"tag {}\">{}</span>{}</div><p>{}</p></header>\n",
      {run_name(run), colour, state_name(run.state),
       run.paced ? html("<span class=\"tag read\">paced devices</span>") : Html(), facts});
}

Html verdict_section(const RunRecord& run) {
  const VerdictText& verdict = run.verdict;
  Html panels = ending_panel(run);
  for (std::size_t i = 0; i < std::min(verdict.findings.size(), kMostItems); ++i) {
    panels += finding_panel(verdict, verdict.findings[i], i == 0);
  }
  if (panels.empty()) {
    panels =
        panel("plain", "Verdict",
              run.state == State::kRunning ? "There is no verdict yet." : "There is no verdict.",
              html("<p>{}</p>", {reason_for_no_verdict(run)}));
  }
  Html notes;
  for (std::size_t i = 0; i < std::min(verdict.notes.size(), kMostItems); ++i) {
    notes += with_code(verdict.notes[i] + " ");
  }
  if (run.paced) {
    notes += "Paced devices compute nothing, and take as long as devices of a stated speed would.";
  }
  return html("<section class=\"verdict\">{}{}</section>\n",
              {panels, notes.empty() ? Html() : note(notes)});
}

Html headline_figures(const RunRecord& run) {
  if (!(run.steps > 0)) return {};
  const char* paced = run.paced ? ", paced" : "";
  const bool unfinished = run.state != State::kFinished && run.total_steps > 0;
  Html tiles = tile("Throughput", run.samples_per_second > 0 ? rounded(run.samples_per_second) : "",
                    std::string("samples/s") + paced);
  tiles += tile("Step time", time_text(run.step_seconds), std::string("mean") + paced);
  tiles += tile("Steps", whole(run.steps),
                unfinished        ? "of " + whole(run.total_steps)
                : run.samples > 0 ? counted(run.samples, "sample")
                                  : "");
  tiles += tile("Duration", time_text(run.seconds),
                run.restarts > 0 ? counted(run.restarts, "restart") : "");
  const std::string loss = rounded(curve(run.validation, "loss").last());
  tiles += tile("Validation accuracy", percent(curve(run.validation, "accuracy").last(), 2),
                loss.empty() ? "" : "loss " + loss);
  tiles +=
      tile("Staleness", run.mode == "async" ? rounded(run.mean_staleness) : "", "updates, mean");
  return html("<dl class=\"tiles\">{}</dl>\n", {tiles});
}

}  // namespace paceline::report
