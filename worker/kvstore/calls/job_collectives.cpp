#include "worker/kvstore/calls/job_collectives.h"

#include <utility>

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/base/units.h"

namespace paceline {
namespace {

wire::Collective collective_named(const std::string& name, wire::Collective::Kind kind) {
  constexpr std::size_t kLongestName = 512;
  if (name.empty() || name.size() > kLongestName || !is_utf8(name)) {
    fail<UsageError>("an all-reduce or a broadcast needs a name of 1 to {} bytes of UTF-8",
                     kLongestName);
  }
  wire::Collective call;
  call.set_name(name);
  call.set_kind(kind);
  return call;
}

wire::Collective::Kind collective_kind(ReduceOp op) {
  if (op == ReduceOp::kSum) return wire::Collective::SUM;
  return op == ReduceOp::kMin ? wire::Collective::MIN : wire::Collective::MAX;
}

}  // namespace

Ticket JobCollectives::all_reduce(const std::string& name, std::span<std::byte> values, bool floats,
                                  const AllReduceOptions& options) {
  wire::Collective call = collective_named(name, collective_kind(options.op));
  call.set_floats(floats);
  call.set_partial(options.partial);
  if (values.size() > kMostOpeningBytes) {
    fail<UsageError>("{} has {} values; the limit is {}.\n  Exchange larger arrays as keys.",
                     name_of(call), values.size() / sizeof(double),
                     kMostOpeningBytes / sizeof(double));
  }
  return start(std::move(call), values);
}

Ticket JobCollectives::broadcast(const std::string& name, std::span<std::byte> buffer, int root) {
  wire::Collective call = collective_named(name, wire::Collective::BROADCAST);
  if (root < 0 || root >= membership_->members()) {
    fail<UsageError>("{} cannot have root {} among {}", name_of(call), root,
                     format_count(membership_->members(), "worker"));
  }
  call.set_root(root);
  call.set_from_root(root == membership_->place());
  return start(std::move(call), buffer);
}

Ticket JobCollectives::start(wire::Collective call, std::span<std::byte> buffer) {
  membership_->require_entered("takes part in an all-reduce or a broadcast");
  if (membership_->members() == 1) return Ticket();
  membership_->note_shared_call();
  return job_->collectives().start(std::move(call), buffer);
}

}  // namespace paceline
