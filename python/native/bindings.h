#pragma once

// The parts of the module paceline._native. python/paceline/_native.pyi describes it.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>

#include "python/native/session.h"

namespace paceline::python {

using StoreClass = py::class_<Session, std::shared_ptr<Session>>;

void bind_exchange(py::module_& module, StoreClass& store);
void bind_tables(py::module_& module, StoreClass& store);
void bind_row_sums(py::module_& module, StoreClass& store);
void bind_sealer(py::module_& module);
void bind_reports(StoreClass& store);
void bind_recovery(StoreClass& store);
void bind_position(py::module_& module);
void bind_local_steps(py::module_& module);

// A read-only attribute from an accessor of KVStore.
template <auto Accessor>
void bind_property(StoreClass& store, const char* name) {
  store.def_property_readonly(name, [](const Session& self) { return (self.info().*Accessor)(); });
}

// A method from a call of KVStore that waits for the job, and fails the job if it is interrupted.
template <typename Result, typename... Args>
void bind_blocking(StoreClass& store, const char* name, Result (KVStore::*call)(Args...)) {
  store.def(name, [=](Session& self, Args... args) {
    return self.run([=](KVStore& kv) { return (kv.*call)(args...); }, name);
  });
}

}  // namespace paceline::python
