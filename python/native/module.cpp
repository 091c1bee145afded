#include <exception>
#include <string_view>
#include <utility>

#include "common/base/version.h"
#include "common/program/checkpoint_options.h"
#include "common/program/printable.h"
#include "common/program/program.h"
#include "python/native/bindings.h"
#include "python/native/foreign_gpu.h"
#include "python/native/process_exit.h"
#include "python/native/script_probe.h"

namespace paceline::python {
namespace {

template <typename Thrown>
py::handle bind_error(py::module_& module, const char* name, py::handle bases) {
  static const py::handle type = py::exception<Thrown>(module, name, bases).release();
  type.attr("__module__") = "paceline";
  // Python prints the text as it is, and the names in it may come from a file or another worker.
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const Thrown& error) {
      PyErr_SetString(type.ptr(), printable_lines(error.what()).c_str());
    }
  });
  return type;
}

void bind_errors(py::module_& module) {
  const py::handle error = bind_error<Error>(module, "Error", PyExc_RuntimeError);
  bind_error<UsageError>(module, "UsageError", py::make_tuple(error, py::handle(PyExc_ValueError)));
  bind_error<JobStopped>(module, "JobStopped", error);
  bind_error<JobOver>(module, "JobOver", error);
  bind_error<RootLost>(module, "RootLost", error);
  bind_error<CannotResume>(module, "CannotResume", error);
}

void bind_exit(py::module_& module) {
  module.attr("EXIT_JOB_STOPPED") = kExitJobStopped;
  module.attr("EXIT_CANNOT_RESUME") = kExitCannotResume;
  module.def("abort_job", &abort_job);
  module.def("outlast_daemons", &outlast_daemons);
  module.def("leave_before_exit", &leave_before_exit, py::call_guard<py::gil_scoped_release>());
  module.def("note_exiting", &note_exiting);
  module.def("set_exit_status", &set_exit_status);
  module.def("print_error", [](const std::string& message) { print_error(message); });
}

std::shared_ptr<Session> open_store(const std::string& type, const std::string& wire_dtype,
                                    bool save_model, bool shared_memory, bool host_reduction) {
  return Session::open({.type = type,
                        .member = MemberConfig::from_environment(),
                        .shared_memory = shared_memory,
                        .save_model = save_model,
                        .wire_type = parse_dtype(wire_dtype),
                        .host_reduction = host_reduction});
}

bool can_open_gpu(int ordinal) {
  try {
    ForeignGpu::open(ordinal);
    return true;
  } catch (const Error&) {
    return false;
  }
}

void bind_module(py::module_& module) {
  const std::string_view build = build_name();
  module.attr("__version__") = std::string(build.substr(0, build.find('+')));
  bind_errors(module);
  bind_exit(module);
  bind_sealer(module);
  module.def("can_open_gpu", &can_open_gpu);

  StoreClass store(module, "Store", py::module_local());
  store.def(py::init(&open_store));
  store.def_property_readonly("type", [](const Session& self) { return self.info().type().name; });
  store.def_property_readonly("is_async",
                              [](const Session& self) { return self.info().type().async; });
  bind_property<&KVStore::rank>(store, "rank");
  bind_property<&KVStore::num_workers>(store, "num_workers");
  bind_property<&KVStore::local_rank>(store, "local_rank");
  bind_property<&KVStore::num_local_workers>(store, "num_local_workers");
  bind_property<&KVStore::num_servers>(store, "num_servers");
  bind_property<&KVStore::num_local_servers>(store, "num_local_servers");
  store.def("install_probe", [](const Session& self, py::function look) {
    install_probe(self.store().activity(), std::move(look));
  });
  store.def("close", &Session::close);
  store.def("abort", &Session::abort);
  bind_exchange(module, store);
  bind_tables(module, store);
  bind_reports(store);
  bind_row_sums(module, store);
  bind_recovery(store);
  bind_position(module);
  bind_local_steps(module);
}

}  // namespace
}  // namespace paceline::python

PYBIND11_MODULE(_native, module) { paceline::python::bind_module(module); }
