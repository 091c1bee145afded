#include "python/native/tensor.h"

#include <dlpack/dlpack.h>

#include <optional>
#include <string_view>

#include "common/base/error.h"
#include "python/native/foreign_gpu.h"

namespace paceline::python {
namespace {

// DLManagedTensorVersioned of DLPack 1, which older headers lack.
struct VersionedTensor {
  static constexpr std::uint64_t kReadOnly = 1;
  static constexpr std::uint64_t kCopied = 2;

  std::uint32_t major;
  std::uint32_t minor;
  void* manager_ctx;
  void (*deleter)(VersionedTensor*);
  std::uint64_t flags;
  DLTensor dl_tensor;
};

[[noreturn]] void refuse_type(py::handle object, const std::string& what, std::string_view found) {
  const std::string name = py::str(py::getattr(object, "dtype", py::str(std::string(found))));
  throw py::type_error(
      fmt::format("{} holds {}, and must hold float32, float16 or bfloat16", what, name));
}

[[noreturn]] void refuse_strides(const std::string& what) {
  fail<UsageError>(
      "{} is not contiguous in row-major order.\n  Use numpy.ascontiguousarray or .contiguous().",
      what);
}

std::optional<Tensor> borrow_buffer(py::handle object, const std::string& what) {
  if (PyObject_CheckBuffer(object.ptr()) == 0) return std::nullopt;
  auto owner = py::reinterpret_steal<py::object>(PyMemoryView_FromObject(object.ptr()));
  if (!owner) {
    PyErr_Clear();
    if (py::hasattr(object, "__dlpack__")) return std::nullopt;
    refuse_type(object, what, "elements that it does not show");
  }
  const Py_buffer& buffer = *PyMemoryView_GET_BUFFER(owner.ptr());
  std::string_view format = buffer.format;
  if (format.find_first_of("@=<") == 0) format.remove_prefix(1);
  if (format != "f" && format != "e") {
    refuse_type(object, what, fmt::format("elements of format '{}'", buffer.format));
  }
  if (PyBuffer_IsContiguous(&buffer, 'C') == 0) refuse_strides(what);
  return Tensor{.view = {buffer.buf, static_cast<std::uint64_t>(buffer.len / buffer.itemsize),
                         format == "f" ? DType::kFloat32 : DType::kFloat16},
                .shape = Shape(buffer.shape, buffer.shape + buffer.ndim),
                .writable = buffer.readonly == 0,
                .owner = std::make_shared<py::object>(std::move(owner))};
}

ForeignGpu* gpu_of(py::handle object, const std::string& what, int& ordinal) {
  const py::tuple place = object.attr("__dlpack_device__")();
  const int kind = py::int_(place[0]);
  ordinal = py::int_(place[1]);
  if (kind == kDLCPU || kind == kDLCUDAHost) return nullptr;
  if (kind == kDLCUDA) return &ForeignGpu::open(ordinal);
  fail<UsageError>("{} is on {}, and must be on the host or on a CUDA device", what,
                   std::string(py::str(py::getattr(object, "device", place))));
}

py::object ask_for_capsule(py::handle object, const ForeignGpu* gpu) {
  py::dict options;
  if (gpu != nullptr) options["stream"] = gpu->stream_handle();
  const py::object method = object.attr("__dlpack__");
  try {
    return method(py::arg("max_version") = py::make_tuple(1, 0), **options);
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_TypeError)) throw;
  }
  return method(**options);
}

// PyTorch exports only tensors that are outside autograd, and on its current device.
py::object export_capsule(py::handle object, const ForeignGpu* gpu, int ordinal) {
  auto plain = py::reinterpret_borrow<py::object>(object);
  if (py::getattr(object, "requires_grad", py::none()).is(py::bool_(true))) {
    plain = object.attr("detach")();
  }
  if (gpu == nullptr || !py::hasattr(object, "__torch_function__")) {
    return ask_for_capsule(plain, gpu);
  }
  const py::object guard = py::module_::import("torch").attr("cuda").attr("device")(ordinal);
  const auto leave = [&] { guard.attr("__exit__")(py::none(), py::none(), py::none()); };
  guard.attr("__enter__")();
  try {
    py::object capsule = ask_for_capsule(plain, gpu);
    leave();
    return capsule;
  } catch (const py::error_already_set&) {
    leave();
    throw;
  }
}

// The capsule keeps its name, so its own destructor gives the memory back.
const DLTensor& open_capsule(py::handle capsule, const std::string& what, bool& writable) {
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor") != 0) {
    return static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"))
        ->dl_tensor;
  }
  constexpr const char* kVersioned = "dltensor_versioned";
  if (PyCapsule_IsValid(capsule.ptr(), kVersioned) == 0) {
    throw py::type_error(fmt::format("{} gave no unused DLPack capsule", what));
  }
  const auto* tensor =
      static_cast<VersionedTensor*>(PyCapsule_GetPointer(capsule.ptr(), kVersioned));
  if (tensor->major != 1) {
    throw py::type_error(fmt::format("{} speaks DLPack {}, and not 1", what, tensor->major));
  }
  writable = (tensor->flags & (VersionedTensor::kReadOnly | VersionedTensor::kCopied)) == 0;
  return tensor->dl_tensor;
}

std::optional<DType> dtype_of(DLDataType type) {
  if (type.lanes != 1) return std::nullopt;
  if (type.code == kDLFloat && type.bits == 32) return DType::kFloat32;
  if (type.code == kDLFloat && type.bits == 16) return DType::kFloat16;
  if (type.code == kDLBfloat && type.bits == 16) return DType::kBFloat16;
  return std::nullopt;
}

// The stride of an axis with one element means nothing.
bool is_contiguous(const DLTensor& tensor) {
  std::int64_t expected = 1;
  for (int axis = tensor.ndim - 1; tensor.strides != nullptr && axis >= 0; --axis) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != expected) return false;
    expected *= tensor.shape[axis];
  }
  return true;
}

Tensor borrow_dlpack(py::handle object, const std::string& what) {
  Tensor tensor;
  py::object capsule;
  try {
    int ordinal = 0;
    tensor.gpu = gpu_of(object, what, ordinal);
    capsule = export_capsule(object, tensor.gpu, ordinal);
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    const std::string reason = py::str(error.value());
    py::raise_from(error, PyExc_TypeError,
                   fmt::format("{} cannot be shared by DLPack: {}", what, reason).c_str());
    throw py::error_already_set();
  }
  const DLTensor& found = open_capsule(capsule, what, tensor.writable);
  const std::optional<DType> type = dtype_of(found.dtype);
  if (!type) refuse_type(object, what, fmt::format("{}-bit elements", found.dtype.bits));
  tensor.shape.assign(found.shape, found.shape + found.ndim);
  const std::uint64_t count = element_count(tensor.shape);
  if (count > 0 && !is_contiguous(found)) refuse_strides(what);
  tensor.view = {static_cast<std::byte*>(found.data) + found.byte_offset, count, *type,
                 tensor.gpu != nullptr ? &tensor.gpu->device() : nullptr};
  tensor.owner = std::make_shared<py::object>(std::move(capsule));
  return tensor;
}

}  // namespace

Tensor borrow(py::handle object, const std::string& what) {
  if (std::optional<Tensor> tensor = borrow_buffer(object, what)) return *std::move(tensor);
  if (py::hasattr(object, "__dlpack__")) return borrow_dlpack(object, what);
  throw py::type_error(
      fmt::format("{} must be an array or a tensor with DLPack or the buffer protocol, not {}",
                  what, type_name(object)));
}

std::string type_name(py::handle object) { return Py_TYPE(object.ptr())->tp_name; }

}  // namespace paceline::python
