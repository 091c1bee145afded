// Keys, their memory, and pushes and pulls.

#include <span>

#include "common/base/error.h"
#include "python/native/bindings.h"

namespace paceline::python {
namespace {

struct SessionTicket {
  bool overflowed() const {
    session->wait(ticket);
    return ticket.overflowed();
  }

  std::shared_ptr<Session> session;
  Ticket ticket;
};

// Part of a store's memory, which keeps the store.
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

void bind_results(py::module_& module) {
  py::class_<SessionTicket>(module, "Ticket", py::module_local())
      .def("wait", [](const SessionTicket& self) { self.overflowed(); })
      .def("overflowed", &SessionTicket::overflowed)
      .def(
          "done",
          [](const SessionTicket& self, double timeout) {
            if (!(timeout >= 0)) fail<UsageError>("a timeout cannot be {}", timeout);
            return self.session->wait(self.ticket, Seconds(timeout));
          },
          py::arg("timeout") = 0.0);
  py::class_<Block>(module, "Block", py::module_local(), py::buffer_protocol())
      .def_buffer([](const Block& self) {
        return py::buffer_info(self.floats.data(), std::ssize(self.floats));
      });
}

}  // namespace

void bind_exchange(py::module_& module, StoreClass& store) {
  bind_results(module);
  store.def("allocate", &allocate);
  store.def("init", &Session::init);
  store.def("broadcast", &Session::broadcast);
  store.def("set_optimizer", [](const Session& self, py::handle optimizer) {
    self.store().set_optimizer(read_optimizer(optimizer));
  });
  store.def("set_gradient_compression", [](const Session& self, std::string type, float threshold) {
    self.store().set_gradient_compression({std::move(type), threshold});
  });
  store.def("exchange", [](const std::shared_ptr<Session>& self, const py::iterable& pushes) {
    return SessionTicket{self, self->exchange(pushes)};
  });
  store.def("push_copies", &Session::push_copies);
  store.def("pull",
            [](const std::shared_ptr<Session>& self, const py::iterable& pulls, int priority) {
              return SessionTicket{self, self->pull(pulls, priority)};
            });
  store.def("inspect", [](const std::shared_ptr<Session>& self, py::handle key,
                          const std::string& array, py::handle out) {
    return SessionTicket{self, self->inspect(key, array_named(array), out)};
  });
  store.def("overwrite",
            [](const std::shared_ptr<Session>& self, py::handle key, const std::string& array,
               py::handle value, const std::string& rule, std::optional<std::uint64_t> updates) {
              return SessionTicket{
                  self, self->overwrite(key, array_named(array), value, rule_named(rule), updates)};
            });
  store.def("wait_all", &Session::wait_all);
  store.def("barrier",
            [](Session& self) { self.run([](KVStore& kv) { kv.barrier(); }, "barrier"); });
}

}  // namespace paceline::python
