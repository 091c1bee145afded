#pragma once

#include <fmt/core.h>
#include <pybind11/stl.h>

#include <deque>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "python/native/tensor.h"
#include "worker/device/device.h"
#include "worker/kvstore/requests.h"

namespace paceline::python {

template <typename Value, typename Name>
Value field(py::handle object, Name name) {
  const py::object value = object.attr(name);
  try {
    return value.cast<Value>();
  } catch (const py::cast_error&) {
    throw py::type_error(
        fmt::format("{} cannot be {}", std::string(py::str(name)), std::string(py::repr(value))));
  }
}

Key read_key(py::handle key);
Optimizer read_optimizer(py::handle optimizer);
UpdateRule rule_named(const std::string& name);
KeyArray array_named(const std::string& name);
Reduction reduction_named(const std::string& name);
ReduceOp op_named(const std::string& name);

// The arguments of one call, read from the classes of _requests.py, and the memory that they name.
// All of it needs the GIL, also its end. A wrong argument raises TypeError or UsageError.
class Arguments {
 public:
  // With `copies`, the results name copies on the host of their values.
  std::vector<PushPull> read_pushes(const py::iterable& pushes, bool copies);
  std::vector<Pull> read_pulls(const py::iterable& pulls);
  std::vector<KeyInit> read_inits(const py::iterable& inits);
  // For a call with one tensor.
  TensorView read_value(const Key& key, py::handle tensor);
  MutableTensorView read_output(const Key& key, py::handle tensor);
  // For calls without keys. `what` is the subject of errors.
  Numbers read_numbers(py::handle array, const std::string& what);
  std::span<std::byte> read_bytes(py::handle buffer, const std::string& what, Access access);
  // The results are for this thread, once it has given up the GIL. One tensor is kept at a time.
  std::vector<ModelTensor> read_model(const py::iterable& tensors);

 private:
  const Tensor& take(py::handle object, const std::string& what, Access access = Access::kRead);
  TensorView copy(py::handle object, const std::string& what);
  Values read_values(const Key& key, py::handle tensors, bool copies);
  Outputs read_outputs(const std::string& what, py::handle tensors);

  // One event for each GPU serves all the tensors on it, so this follows the last `take`.
  template <typename View>
  void set_event(View& view);

  std::deque<Tensor> tensors_;
  py::object owner_;                 // of the one array of a call without keys
  std::vector<py::object> sources_;  // of a model's tensors
  std::vector<std::unique_ptr<std::byte[]>> copies_;
  std::map<const Device*, ForeignGpu*> gpus_;
  std::map<const Device*, std::unique_ptr<Event>> events_;
};

}  // namespace paceline::python
