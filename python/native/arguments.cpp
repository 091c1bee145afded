#include "python/native/arguments.h"

#include <pybind11/stl.h>

#include <cstring>

#include "common/base/error.h"
#include "python/native/foreign_gpu.h"
#include "python/native/waiting.h"

namespace paceline::python {
namespace {

// A list or a tuple has one tensor for each device, and None has none.
py::tuple per_device(py::handle tensors) {
  if (tensors.is_none()) return py::make_tuple();
  if (py::isinstance<py::list>(tensors) || py::isinstance<py::tuple>(tensors)) {
    return py::reinterpret_borrow<py::object>(tensors);
  }
  return py::make_tuple(tensors);
}

std::optional<Optimizer> optimizer_of(py::handle optimizer) {
  return optimizer.is_none() ? std::nullopt : std::optional(read_optimizer(optimizer));
}

// A step reads these for each of a model's tensors, so they are made once, and never freed.
struct PushFields {
  py::handle key = PyUnicode_InternFromString("key");
  py::handle value = PyUnicode_InternFromString("value");
  py::handle out = PyUnicode_InternFromString("out");
  py::handle priority = PyUnicode_InternFromString("priority");
  py::handle weight = PyUnicode_InternFromString("weight");
  py::handle reduction = PyUnicode_InternFromString("reduction");
  py::handle optimizer = PyUnicode_InternFromString("optimizer");
  py::handle step = PyUnicode_InternFromString("step");
  py::handle whole_step = PyUnicode_InternFromString("whole_step");
};

PushOptions read_options(py::handle push, const PushFields& fields,
                         const std::optional<Optimizer>& optimizer) {
  return {.priority = field<int>(push, fields.priority),
          .weight = field<double>(push, fields.weight),
          .reduction = reduction_named(field<std::string>(push, fields.reduction)),
          .optimizer = optimizer,
          .step = field<std::optional<std::uint64_t>>(push, fields.step),
          .whole_step = field<std::optional<WholeStep>>(push, fields.whole_step)};
}

std::string value_of(const Key& key) { return fmt::format("the value for key '{}'", key.name()); }
std::string output_of(const Key& key) { return fmt::format("the output for key '{}'", key.name()); }

}  // namespace

Key read_key(py::handle key) {
  if (py::isinstance<py::str>(key)) return std::string(py::reinterpret_borrow<py::str>(key));
  if (PyIndex_Check(key.ptr()) == 0 || py::isinstance<py::bool_>(key)) {
    throw py::type_error(fmt::format("a key is a string or an integer, not {}", type_name(key)));
  }
  return std::string(py::str(key.attr("__index__")()));
}

UpdateRule rule_named(const std::string& name) {
  if (name == "assign") return UpdateRule::kAssign;
  if (name == "sgd") return UpdateRule::kSgd;
  if (name == "nag") return UpdateRule::kNag;
  if (name == "adam") return UpdateRule::kAdam;
  if (name == "torch_adam") return UpdateRule::kTorchAdam;
  if (name == "adamw") return UpdateRule::kAdamW;
  if (name == "running_average") return UpdateRule::kRunningAverage;
  fail<UsageError>(
      "the store has no rule '{}'. Choose sgd, nag, adam, torch_adam, adamw, running_average or "
      "assign.",
      name);
}

KeyArray array_named(const std::string& name) {
  if (name == "values") return KeyArray::kValues;
  if (name == "first_moment") return KeyArray::kFirstMoment;
  if (name == "second_moment") return KeyArray::kSecondMoment;
  if (name == "updates") return KeyArray::kUpdates;
  fail<UsageError>(
      "a key has no array '{}'. Choose values, first_moment, second_moment or updates.", name);
}

Reduction reduction_named(const std::string& name) {
  if (name == "sum") return Reduction::kSum;
  if (name == "mean") return Reduction::kMean;
  if (name == "per_worker") return Reduction::kPerWorker;
  fail<UsageError>("there is no reduction '{}'. Choose sum, mean or per_worker.", name);
}

ReduceOp op_named(const std::string& name) {
  if (name == "sum") return ReduceOp::kSum;
  if (name == "min") return ReduceOp::kMin;
  if (name == "max") return ReduceOp::kMax;
  fail<UsageError>("an all-reduce has no operation '{}'. Choose sum, min or max.", name);
}

Optimizer read_optimizer(py::handle optimizer) {
  return {.rule = rule_named(field<std::string>(optimizer, "rule")),
          .learning_rate = field<float>(optimizer, "learning_rate"),
          .momentum = field<float>(optimizer, "momentum"),
          .weight_decay = field<float>(optimizer, "weight_decay"),
          .beta1 = field<float>(optimizer, "beta1"),
          .beta2 = field<float>(optimizer, "beta2"),
          .epsilon = field<float>(optimizer, "epsilon"),
          .rescale = field<float>(optimizer, "rescale"),
          .skips_overflow = field<bool>(optimizer, "skips_overflow"),
          .compensates_staleness = field<bool>(optimizer, "compensates_staleness"),
          .rounds_as_torch = field<bool>(optimizer, "rounds_as_torch")};
}

const Tensor& Arguments::take(py::handle object, const std::string& what, Access access) {
  const Tensor& tensor = tensors_.emplace_back(borrow(object, what, access));
  if (tensor.gpu != nullptr) gpus_[tensor.view.device] = tensor.gpu;
  return tensor;
}

TensorView Arguments::copy(py::handle object, const std::string& what) {
  const Tensor tensor = borrow(object, what, Access::kRead);
  const MutableTensorView& view = tensor.view;
  const std::size_t bytes = view.count * size_of(view.type);
  void* copied = copies_.emplace_back(std::make_unique_for_overwrite<std::byte[]>(bytes)).get();
  if (bytes > 0 && tensor.gpu != nullptr) {
    tensor.gpu->copy_to_host(view.data, copied, bytes);
  } else if (bytes > 0) {
    without_gil([&] { std::memcpy(copied, view.data, bytes); });
  }
  return {copied, view.count, view.type};
}

template <typename View>
void Arguments::set_event(View& view) {
  if (view.device == nullptr) return;
  std::unique_ptr<Event>& event = events_[view.device];
  if (!event) event = gpus_.at(view.device)->mark();
  view.ready = event.get();
}

Values Arguments::read_values(const Key& key, py::handle tensors, bool copies) {
  Values values;
  for (const py::handle object : per_device(tensors)) {
    values.push_back(copies ? copy(object, value_of(key))
                            : TensorView(take(object, value_of(key)).view));
  }
  return values;
}

Outputs Arguments::read_outputs(const std::string& what, py::handle tensors) {
  Outputs outputs;
  for (const py::handle object : per_device(tensors)) {
    outputs.push_back(take(object, what, Access::kWrite).view);
  }
  return outputs;
}

std::vector<PushPull> Arguments::read_pushes(const py::iterable& pushes, bool copies) {
  static const PushFields fields;
  std::vector<PushPull> bucket;
  // The keys of a bucket mostly share one.
  py::object last_given = py::none();
  std::optional<Optimizer> optimizer;
  for (const py::handle push : pushes) {
    PushPull& added = bucket.emplace_back(PushPull{read_key(push.attr(fields.key))});
    const py::object value = push.attr(fields.value);
    const py::object out = push.attr(fields.out);
    if (out.is(value) && !copies) {
      added.outputs = read_outputs(value_of(added.key), out);
      added.values = Values(added.outputs);
    } else {
      added.values = read_values(added.key, value, copies);
      added.outputs = read_outputs(output_of(added.key), out);
    }
    if (py::object given = push.attr(fields.optimizer); !given.is(last_given)) {
      optimizer = optimizer_of(given);
      last_given = std::move(given);
    }
    added.options = read_options(push, fields, optimizer);
  }
  for (PushPull& push : bucket) {
    for (TensorView& value : push.values) set_event(value);
    for (MutableTensorView& output : push.outputs) set_event(output);
  }
  return bucket;
}

std::vector<Pull> Arguments::read_pulls(const py::iterable& pulls) {
  std::vector<Pull> bucket;
  for (const py::handle pull : pulls) {
    const auto [name, tensors] = pull.cast<std::pair<py::object, py::object>>();
    const Key key = read_key(name);
    bucket.push_back({key, read_outputs(output_of(key), tensors)});
  }
  for (Pull& pull : bucket) {
    for (MutableTensorView& output : pull.outputs) set_event(output);
  }
  return bucket;
}

std::vector<KeyInit> Arguments::read_inits(const py::iterable& inits) {
  std::vector<KeyInit> keys;
  for (const py::handle init : inits) {
    const Key key = read_key(py::object(init.attr("key")));
    const py::object given = init.attr("value");
    const auto shape = field<std::optional<Shape>>(init, "shape");
    const bool zeros = given.is_none() && shape;
    const Tensor value =
        zeros ? Tensor{.view = {nullptr, element_count(*shape)}} : take(given, value_of(key));
    const TensorLayout layout{shape.value_or(value.shape),
                              field<std::vector<std::uint32_t>>(init, "axis_order")};
    keys.push_back({key, value.view, layout, optimizer_of(init.attr("optimizer")),
                    field<std::string>(init, "counter_name"), field<bool>(init, "saved"), zeros,
                    field<bool>(init, "transient")});
  }
  for (KeyInit& key : keys) set_event(key.value);
  return keys;
}

TensorView Arguments::read_value(const Key& key, py::handle tensor) {
  TensorView value = take(tensor, value_of(key)).view;
  set_event(value);
  return value;
}

MutableTensorView Arguments::read_output(const Key& key, py::handle tensor) {
  MutableTensorView output = read_outputs(output_of(key), py::make_tuple(tensor)).front();
  set_event(output);
  return output;
}

Numbers Arguments::read_numbers(py::handle array, const std::string& what) {
  return borrow_numbers(array, what, owner_);
}

std::span<std::byte> Arguments::read_bytes(py::handle buffer, const std::string& what,
                                           Access access) {
  return borrow_bytes(buffer, what, access, owner_);
}

std::vector<ModelTensor> Arguments::read_model(const py::iterable& tensors) {
  std::vector<ModelTensor> model;
  for (const py::handle tensor : tensors) {
    const auto name = field<std::string>(tensor, "name");
    const py::handle source = sources_.emplace_back(tensor.attr("data"));
    const auto bytes = [this, source, name] {
      std::span<const std::byte> found;
      with_gil([&] {
        if (PyErr_CheckSignals() != 0) throw py::error_already_set();
        owner_ = py::object();
        found = read_bytes(source(), fmt::format("the data of tensor '{}'", name), Access::kRead);
      });
      return found;
    };
    model.push_back({name, field<std::string>(tensor, "dtype"), field<Shape>(tensor, "shape"),
                     bytes, field<bool>(tensor, "may_be_nonfinite")});
  }
  return model;
}

}  // namespace paceline::python
