#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>
#include <vector>

#include "worker/device/cuda/libraries/cudnn_library.h"

namespace paceline::cuda {

// What cuDNN calls the type of an attribute's values.
template <typename T>
constexpr cudnnBackendAttributeType_t attribute_type() {
  if constexpr (std::is_same_v<T, bool>) return CUDNN_TYPE_BOOLEAN;
  if constexpr (std::is_same_v<T, char>) return CUDNN_TYPE_CHAR;
  if constexpr (std::is_same_v<T, std::int64_t>) return CUDNN_TYPE_INT64;
  if constexpr (std::is_same_v<T, float>) return CUDNN_TYPE_FLOAT;
  if constexpr (std::is_same_v<T, void*>) return CUDNN_TYPE_VOID_PTR;
  if constexpr (std::is_same_v<T, cudnnHandle_t>) return CUDNN_TYPE_HANDLE;
  if constexpr (std::is_same_v<T, cudnnDataType_t>) return CUDNN_TYPE_DATA_TYPE;
  if constexpr (std::is_same_v<T, cudnnConvolutionMode_t>) return CUDNN_TYPE_CONVOLUTION_MODE;
  if constexpr (std::is_same_v<T, cudnnPointwiseMode_t>) return CUDNN_TYPE_POINTWISE_MODE;
  if constexpr (std::is_same_v<T, cudnnNanPropagation_t>) return CUDNN_TYPE_NAN_PROPOGATION;
  if constexpr (std::is_same_v<T, cudnnBackendHeurMode_t>) return CUDNN_TYPE_HEUR_MODE;
  if constexpr (std::is_same_v<T, cudnnBackendNumericalNote_t>) return CUDNN_TYPE_NUMERICAL_NOTE;
  if constexpr (std::is_same_v<T, cudnnBackendBehaviorNote_t>) return CUDNN_TYPE_BEHAVIOR_NOTE;
}

// Owns one object of cuDNN's graph API, whose attributes are set, finalized and then read. Whatever
// cuDNN refuses throws Error.
class BackendDescriptor {
 public:
  using Name = cudnnBackendAttributeName_t;

  explicit BackendDescriptor(cudnnBackendDescriptorType_t type);

  cudnnBackendDescriptor_t handle() const { return handle_.get(); }

  template <typename T>
  void set(Name name, const T& value) {
    constexpr cudnnBackendAttributeType_t kType = attribute_type<T>();
    write(name, kType, 1, &value);
  }

  template <typename T>
  void set(Name name, const std::vector<T>& values) {
    constexpr cudnnBackendAttributeType_t kType = attribute_type<T>();
    write(name, kType, values.size(), values.data());
  }

  void set(Name name, const BackendDescriptor& value);
  void set(Name name, const std::vector<BackendDescriptor>& values);

  // `what` names the object in the error.
  void finalize(const char* what);

  template <typename T>
  std::vector<T> get(Name name, std::size_t most) const {
    constexpr cudnnBackendAttributeType_t kType = attribute_type<T>();
    std::vector<T> values(most);
    values.resize(std::min(most, read(name, kType, most, values.data())));
    return values;
  }

  std::int64_t get_number(Name name) const { return get<std::int64_t>(name, 1).at(0); }
  std::vector<BackendDescriptor> get_descriptors(Name name, cudnnBackendDescriptorType_t type,
                                                 std::size_t most) const;
  // At least as many as `get_descriptors` can give.
  std::size_t count_descriptors(Name name) const;

 private:
  void write(Name name, cudnnBackendAttributeType_t type, std::size_t count, const void* values);
  std::size_t read(Name name, cudnnBackendAttributeType_t type, std::size_t most,
                   void* values) const;

  CudnnOwned<cudnnBackendDescriptor_t, &CudnnLibrary::cudnnBackendDestroyDescriptor> handle_;
};

}  // namespace paceline::cuda
