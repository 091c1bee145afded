// The calls by which a loop regroups, takes checkpoints and stops.

#include "python/native/bindings.h"

namespace paceline::python {
namespace {

py::dict fields_of(const Terms& terms) {
  py::list lost;
  for (const Debt& debt : terms.lost) {
    lost.append(py::make_tuple(debt.rank, debt.place, debt.first_step));
  }
  py::dict fields;
  fields["generation"] = terms.generation;
  fields["step"] = terms.step;
  fields["members"] = terms.members;
  fields["place"] = terms.place;
  fields["members_before"] = terms.members_before;
  fields["lost"] = lost;
  fields["joined"] = terms.joined;
  fields["state"] = terms.state;
  fields["checkpoint"] = terms.checkpoint;
  fields["stop"] = terms.stop;
  fields["repeat_validation"] = terms.repeat_validation;
  fields["next_lease"] = terms.next_lease;
  fields["open_leases"] = terms.open_leases;
  return fields;
}

}  // namespace

void bind_recovery(StoreClass& store) {
  bind_blocking(store, "begin_step", &KVStore::begin_step);
  store.def("regroup", [](Session& self, std::uint64_t step, const std::string& state) {
    return fields_of(self.run([=](KVStore& kv) { return kv.regroup(step, state); }, "regroup"));
  });
  bind_fact<&KVStore::members>(store, "members");
  bind_fact<&KVStore::place>(store, "place");
  bind_fact<&KVStore::planned_workers>(store, "planned_workers");
  bind_fact<&KVStore::min_workers>(store, "min_workers");
  bind_fact<&KVStore::joined_late>(store, "joined_late");

  bind_blocking(store, "lease", &KVStore::lease);
  bind_blocking(store, "lease_below", &KVStore::lease_below);
  store.def("start_leases",
            [](const Session& self, std::uint64_t next, const std::vector<std::uint64_t>& open) {
              self.store().start_leases(next, open);
            });
  store.def("set_max_staleness", [](const Session& self, std::uint64_t updates) {
    self.store().set_max_staleness(updates);
  });

  bind_fact<&KVStore::checkpoints>(store, "checkpoints");
  bind_fact<&KVStore::checkpoint_steps>(store, "checkpoint_steps");
  bind_blocking(store, "checkpoint", &KVStore::checkpoint);
  store.def_property_readonly("resumed", [](const Session& self) -> py::object {
    const std::optional<Resumed> resumed = self.facts().resumed();
    if (!resumed) return py::none();
    return py::make_tuple(resumed->step, resumed->program_state);
  });
  store.def("request_stop",
            [](const Session& self, int signal) { self.store().request_stop(signal); });
  store.def_property_readonly("stop_requested",
                              [](const Session& self) { return self.store().stop_requested(); });
}

}  // namespace paceline::python
