#include "worker/kvstore/calls/job_collectives.h"

#include <limits>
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

Ticket JobCollectives::all_reduce_rows(const std::string& name, std::span<const std::uint64_t> ids,
                                       std::span<const float> values, std::size_t width,
                                       std::shared_ptr<Rows> sum, bool mean) {
  wire::Collective call = collective_named(name, wire::Collective::ROW_SUM);
  if (width == 0 || width > std::numeric_limits<std::uint32_t>::max()) {
    fail<UsageError>("{} cannot have rows of width {}", name_of(call), width);
  }
  if (values.size() != ids.size() * width) {
    fail<UsageError>("{} has {} for {} of width {}", name_of(call),
                     format_count(values.size(), "value"), format_count(ids.size(), "row"), width);
  }
  if (!sum) fail<UsageError>("{} has nowhere to put its sum", name_of(call));
  call.mutable_rows()->set_width(static_cast<std::uint32_t>(width));
  call.mutable_rows()->set_mean(mean);
  Rows own = coalesce(ids, values, width);
  if (!meets_others()) {
    *sum = std::move(own);
    return Ticket();
  }
  return job_->collectives().start(
      std::move(call), RowsToSum{std::make_shared<const Rows>(std::move(own)), std::move(sum)});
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

bool JobCollectives::meets_others() {
  membership_->require_entered("takes part in an all-reduce or a broadcast");
  if (membership_->members() == 1) return false;
  membership_->note_shared_call();
  return true;
}

Ticket JobCollectives::start(wire::Collective call, std::span<std::byte> buffer) {
  return meets_others() ? job_->collectives().start(std::move(call), buffer) : Ticket();
}

}  // namespace paceline
