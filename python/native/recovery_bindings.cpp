// The calls by which a loop regroups, takes checkpoints and stops.

#include "python/native/bindings.h"

namespace paceline::python {
namespace {

py::object python_type(const char* name) {
  return py::module_::import("paceline._requests").attr(name);
}

py::object to_python(const Terms& terms) {
  using pybind11::literals::operator""_a;
  py::list lost;
  for (const Debt& debt : terms.lost) {
    lost.append(python_type("Debt")(debt.rank, debt.place, debt.first_step));
  }
  return python_type("Terms")(
      "generation"_a = terms.generation, "step"_a = terms.step, "members"_a = terms.members,
      "place"_a = terms.place, "members_before"_a = terms.members_before,
      "lost"_a = py::tuple(lost), "joined"_a = terms.joined, "state"_a = terms.state,
      "checkpoint"_a = terms.checkpoint, "stop"_a = terms.stop,
      "repeat_validation"_a = terms.repeat_validation, "next_lease"_a = terms.next_lease,
      "open_leases"_a = py::tuple(py::cast(terms.open_leases)));
}

}  // namespace

void bind_recovery(StoreClass& store) {
  bind_blocking(store, "begin_step", &KVStore::begin_step);
  store.def("regroup", [](Session& self, std::uint64_t step, const std::string& state) {
    return to_python(self.run([=](KVStore& kv) { return kv.regroup(step, state); }, "regroup"));
  });
  bind_property<&KVStore::members>(store, "members");
  bind_property<&KVStore::place>(store, "place");
  bind_property<&KVStore::planned_workers>(store, "planned_workers");
  bind_property<&KVStore::min_workers>(store, "min_workers");
  bind_property<&KVStore::joined_late>(store, "joined_late");

  bind_blocking(store, "lease", &KVStore::lease);
  bind_blocking(store, "lease_below", &KVStore::lease_below);
  store.def("start_leases",
            [](const Session& self, std::uint64_t next, const std::vector<std::uint64_t>& open) {
              KVStore& kv = self.store();
              without_gil([&] { kv.start_leases(next, open); });
            });
  bind_blocking(store, "set_max_staleness", &KVStore::set_max_staleness);

  bind_property<&KVStore::checkpoints>(store, "checkpoints");
  bind_property<&KVStore::checkpoint_steps>(store, "checkpoint_steps");
  bind_blocking(store, "checkpoint", &KVStore::checkpoint);
  store.def_property_readonly("resumed", [](const Session& self) -> py::object {
    const std::optional<Resumed> resumed = self.info().resumed();
    if (!resumed) return py::none();
    return python_type("Resumed")(resumed->step, resumed->program_state);
  });
  store.def("request_stop",
            [](const Session& self, int signal) { self.store().request_stop(signal); });
  store.def_property_readonly("stop_requested",
                              [](const Session& self) { return self.store().stop_requested(); });
}

}  // namespace paceline::python
