#include "worker/train/loop/balancing.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "worker/train/input/feed.h"

namespace paceline {
namespace {

ShareLimits limits_of(const Flags& flags, const Settings& settings, const Graph& graph) {
  const bool has_batch_norm =
      std::ranges::any_of(graph.parameters(), is_running_statistic, &Parameter::kind);
  const auto devices = static_cast<std::uint64_t>(flags.devices());
  return {.least = devices * (has_batch_norm ? 2 : 1),
          .most = static_cast<std::uint64_t>(settings.most_batch),
          .grain = devices};
}

Balancer::StartSum sums_through(KVStore& store) {
  return [&store](std::vector<double> own) -> Balancer::Sums {
    const auto values = std::make_shared<std::vector<double>>(std::move(own));
    return [values, ticket = store.all_reduce("the workers' times", *values)] {
      ticket.wait();
      return *values;
    };
  };
}

}  // namespace

Balancing::Balancing(const Flags& flags, const Settings& settings, const Graph& graph,
                     KVStore& store)
    : settings_(&settings),
      store_(&store),
      balancer_(store.rank(), Feed::kDepth, limits_of(flags, settings, graph), sums_through(store)),
      clock_(store.accounts()) {}

void Balancing::start() {
  // A job that is short of workers takes several passes a step in any case.
  const auto at_once = static_cast<std::uint64_t>(settings_->batch) * store_->members();
  const std::uint64_t passes = (settings_->plan.batch + at_once - 1) / at_once;
  balancer_.set_most(passes * settings_->most_batch);
  clock_.lap();
}

void Balancing::end_step(std::uint64_t step) {
  balancer_.time(step, step, clock_.lap());
  if (std::vector<WorkerShare> shares = balancer_.take_news(step); !shares.empty()) {
    store_->report(InputReport{.shares = std::move(shares), .shares_from = step});
  }
}

}  // namespace paceline
