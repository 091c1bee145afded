#include "worker/kvstore/calls/job_connection.h"

#include <utility>

#include "common/base/error.h"
#include "worker/kvstore/kvstore.h"

namespace paceline {
namespace {

wire::ToMember::BodyCase answer_to(const wire::ToScheduler& question) {
  if (question.has_barrier()) return wire::ToMember::kRelease;
  if (question.has_arrival()) return wire::ToMember::kTerms;
  if (question.has_lease_request()) return wire::ToMember::kLease;
  if (question.has_permit_request()) return wire::ToMember::kPermit;
  if (question.has_checkpoint()) return wire::ToMember::kCheckpoint;
  invariant(question.has_model(), "the scheduler does not answer that message");
  return wire::ToMember::kModel;
}

wire::Activity::Call call_for(const wire::ToScheduler& question) {
  using Call = wire::Activity::Call;
  Call call;
  call.set_kind(question.has_barrier()          ? Call::BARRIER
                : question.has_arrival()        ? Call::REGROUP
                : question.has_permit_request() ? Call::PERMIT
                                                : Call::SCHEDULER);
  const wire::Barrier& barrier = question.barrier();
  if (barrier.has_declaration() || barrier.initialised()) call.set_name("init");
  if (barrier.has_description()) call.set_name("describe");
  return call;
}

}  // namespace

std::string explain(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    return explain(error);
  }
}

JobConnection::JobConnection(const StoreConfig& config)
    : type_(StoreType::choose(config.type, config.member)),
      alone_(config.member.scheduler_host.empty()),
      cluster_(join(config)),
      welcome_(status_.await_answer(wire::ToMember::kWelcome)) {
  accounts_->begin(static_cast<int>(welcome().workers()), welcome().servers_size(),
                   welcome().trace());
}

std::unique_ptr<Cluster> JobConnection::join(StoreConfig config) {
  validate(config.compression);
  if (alone_) return make_local_cluster(config, *this);
  // The one worker of a job uses its servers whatever the type, so that it gets a run directory.
  if (!type_.distributed) config.member.workers = 1;
  return join_cluster(config, type_, *this);
}

void JobConnection::connect(Pipeline& pipeline) {
  pipeline_ = &pipeline;
  try {
    cancel_if_failed();
    cluster_->connect(welcome_, pipeline, collectives_);
  } catch (...) {
    disconnect();
    throw;
  }
}

// The threads of each call on the other.
void JobConnection::disconnect() {
  pipeline_.load()->stop();
  cluster_.reset();
}

void JobConnection::tell(wire::ToScheduler message) {
  accounts_->activity().note_move();
  guarded([&] { cluster_->tell(std::move(message)); });
}

wire::ToMember JobConnection::ask(wire::ToScheduler message, Wait cause) {
  return guarded([&] {
    const auto waiting = accounts_->wait(cause);
    // A thread that waits for the other workers must not keep another from its lease, which they
    // may be waiting for. The callers of the other questions take turns by themselves.
    const wire::ToMember::BodyCase kind = answer_to(message);
    std::unique_lock meeting(meeting_, std::defer_lock);
    std::unique_lock leasing(leasing_, std::defer_lock);
    if (kind == wire::ToMember::kRelease || kind == wire::ToMember::kTerms) meeting.lock();
    if (kind == wire::ToMember::kLease) leasing.lock();
    const wire::Activity::Call call = call_for(message);
    const Activity::Question question(accounts_->activity(), call);
    cluster_->tell(std::move(message));
    return status_.await_answer(kind);
  });
}

wire::Release JobConnection::barrier(wire::Barrier contents) {
  wire::ToScheduler message;
  *message.mutable_barrier() = std::move(contents);
  return ask(std::move(message)).release();
}

std::optional<wire::ToScheduler> JobConnection::on_order(Packet<wire::ToMember> order) {
  // Parts of a checkpoint come only while the worker is in init, so there is a pipeline by then.
  if (order.header.checkpoint().has_states()) {
    States states{order.header.checkpoint().states(), std::move(order.payloads)};
    pipeline_.load()->restore_state(std::move(states), [this] {
      wire::ToScheduler message;
      message.mutable_checkpoint()->set_applied(true);
      cluster_->tell(std::move(message));
    });
    return std::nullopt;
  }
  std::optional<wire::ToScheduler> answer = status_.on_order(order.header);
  if (order.header.has_stop()) cancel_if_failed();
  return answer;
}

void JobConnection::on_failure(const std::exception_ptr& failure) {
  if (!status_.record_failure(failure)) return;
  cancel_if_failed();
  wire::ToScheduler message;
  message.mutable_failure()->set_cause(explain(failure));
  cluster_->tell(std::move(message));
}

bool JobConnection::cancel_if_failed() {
  const std::exception_ptr failure = status_.failure();
  Pipeline* pipeline = pipeline_;
  if (failure) collectives_.cancel(failure);
  if (failure) tables_.cancel(failure);
  if (failure && pipeline != nullptr) pipeline->cancel(failure);
  return failure != nullptr;
}

}  // namespace paceline
