// Local steps, on weights that an object of Python's reads and changes.

#include <tuple>

#include "python/native/bindings.h"
#include "worker/kvstore/local/local_steps.h"

namespace paceline::python {
namespace {

// It is called without the GIL. The object must not keep the memory that it is shown.
class PythonWeights final : public OwnWeights {
 public:
  explicit PythonWeights(py::object weights) : weights_(std::move(weights)) {}

  void read(std::span<const WeightsPiece> pieces) override {
    with_gil([&] {
      for (const WeightsPiece& piece : pieces) {
        weights_.attr("read")(piece.tensor, piece.offset, view_of(piece));
      }
    });
  }

  void merge(std::span<const WeightsPiece> pieces) override {
    with_gil([&] {
      for (const WeightsPiece& piece : pieces) {
        weights_.attr("merge")(piece.tensor, piece.offset, view_of(piece), piece.keep);
      }
    });
  }

  void while_waiting() override {
    with_gil([] {
      if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    });
  }

 private:
  static py::memoryview view_of(const WeightsPiece& piece) {
    return py::memoryview::from_memory(piece.values.data(),
                                       static_cast<py::ssize_t>(piece.values.size_bytes()));
  }

  py::object weights_;
};

// A key's name, shape and order of axes, and whether it is only averaged.
using TensorTuple = std::tuple<std::string, Shape, std::vector<std::uint32_t>, bool>;

class BoundLocalSteps {
 public:
  BoundLocalSteps(std::shared_ptr<Session> session, const std::vector<TensorTuple>& listed,
                  py::object weights, const LocalOptions& options)
      : session_(std::move(session)), weights_(std::move(weights)) {
    std::vector<LocalTensor> tensors;
    tensors.reserve(listed.size());
    for (const auto& [name, shape, axis_order, averaged] : listed) {
      tensors.push_back(
          {.name = name, .layout = {shape, axis_order}, .averaged = averaged, .saved = false});
    }
    KVStore& store = session_->store();
    without_gil([&] { steps_ = std::make_unique<LocalSteps>(store, tensors, weights_, options); });
  }
  BoundLocalSteps(const BoundLocalSteps&) = delete;
  BoundLocalSteps& operator=(const BoundLocalSteps&) = delete;

  ~BoundLocalSteps() {
    if (session_->in_child()) {
      // Its thread does not exist in a child, so it cannot be stopped there.
      static auto& inherited = *new std::vector<std::unique_ptr<LocalSteps>>;
      inherited.push_back(std::move(steps_));
    } else {
      without_gil([&] { steps_.reset(); });
    }
  }

  // On the caller's thread, whose CUDA stream the copies must follow.
  void call(const std::function<void(LocalSteps&)>& work) {
    session_->store();
    without_gil([&] { work(*steps_); });
  }

 private:
  std::shared_ptr<Session> session_;
  PythonWeights weights_;
  std::unique_ptr<LocalSteps> steps_;
};

std::unique_ptr<BoundLocalSteps> make_local_steps(std::shared_ptr<Session> session,
                                                  const std::vector<TensorTuple>& tensors,
                                                  py::object weights, py::handle chosen,
                                                  const std::string& wire_dtype,
                                                  float inner_momentum) {
  LocalOptions options{.period = chosen.attr("period").cast<std::uint64_t>(),
                       .wire_type = parse_wire_type(wire_dtype),
                       .inner_momentum = inner_momentum};
  const auto number = [&](const char* name) {
    return chosen.attr(name).cast<std::optional<float>>();
  };
  options.outer_rate = number("outer_lr").value_or(options.outer_rate);
  options.outer_momentum = number("outer_momentum");
  if (!chosen.attr("streams").cast<bool>()) {
    options.fragments = 1;
    options.delay = 0;
  }
  return std::make_unique<BoundLocalSteps>(std::move(session), tensors, std::move(weights),
                                           options);
}

void read_shared(BoundLocalSteps& self, std::size_t tensor, py::handle out) {
  py::object owner;
  const std::span<std::byte> bytes = borrow_bytes(out, "the output", Access::kWrite, owner);
  const std::span values(reinterpret_cast<float*>(bytes.data()), bytes.size() / sizeof(float));
  self.call([&](LocalSteps& steps) { steps.read_shared(tensor, values); });
}

}  // namespace

void bind_local_steps(py::module_& module) {
  using Self = BoundLocalSteps;
  py::class_<Self>(module, "LocalSteps", py::module_local())
      .def(py::init(&make_local_steps))
      .def("after_step",
           [](Self& self, std::uint64_t samples) {
             self.call([&](LocalSteps& steps) { steps.after_step(samples); });
           })
      .def("synchronize", [](Self& self) { self.call(&LocalSteps::synchronize); })
      .def("restart", [](Self& self) { self.call(&LocalSteps::restart); })
      .def("read_shared", &read_shared)
      .def("save",
           [](Self& self, const std::string& name) {
             self.call([&](LocalSteps& steps) { steps.save(name); });
           })
      .def("restore", [](Self& self, const std::string& name) {
        bool restored = false;
        self.call([&](LocalSteps& steps) { restored = steps.restore(name); });
        return restored;
      });
}

}  // namespace paceline::python
