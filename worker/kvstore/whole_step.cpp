#include "worker/kvstore/whole_step.h"

#include "common/base/error.h"

namespace paceline {

double WholeStep::norm() const {
  if (!state_->decided) fail("a step's norm is known only once the ticket of its commit is done");
  return state_->norm;
}

void WholeStep::demand(bool waits) const {
  if (committed()) return;
  if (state_->commit) return state_->commit();
  if (waits) fail("a push cannot end before its step is committed.\n  Commit the step, then wait.");
}

}  // namespace paceline
