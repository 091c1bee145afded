#pragma once

// The parts of the module paceline._native. python/paceline/_native.pyi describes it.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>

#include "python/native/session.h"

namespace paceline::python {

using StoreClass = py::class_<Session, std::shared_ptr<Session>>;

void bind_exchange(py::module_& module, StoreClass& store);
void bind_reports(StoreClass& store);
void bind_recovery(StoreClass& store);

// A read-only attribute from an accessor of KVStore.
template <auto Accessor>
void bind_fact(StoreClass& store, const char* name) {
  store.def_property_readonly(name, [](const Session& self) { return (self.facts().*Accessor)(); });
}

}  // namespace paceline::python
