#include "common/protocol/request_terms.h"

#include <cmath>

#include "common/base/error.h"
#include "common/program/member_config.h"
#include "common/protocol/wire_conversion.h"
#include "proto/exchange.pb.h"

namespace paceline {
namespace {

static_assert(static_cast<int>(Coding::kTwoBit) == wire::TWO_BIT);
static_assert(static_cast<int>(KeyArray::kUpdates) == wire::Request::UPDATES);
static_assert(static_cast<int>(Phase::kDiscard) == wire::Request::DISCARD);

void check_phase(const wire::Request& request, bool pushes) {
  if (!wire::Request::Phase_IsValid(request.phase())) fail("unknown phase of a step");
  const auto phase = static_cast<Phase>(request.phase());
  if ((phase != Phase::kAtOnce && !pushes) ||
      (phase == Phase::kHold && request.kind() != wire::Request::PUSH) ||
      (ends_hold(phase) && request.weight() > 0)) {
    fail("a request that does not fit its phase of a step");
  }
  if (!std::isfinite(request.factor())) fail("a factor of {}", request.factor());
}

std::string describe_phase(const RequestTerms& terms) {
  if (terms.phase == Phase::kAtOnce) return "asks for an update at once";
  if (terms.phase == Phase::kHold) return "asks to wait for the whole step";
  if (terms.phase == Phase::kDiscard) return "skips the step";
  return fmt::format("scales the step's gradients by {}", terms.factor);
}

void check_codings(const wire::Request& request) {
  const wire::Coding source = request.source().type();
  const wire::Coding target = request.target().type();
  for (const wire::Coding coding : {request.coding(), request.reply_coding(), source, target}) {
    if (!wire::Coding_IsValid(coding)) fail("unknown coding {}", static_cast<int>(coding));
    if (has_blocks(static_cast<Coding>(coding))) fail("int8 and int4 are only for local steps");
  }
  if (request.reply_coding() == wire::TWO_BIT) fail("a reply cannot be 2bit");
  if (source == wire::TWO_BIT || target == wire::TWO_BIT) {
    fail("2bit values cannot lie in shared memory");
  }
  if (request.kind() == wire::Request::INIT &&
      (request.coding() != wire::FLOAT32 || source != wire::FLOAT32)) {
    fail("initial values must be float32");
  }
  if (request.coding() != wire::TWO_BIT) return;
  if (!std::isfinite(request.threshold()) || request.threshold() <= 0) {
    fail("a threshold of {}", request.threshold());
  }
}

}  // namespace

RequestTerms read_terms(const wire::Request& request, int worker) {
  const auto kind = request.kind();
  if (!wire::Request::Kind_IsValid(kind)) fail("unknown request {}", static_cast<int>(kind));
  if (!std::isfinite(request.weight()) || request.weight() < 0) {
    fail("a weight of {}", request.weight());
  }
  if (!wire::Request::Array_IsValid(request.array())) fail("unknown array of a key");
  if (request.stands_in_for() >= kMaxWorkers) {
    fail("it stands in for {} workers", request.stands_in_for());
  }
  check_codings(request);
  const bool pushes = kind == wire::Request::PUSH || kind == wire::Request::PUSH_PULL;
  if (pushes && request.array() != wire::Request::VALUES) fail("only values can be pushed");
  if (pushes && request.optimizer().rule() == wire::Optimizer::OUTER_STEP) {
    fail("the outer step is only for local steps");
  }
  check_phase(request, pushes);
  return {.worker = worker,
          .contributors = 1 + static_cast<int>(request.stands_in_for()),
          .priority = request.priority(),
          .step = request.step(),
          .initialises = kind == wire::Request::INIT && request.weight() > 0,
          .pushes = pushes,
          .pulls = kind == wire::Request::PULL || kind == wire::Request::PUSH_PULL,
          .array = static_cast<KeyArray>(request.array()),
          .mean = request.mean(),
          .weight = request.weight(),
          .optimizer = from_wire(request.optimizer()),
          .coding = static_cast<Coding>(request.coding()),
          .threshold = request.coding() == wire::TWO_BIT ? request.threshold() : 0,
          .reply_type = static_cast<DType>(request.reply_coding()),
          .shared_source = request.has_source(),
          .source_type = static_cast<DType>(request.source().type()),
          .target_type = static_cast<DType>(request.target().type()),
          .per_worker = request.per_worker(),
          .phase = static_cast<Phase>(request.phase()),
          .factor = request.factor()};
}

float* locate(const wire::SharedAddress& address, std::uint64_t elements,
              std::span<const std::span<std::byte>> segments) {
  if (address.segment() >= segments.size()) fail("unknown shared segment {}", address.segment());
  const std::span<std::byte> segment = segments[address.segment()];
  if (address.offset() % alignof(float) != 0 || address.offset() > segment.size() ||
      elements > (segment.size() - address.offset()) / sizeof(float)) {
    fail("offset {} does not fit shared segment {}", address.offset(), address.segment());
  }
  return reinterpret_cast<float*>(segment.data() + address.offset());
}

void require_agreement(const RequestTerms& first, const RequestTerms& other, std::string_view key) {
  if (first.phase != other.phase || first.factor != other.factor) {
    fail(
        "workers disagree on how to clip or skip step {}, at key '{}'.\n  Worker {} {}, but worker "
        "{} {}.\n  All must have the same limit on the norm, the same loss scale, and the same "
        "keys "
        "in a step.",
        first.step, key, first.worker, describe_phase(first), other.worker, describe_phase(other));
  }
  if (first.optimizer != other.optimizer || first.mean != other.mean ||
      first.per_worker != other.per_worker) {
    const auto text = [](const RequestTerms& terms) {
      return fmt::format("worker {} asks for the {} with {}", terms.worker,
                         terms.mean         ? "mean"
                         : terms.per_worker ? "sum per worker"
                                            : "sum",
                         describe(terms.optimizer));
    };
    fail("workers disagree on how to update key '{}' in step {}.\n  {}, but\n  {}.", key,
         first.step, text(first), text(other));
  }
  if (first.coding != other.coding || first.threshold != other.threshold ||
      first.reply_type != other.reply_type) {
    const auto text = [](const RequestTerms& terms) {
      return fmt::format(
          "worker {} sends {}{} and asks for {}", terms.worker, name_of(terms.coding),
          terms.coding == Coding::kTwoBit ? fmt::format(" (threshold {})", terms.threshold) : "",
          name_of(terms.reply_type));
    };
    fail("workers disagree on the wire type of key '{}' in step {}.\n  {}, but\n  {}.", key,
         first.step, text(first), text(other));
  }
}

std::string missing_push_message(std::uint32_t worker, std::string_view key, std::uint64_t number) {
  return fmt::format(
      "worker {} has finished, but others still wait for its push number {} of key '{}'.\n  In "
      "sync mode every worker must push a key equally often.",
      worker, number, key);
}

}  // namespace paceline
