#pragma once

#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "python/native/tensor.h"
#include "worker/device/device.h"
#include "worker/kvstore/requests.h"

namespace paceline::python {

Key read_key(py::handle key);
Optimizer read_optimizer(py::handle optimizer);
UpdateRule rule_named(const std::string& name);
KeyArray array_named(const std::string& name);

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

 private:
  const Tensor& take(py::handle object, const std::string& what);
  TensorView copy(py::handle object, const std::string& what);
  Values read_values(const Key& key, py::handle tensors, bool copies);
  Outputs read_outputs(const Key& key, py::handle tensors);

  // One event for each GPU serves all the tensors on it, so this follows the last `take`.
  template <typename View>
  void set_event(View& view);

  std::deque<Tensor> tensors_;
  std::vector<std::unique_ptr<std::byte[]>> copies_;
  std::map<const Device*, ForeignGpu*> gpus_;
  std::map<const Device*, std::unique_ptr<Event>> events_;
};

}  // namespace paceline::python
