#include "worker/kvstore/staging/open_steps.h"

#include <algorithm>

#include "common/base/error.h"
#include "worker/kvstore/requests.h"

namespace paceline {
namespace {

// Under kAssign an overflow is only a value, and there is no update to skip.
bool may_be_skipped(const KeyCall& call) {
  const Optimizer& optimizer = call.request.optimizer;
  return call.request.pushes() && optimizer.skips_overflow && optimizer.rule != UpdateRule::kAssign;
}

}  // namespace

OpenSteps::Admission OpenSteps::admit(std::span<const KeyCall> calls,
                                      const std::optional<WholeStep>& named) {
  Admission admission{.step = named, .joins = named || std::ranges::any_of(calls, may_be_skipped)};
  if (!admission.joins && keys_.empty()) return admission;
  if (named) claim(*named);
  bool meets_own = false;
  bool ends_own = false;
  for (const KeyCall& call : calls) {
    const auto use = keys_.find(call.key->number);
    if (use == keys_.end()) continue;
    if (use->second.step != own_) {
      fail(
          "key '{}' has been pushed in a step that is not committed yet.\n  Commit that step "
          "before any other call on the key.",
          call.key->name);
    }
    meets_own = true;
    // A later call on the key would otherwise wait for room, which only the commit makes.
    ends_own = ends_own || call.request.kind != wire::Request::PULL ||
               use->second.calls + 1 >= kMostCallsPerKey;
  }
  if (ends_own) {
    admission.ended = own_;
    close(admission.ended.value());
  }
  if (named) {
    if (std::ranges::count(named_, *named) == 0) named_.push_back(*named);
  } else if (admission.joins || (meets_own && own_)) {
    if (!own_) {
      WholeStep::State& state = own_.emplace().state();
      state.commit = [commit = commit_own_, &state] { commit(state); };
    }
    admission.step = own_;
  }
  if (!admission.step) return admission;
  for (const KeyCall& call : calls) {
    ++keys_.try_emplace(call.key->number, Use{*admission.step}).first->second.calls;
  }
  return admission;
}

void OpenSteps::claim(const WholeStep& step) const {
  const void* store = nullptr;
  if (!step.state().store.compare_exchange_strong(store, this) && store != this) {
    fail("the step belongs to another store");
  }
  if (step.committed()) fail("the step has been committed already.\n  Make a new one.");
}

void OpenSteps::close(const WholeStep& step) {
  std::erase_if(keys_, [&](const auto& each) { return each.second.step == step; });
  std::erase(named_, step);
  if (own_ == step) own_.reset();
}

}  // namespace paceline
