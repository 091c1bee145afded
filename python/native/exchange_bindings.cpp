// Keys and their memory, and all calls that move values.

#include <span>

#include "common/base/error.h"
#include "python/native/bindings.h"

namespace paceline::python {
namespace {

// A block of a store's memory, which keeps the store.
struct Block {
  std::shared_ptr<Session> session;
  std::span<float> floats;
};

Block allocate(const std::shared_ptr<Session>& self, const std::vector<std::int64_t>& sides) {
  for (const std::int64_t side : sides) {
    if (side < 0) fail<UsageError>("cannot allocate an array with a side of {}", side);
  }
  const std::uint64_t count = element_count(Shape(sides.begin(), sides.end()));
  return {self, self->run([count](KVStore& store) { return store.allocate(count); })};
}

}  // namespace

void bind_exchange(py::module_& module, StoreClass& store) {
  py::class_<SessionTicket>(module, "Ticket", py::module_local())
      .def("wait", [](const SessionTicket& self) { self.wait(); })
      .def("overflowed", &SessionTicket::wait)
      .def(
          "done",
          [](const SessionTicket& self, double timeout) {
            if (!(timeout >= 0)) fail<UsageError>("a timeout cannot be {}", timeout);
            return self.session->wait(self.ticket, Seconds(timeout));
          },
          py::arg("timeout") = 0.0);
  py::class_<WholeStep>(module, "WholeStep", py::module_local())
      .def(py::init<>())
      .def_property_readonly("norm", &WholeStep::norm);
  py::class_<Block>(module, "Block", py::module_local(), py::buffer_protocol())
      .def_buffer([](const Block& self) {
        return py::buffer_info(self.floats.data(), std::ssize(self.floats));
      });

  store.def("allocate", &allocate);
  store.def("init", &Session::init);
  store.def("check_inits", [](const Session& self, const py::iterable& keys) {
    const KVStore& kv = self.store();
    kv.check(Arguments().read_inits(keys));
  });
  store.def("check_pushes", [](const Session& self, const py::iterable& pushes) {
    const KVStore& kv = self.store();
    kv.check(Arguments().read_pushes(pushes, false));
  });
  store.def("broadcast", &Session::broadcast);
  store.def("set_optimizer", &Session::set_optimizer);
  store.def("set_gradient_compression", [](const Session& self, std::string type, float threshold) {
    self.store().set_gradient_compression({std::move(type), threshold});
  });
  store.def("exchange", &Session::exchange);
  store.def("commit", [](Session& self, const WholeStep& step, std::optional<double> max_norm,
                         float unscale, bool discards, double other_norm) {
    return self.commit(step, {max_norm, unscale, discards, other_norm});
  });
  store.def("push_copies", &Session::push_copies);
  store.def("pull", &Session::pull);
  store.def("inspect", &Session::inspect);
  store.def("overwrite", &Session::overwrite);
  store.def("all_reduce", &Session::all_reduce);
  store.def("broadcast_bytes", &Session::broadcast_bytes);
  store.def("save_model", &Session::save_model);
  store.def("wait_all", &Session::wait_all);
  bind_blocking(store, "barrier", &KVStore::barrier);
}

}  // namespace paceline::python
