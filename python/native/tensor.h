#pragma once

#include <pybind11/pybind11.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <variant>

#include "common/tensor/tensor_layout.h"
#include "worker/kvstore/tensor_view.h"

namespace paceline::python {

namespace py = pybind11;

class ForeignGpu;

// The memory of a Python object, which stays in place while this lives. Needs the GIL to end.
struct Tensor {
  MutableTensorView view;
  Shape shape;
  ForeignGpu* gpu = nullptr;  // null: on the host
  py::object owner;
};

enum class Access : std::uint8_t { kRead, kWrite };

// By the buffer protocol, or else by DLPack. Raises TypeError or UsageError, with `what` as the
// subject, for anything but contiguous floats on the host or on a CUDA device.
Tensor borrow(py::handle object, const std::string& what, Access access);

// Likewise for contiguous elements on the host, of any alignment, which stay while `owner` lives.
using Numbers = std::variant<std::span<std::int64_t>, std::span<double>>;
Numbers borrow_numbers(py::handle object, const std::string& what, py::object& owner);
std::span<const std::int64_t> borrow_ids(py::handle object, const std::string& what,
                                         py::object& owner);  // these must be aligned
std::span<std::byte> borrow_bytes(py::handle object, const std::string& what, Access access,
                                  py::object& owner);

std::string type_name(py::handle object);

}  // namespace paceline::python
