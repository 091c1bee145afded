#include "worker/kvstore/calls/job_reporter.h"

#include <utility>

namespace paceline {
namespace {

template <typename Report, typename Encoded>
void encode_samples(const Report& report, Encoded& out) {
  out.set_epoch(report.epoch);
  out.set_samples(report.samples);
  for (const Metric& metric : report.metrics) {
    wire::Metric& added = *out.add_metrics();
    added.set_name(metric.name);
    added.set_sum(metric.sum);
  }
}

}  // namespace

void JobReporter::describe(const RunDescription& description) {
  wire::ToScheduler message;
  wire::RunDescription& out = *message.mutable_barrier()->mutable_description();
  for (const Setting& setting : description.settings) {
    wire::Setting& added = *out.add_settings();
    added.set_name(setting.name);
    added.set_value(setting.value);
    added.set_local(setting.local);
  }
  for (const std::string& warning : description.warnings) out.add_warnings(warning);
  out.set_total_steps(description.total_steps);
  out.set_log_every(description.log_every);
  out.set_model_json(description.model_json);
  out.set_loader_only(description.loader_only);
  out.set_lazy_keys(description.lazy_keys);
  if (const auto& [period, wire_type, leased] = description.local_steps; period > 0) {
    out.mutable_local_steps()->set_period(period);
    out.mutable_local_steps()->set_wire_type(wire_type);
    out.mutable_local_steps()->set_leased(leased);
  }
  for (const auto& [name, text] : description.phrases) {
    wire::Setting& added = *out.add_phrases();
    added.set_name(name);
    added.set_value(text);
  }
  job_->ask(std::move(message));
}

void JobReporter::report(const StepReport& report) {
  wire::ToScheduler message;
  wire::StepReport& out = *message.mutable_step();
  encode_samples(report, out);
  out.set_step(report.step);
  out.set_seconds(report.duration.count());
  out.set_learning_rate(report.learning_rate);
  out.set_rate_dropped(report.rate_dropped);
  out.set_resident_bytes(report.resident_bytes);
  job_->tell(std::move(message));
  job_->accounts()->end_step(report.step, report.samples, report.duration);
  send_account_if_due();
}

void JobReporter::report(const EpochReport& report) {
  wire::ToScheduler message;
  wire::EpochReport& out = *message.mutable_epoch();
  out.set_epoch(report.epoch);
  out.set_seconds(report.duration.count());
  out.set_idle_seconds(report.idle.count());
  job_->tell(std::move(message));
}

void JobReporter::report(const ValidationReport& report) {
  wire::ToScheduler message;
  encode_samples(report, *message.mutable_validation());
  job_->tell(std::move(message));
}

void JobReporter::report(const InputReport& report) {
  wire::ToScheduler message;
  wire::InputReport& out = *message.mutable_input();
  out.set_activity(report.activity);
  out.set_fraction(report.fraction);
  for (const std::string& warning : report.warnings) out.add_warnings(warning);
  for (const SkippedSample& sample : report.skipped) {
    wire::SkippedSample& added = *out.add_skipped();
    added.set_place(sample.place);
    added.set_reason(sample.reason);
    added.set_samples(sample.samples);
  }
  out.set_most_skipped(report.most_skipped);
  out.set_limit_text(report.limit_text);
  for (const WorkerShare& share : report.shares) {
    wire::WorkerShare& added = *out.add_shares();
    added.set_rank(share.rank);
    added.set_samples(share.samples);
    added.set_capped(share.capped);
  }
  out.set_shares_from(report.shares_from);
  job_->tell(std::move(message));
}

void JobReporter::send_account() {
  wire::ToScheduler message;
  *message.mutable_account() = job_->accounts()->take();
  job_->tell(std::move(message));
}

}  // namespace paceline
