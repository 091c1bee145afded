#include "worker/device/cuda/libraries/backend_descriptor.h"

namespace paceline::cuda {
namespace {

std::vector<cudnnBackendDescriptor_t> handles_of(const std::vector<BackendDescriptor>& owners) {
  std::vector<cudnnBackendDescriptor_t> handles(owners.size());
  std::ranges::transform(owners, handles.begin(), &BackendDescriptor::handle);
  return handles;
}

}  // namespace

BackendDescriptor::BackendDescriptor(cudnnBackendDescriptorType_t type) {
  cudnnBackendDescriptor_t made = nullptr;
  PACELINE_CUDNN(cudnnBackendCreateDescriptor, type, &made);
  handle_.reset(made);
}

void BackendDescriptor::set(Name name, const BackendDescriptor& value) {
  cudnnBackendDescriptor_t other = value.handle();
  write(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &other);
}

void BackendDescriptor::set(Name name, const std::vector<BackendDescriptor>& values) {
  write(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, values.size(), handles_of(values).data());
}

void BackendDescriptor::finalize(const char* what) {
  const cudnnStatus_t status = cudnn_library().cudnnBackendFinalize(handle());
  if (status != CUDNN_STATUS_SUCCESS) fail("cuDNN refuses {}: {}", what, explain(status));
}

// cuDNN fills descriptors that the caller has created.
std::vector<BackendDescriptor> BackendDescriptor::get_descriptors(Name name,
                                                                  cudnnBackendDescriptorType_t type,
                                                                  std::size_t most) const {
  std::vector<BackendDescriptor> values;
  if (most == 0) return values;
  while (values.size() < most) values.emplace_back(type);
  const std::size_t filled =
      read(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, most, handles_of(values).data());
  while (values.size() > filled) values.pop_back();
  return values;
}

std::size_t BackendDescriptor::count_descriptors(Name name) const {
  return read(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, nullptr);
}

void BackendDescriptor::write(Name name, cudnnBackendAttributeType_t type, std::size_t count,
                              const void* values) {
  const cudnnStatus_t status = cudnn_library().cudnnBackendSetAttribute(
      handle(), name, type, static_cast<std::int64_t>(count), values);
  if (status == CUDNN_STATUS_SUCCESS) return;
  fail("cuDNN cannot set attribute {}: {}", static_cast<int>(name), explain(status));
}

std::size_t BackendDescriptor::read(Name name, cudnnBackendAttributeType_t type, std::size_t most,
                                    void* values) const {
  std::int64_t count = 0;
  const cudnnStatus_t status = cudnn_library().cudnnBackendGetAttribute(
      handle(), name, type, static_cast<std::int64_t>(most), &count, values);
  if (status == CUDNN_STATUS_SUCCESS) return count;
  fail("cuDNN cannot give attribute {}: {}", static_cast<int>(name), explain(status));
}

}  // namespace paceline::cuda
