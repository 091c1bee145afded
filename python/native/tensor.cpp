#include "python/native/tensor.h"

#include <dlpack/dlpack.h>

#include <optional>
#include <string_view>
#include <utility>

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

// What an object shows of its memory, whatever its elements are.
struct Exported {
  std::byte* data = nullptr;
  Shape shape;
  DLDataType type{};
  const char* format = nullptr;  // of a buffer
  bool contiguous = true;
  bool writable = true;
  ForeignGpu* gpu = nullptr;
  py::object owner;

  bool holds(DLDataTypeCode code, int bits) const {
    return type.code == code && type.bits == bits && type.lanes == 1;
  }
};

// What a caller takes.
struct Wanted {
  const char* elements;
  bool (*suits)(const Exported&);
  bool on_host = true;
};

[[noreturn]] void refuse_type(py::handle object, const std::string& what, std::string_view found,
                              const Wanted& wanted) {
  const std::string name = py::str(py::getattr(object, "dtype", py::str(std::string(found))));
  throw py::type_error(fmt::format("{} holds {}, and must hold {}", what, name, wanted.elements));
}

// Elements that are neither floats nor signed integers count as so many bytes, and references to
// Python's objects as none.
DLDataType type_of_buffer(const Py_buffer& buffer) {
  std::string_view format = buffer.format;
  if (format.find_first_of("@=<") == 0) format.remove_prefix(1);
  const auto bits = static_cast<std::uint8_t>(buffer.itemsize * 8);
  if (format == "e" || format == "f" || format == "d") return {kDLFloat, bits, 1};
  if (format == "l" || format == "q") return {kDLInt, bits, 1};
  if (format == "O" || std::cmp_greater(buffer.itemsize, UINT16_MAX)) return {};
  return {kDLUInt, 8, static_cast<std::uint16_t>(buffer.itemsize)};
}

std::optional<Exported> export_buffer(py::handle object, const std::string& what,
                                      const Wanted& wanted) {
  if (PyObject_CheckBuffer(object.ptr()) == 0) return std::nullopt;
  auto owner = py::reinterpret_steal<py::object>(PyMemoryView_FromObject(object.ptr()));
  if (!owner) {
    PyErr_Clear();
    if (py::hasattr(object, "__dlpack__")) return std::nullopt;
    refuse_type(object, what, "elements that it does not show", wanted);
  }
  const Py_buffer& buffer = *PyMemoryView_GET_BUFFER(owner.ptr());
  return Exported{.data = static_cast<std::byte*>(buffer.buf),
                  .shape = Shape(buffer.shape, buffer.shape + buffer.ndim),
                  .type = type_of_buffer(buffer),
                  .format = buffer.format,
                  .contiguous = PyBuffer_IsContiguous(&buffer, 'C') != 0,
                  .writable = buffer.readonly == 0,
                  .owner = std::move(owner)};
}

ForeignGpu* gpu_of(py::handle object, const std::string& what, const Wanted& wanted, int& ordinal) {
  const py::tuple place = object.attr("__dlpack_device__")();
  const int kind = py::int_(place[0]);
  ordinal = py::int_(place[1]);
  if (kind == kDLCPU || kind == kDLCUDAHost) return nullptr;
  if (kind == kDLCUDA && !wanted.on_host) return &ForeignGpu::open(ordinal);
  fail<UsageError>("{} is on {}, and must be on the host{}", what,
                   std::string(py::str(py::getattr(object, "device", place))),
                   wanted.on_host ? "" : " or on a CUDA device");
}

// PyTorch may only note that a view's values are negated, and DLPack cannot pass that on.
py::object with_true_sign(py::handle object, const std::string& what, Access access) {
  const py::object is_negated = py::getattr(object, "is_neg", py::none());
  if (is_negated.is_none() || !py::bool_(is_negated())) {
    return py::reinterpret_borrow<py::object>(object);
  }
  if (access == Access::kRead) return object.attr("resolve_neg")();
  fail<UsageError>("{} is a view whose sign is not yet applied.\n  Use .resolve_neg().", what);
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

std::optional<DType> dtype_of(const Exported& found) {
  if (found.holds(kDLFloat, 32)) return DType::kFloat32;
  if (found.holds(kDLFloat, 16)) return DType::kFloat16;
  if (found.holds(kDLBfloat, 16)) return DType::kBFloat16;
  return std::nullopt;
}

std::size_t bits_of(const Exported& found) {
  return std::size_t{found.type.bits} * found.type.lanes;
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

Exported export_dlpack(py::handle object, const std::string& what, Access access,
                       const Wanted& wanted) {
  if (!py::hasattr(object, "__dlpack__")) {
    throw py::type_error(
        fmt::format("{} must be an array or a tensor with DLPack or the buffer protocol, not {}",
                    what, type_name(object)));
  }
  Exported found;
  try {
    int ordinal = 0;
    found.gpu = gpu_of(object, what, wanted, ordinal);
    found.owner = export_capsule(with_true_sign(object, what, access), found.gpu, ordinal);
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    const std::string reason = py::str(error.value());
    py::raise_from(error, PyExc_TypeError,
                   fmt::format("{} cannot be shared by DLPack: {}", what, reason).c_str());
    throw py::error_already_set();
  }
  const DLTensor& tensor = open_capsule(found.owner, what, found.writable);
  if (tensor.data != nullptr)
    found.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  found.shape.assign(tensor.shape, tensor.shape + tensor.ndim);
  found.type = tensor.dtype;
  found.contiguous = element_count(found.shape) == 0 || is_contiguous(tensor);
  return found;
}

Exported export_checked(py::handle object, const std::string& what, Access access,
                        const Wanted& wanted) {
  std::optional<Exported> buffer = export_buffer(object, what, wanted);
  Exported found = buffer ? *std::move(buffer) : export_dlpack(object, what, access, wanted);
  if (!wanted.suits(found)) {
    refuse_type(object, what,
                found.format != nullptr ? fmt::format("elements of format '{}'", found.format)
                                        : fmt::format("{}-bit elements", found.type.bits),
                wanted);
  }
  if (!found.contiguous) {
    fail<UsageError>(
        "{} is not contiguous in row-major order.\n  Use numpy.ascontiguousarray or .contiguous().",
        what);
  }
  if (access == Access::kWrite && !found.writable) fail<UsageError>("{} is read-only", what);
  if (found.data == nullptr && element_count(found.shape) > 0) {
    fail<UsageError>("{} has no memory of its own", what);
  }
  return found;
}

}  // namespace

Tensor borrow(py::handle object, const std::string& what, Access access) {
  const auto suits = [](const Exported& found) { return dtype_of(found).has_value(); };
  Exported found =
      export_checked(object, what, access, {"float32, float16 or bfloat16", suits, false});
  return {.view = {found.data, element_count(found.shape), dtype_of(found).value(),
                   found.gpu != nullptr ? &found.gpu->device() : nullptr},
          .shape = std::move(found.shape),
          .gpu = found.gpu,
          .owner = std::move(found.owner)};
}

Numbers borrow_numbers(py::handle object, const std::string& what, py::object& owner) {
  const auto suits = [](const Exported& found) {
    return found.holds(kDLInt, 64) || found.holds(kDLFloat, 64);
  };
  Exported found = export_checked(object, what, Access::kWrite, {"int64 or float64", suits});
  owner = std::move(found.owner);
  const std::uint64_t count = element_count(found.shape);
  if (found.holds(kDLFloat, 64)) return std::span(reinterpret_cast<double*>(found.data), count);
  return std::span(reinterpret_cast<std::int64_t*>(found.data), count);
}

std::span<const std::int64_t> borrow_ids(py::handle object, const std::string& what,
                                         py::object& owner) {
  const auto suits = [](const Exported& found) { return found.holds(kDLInt, 64); };
  Exported found = export_checked(object, what, Access::kRead, {"int64", suits});
  const std::uint64_t count = element_count(found.shape);
  if (count == 0) return {};
  if (reinterpret_cast<std::uintptr_t>(found.data) % alignof(std::int64_t) != 0)
    fail<UsageError>("{} is misaligned", what);
  owner = std::move(found.owner);
  return {reinterpret_cast<const std::int64_t*>(found.data), count};
}

std::span<std::byte> borrow_bytes(py::handle object, const std::string& what, Access access,
                                  py::object& owner) {
  const auto suits = [](const Exported& found) {
    return bits_of(found) > 0 && bits_of(found) % 8 == 0;
  };
  Exported found = export_checked(object, what, access, {"plain values of whole bytes", suits});
  owner = std::move(found.owner);
  return {found.data, element_count(found.shape) * (bits_of(found) / 8)};
}

std::string type_name(py::handle object) { return Py_TYPE(object.ptr())->tp_name; }

}  // namespace paceline::python
