#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <string>

#include "common/tensor/tensor_layout.h"
#include "worker/kvstore/tensor_view.h"

namespace paceline::python {

namespace py = pybind11;

class ForeignGpu;

// The memory of a Python object, which stays in place while this lives. Needs the GIL to end.
struct Tensor {
  MutableTensorView view;
  Shape shape;
  bool writable = true;
  ForeignGpu* gpu = nullptr;  // null: on the host
  std::shared_ptr<void> owner;
};

// By the buffer protocol, or else by DLPack. Raises TypeError or UsageError, with `what` as the
// subject, for anything but contiguous floats on the host or on a CUDA device.
Tensor borrow(py::handle object, const std::string& what);

std::string type_name(py::handle object);

}  // namespace paceline::python
