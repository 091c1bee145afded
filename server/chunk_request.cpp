#include "server/chunk_request.h"

#include <algorithm>
#include <array>
#include <vector>

#include "common/base/error.h"
#include "common/protocol/wire_conversion.h"
#include "common/tensor/stored_chunk.h"
#include "common/tensor/update_kernels.h"

namespace paceline {
namespace {

using Pushes = std::span<const ChunkRequest* const>;

// The pushed values as float32: in place if they are that already, otherwise in `spare`.
std::span<const float> values_of(const ChunkRequest& push, std::string_view key,
                                 std::span<float> spare) {
  const RequestTerms& terms = *push.terms;
  if (!terms.shared_source && terms.coding != Coding::kFloat32) {
    decode(push.pushed.values, terms.coding, terms.threshold, spare);
    return spare;
  }
  const std::span<const float> values = load_chunk(push.pushed.values, terms.source_type, spare);
  if (terms.coding == Coding::kFloat32 || terms.coding == coding_of(terms.source_type)) {
    return values;
  }
  if (!round_to(values, static_cast<DType>(terms.coding), spare) &&
      !terms.optimizer.skips_overflow) {
    require_fit(
        load_chunk(push.pushed.values, terms.source_type, spare),
        fmt::format("worker {}'s gradient for key '{}' in step {}", terms.worker, key, terms.step));
  }
  return spare;
}

bool needs_decoding(const ChunkRequest* push) {
  return push->terms->coding != Coding::kFloat32 || push->terms->source_type != DType::kFloat32;
}

[[noreturn]] void fail_nonfinite(Pushes pushes, std::string_view key, std::span<float> spare) {
  for (const ChunkRequest* push : pushes) {
    if (!all_finite(values_of(*push, key, spare))) {
      throw Error(nonfinite_gradient_message(push->terms->worker, key, push->terms->step));
    }
  }
  fail("the sum of the gradients for key '{}' overflows in step {}, and was not applied.", key,
       pushes.front()->terms->step);
}

// Returns whether the result is finite. `pushes` is not empty, and all have weight.
bool add_up(Pushes pushes, std::string_view key, std::span<float> gradient,
            std::span<float> spare) {
  const RequestTerms& first = *pushes.front()->terms;
  double total_weight = 0;
  for (const ChunkRequest* push : pushes) total_weight += push->terms->weight;
  const auto term_of = [&](const ChunkRequest& push) -> Term {
    const double weight = first.coding == Coding::kTwoBit ? 1 : push.terms->weight;
    const double share = first.mean ? weight / total_weight : weight;
    return {values_of(push, key, spare).data(),
            static_cast<float>(share * first.optimizer.rescale * push.damping)};
  };
  if (std::ranges::none_of(pushes, needs_decoding)) {
    std::vector<Term> terms;
    terms.reserve(pushes.size());
    for (const ChunkRequest* push : pushes) terms.push_back(term_of(*push));
    return weighted_sum(terms, gradient);
  }
  // One at a time, so that all are decoded into the same cached array. The sum rounds as above.
  bool finite = weighted_sum(std::array{term_of(*pushes.front())}, gradient);
  for (const ChunkRequest* push : pushes.subspan(1)) {
    finite = weighted_sum(std::array{Term{gradient.data(), 1}, term_of(*push)}, gradient);
  }
  return finite;
}

}  // namespace

Combined combine(Pushes pushes, std::string_view key, std::span<float> gradient,
                 std::span<float> spare) {
  const RequestTerms& first = *pushes.front()->terms;
  std::vector<const ChunkRequest*> weighty;
  weighty.reserve(pushes.size());
  for (const ChunkRequest* push : pushes) {
    require_agreement(first, *push->terms, key);
    if (push->terms->weight > 0) weighty.push_back(push);
  }
  if (weighty.empty()) return {};
  if (add_up(weighty, key, gradient, spare) || first.optimizer.rule == UpdateRule::kAssign) {
    return {true};
  }
  if (!first.optimizer.skips_overflow) fail_nonfinite(weighty, key, spare);
  std::erase_if(
      weighty, [&](const ChunkRequest* push) { return !all_finite(values_of(*push, key, spare)); });
  return {!weighty.empty() && add_up(weighty, key, gradient, spare), true};
}

}  // namespace paceline
