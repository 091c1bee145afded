// Which samples a worker takes, as the trainer works that out. Python counts the epochs itself.

#include <pybind11/functional.h>

#include <tuple>

#include "common/files/host_resources.h"
#include "python/native/bindings.h"
#include "worker/kvstore/position/balancer.h"
#include "worker/kvstore/position/batch_assigner.h"
#include "worker/kvstore/position/step_clock.h"

namespace paceline::python {
namespace {

using RangePairs = std::vector<std::pair<std::uint64_t, std::uint64_t>>;
using PositionTuple = std::tuple<std::uint64_t, std::uint64_t, RangePairs>;

RangePairs pairs_of(const Ranges& ranges) {
  RangePairs pairs;
  for (const Range& range : ranges) pairs.emplace_back(range.begin, range.end);
  return pairs;
}

PositionTuple tuple_of(const Position& position) {
  return {position.step, position.cursor, pairs_of(position.owed)};
}

Position position_of(const PositionTuple& tuple, const StepPlan& plan) {
  const auto& [step, cursor, owed] = tuple;
  if (plan.samples == 0 || plan.batch == 0 || cursor > plan.samples) {
    fail("an epoch of {} samples in batches of {} has no position {}", plan.samples, plan.batch,
         cursor);
  }
  Position position{.step = step, .cursor = cursor};
  for (const auto& [begin, end] : owed) {
    if (begin >= end || end > cursor ||
        (!position.owed.empty() && position.owed.back().end > begin))
      fail("position {} cannot owe the samples from {} up to {}", cursor, begin, end);
    position.owed.push_back({begin, end});
  }
  return position;
}

Terms terms_from(py::handle object) {
  Terms terms{.generation = object.attr("generation").cast<std::uint64_t>(),
              .step = object.attr("step").cast<std::uint64_t>(),
              .members = object.attr("members").cast<int>(),
              .place = object.attr("place").cast<int>(),
              .members_before = object.attr("members_before").cast<int>(),
              .next_lease = object.attr("next_lease").cast<std::uint64_t>(),
              .open_leases = object.attr("open_leases").cast<std::vector<std::uint64_t>>()};
  for (const py::handle debt : object.attr("lost")) {
    terms.lost.push_back({.place = debt.attr("place").cast<int>(),
                          .first_step = debt.attr("first_step").cast<std::uint64_t>()});
  }
  return terms;
}

struct StoreBalancer {
  StoreBalancer(std::shared_ptr<Session> store, std::uint64_t lead, std::uint64_t least,
                Balancer::StartSum start_sum)
      : session(std::move(store)),
        balancer(session->info().rank(), lead, {.least = least}, std::move(start_sum)),
        clock(session->store().accounts()) {}

  // `step` is the job's, and the other two count batches.
  void end_step(std::uint64_t step, std::uint64_t first, std::uint64_t last) {
    balancer.time(first, last, clock.lap());
    const InputReport report{.shares = balancer.take_news(last), .shares_from = step};
    if (report.shares.empty()) return;
    KVStore& store = session->store();
    without_gil([&] { store.report(report); });
  }

  std::shared_ptr<Session> session;
  Balancer balancer;
  StepClock clock;
};

struct EpochAssigner {
  StepPlan plan;
  BatchAssigner assigner;
};

EpochAssigner make_assigner(std::uint64_t samples, std::uint64_t batch, const PositionTuple& start,
                            BatchAssigner::Lease lease, std::uint64_t regroup_every,
                            StoreBalancer* balancer) {
  const StepPlan plan{.samples = samples, .batch = batch, .end_epoch = 1};
  if (balancer != nullptr) return {plan, {plan, position_of(start, plan), balancer->balancer}};
  return {plan, BatchAssigner(plan, position_of(start, plan), std::move(lease), regroup_every)};
}

py::object next_assignment(EpochAssigner& self) {
  const std::optional<Assignment> next = self.assigner.next();
  if (!next) return py::none();
  return py::make_tuple(next->batch.step, pairs_of(next->batch.positions), pairs_of(next->share));
}

}  // namespace

void bind_position(py::module_& module) {
  module.def("host_memory", [] {
    return std::tuple(peak_resident_bytes(), resident_bytes(), available_memory());
  });
  py::class_<StoreBalancer>(module, "Balancer", py::module_local())
      .def(py::init<std::shared_ptr<Session>, std::uint64_t, std::uint64_t, Balancer::StartSum>())
      .def("set_most",
           [](StoreBalancer& self, std::uint64_t most) { self.balancer.set_most(most); })
      .def("restart_clock", [](StoreBalancer& self) { self.clock.lap(); })
      .def("end_step", &StoreBalancer::end_step);

  using Self = EpochAssigner;
  py::class_<Self>(module, "BatchAssigner", py::module_local())
      .def(py::init(&make_assigner), py::keep_alive<1, 7>())
      .def_property_readonly("anchor",
                             [](const Self& self) { return tuple_of(self.assigner.anchor()); })
      .def_property_readonly("position",
                             [](const Self& self) { return tuple_of(self.assigner.position()); })
      .def_property_readonly(
          "steps_left",
          [](const Self& self) { return self.assigner.position().steps_left_in_epoch(self.plan); })
      .def("before", [](const Self& self,
                        std::uint64_t step) { return tuple_of(self.assigner.before(step)); })
      .def("next", &next_assignment)
      .def("on_regroup",
           [](Self& self, py::handle terms) { return self.assigner.on_regroup(terms_from(terms)); })
      .def("rewind", [](Self& self) { self.assigner.rewind(); });
}

}  // namespace paceline::python
