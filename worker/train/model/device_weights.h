#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "worker/kvstore/local/own_weights.h"
#include "worker/train/model/model.h"

namespace paceline {

// The weights and optimizer state of a model whose store keeps them on its first device, as seen
// from the host. Tensors are numbered as the graph's parameters. For the model's thread, between
// the backward of one step and the forward of the next.
class DeviceWeights final : public OwnWeights {
 public:
  // Both outlive it, and `model` has been initialised on `store`.
  DeviceWeights(Model& model, KVStore& store);

  // These wait only for the updates of the tensors that they name.
  void read(std::span<const WeightsPiece> pieces) override;
  void merge(std::span<const WeightsPiece> pieces) override;

  // The arrays of one tensor's optimizer state, which hold as many floats as it does.
  std::size_t state_arrays(std::size_t tensor) const { return arrays_[tensor].size() - 1; }
  // No step is under way for these two.
  void read_state(std::size_t tensor, std::size_t array, std::span<float> values);
  void write_state(std::size_t tensor, std::size_t array, std::span<const float> values);

 private:
  Stream& stream_of(const MutableTensorView& array);
  // These two only queue a copy, from element `offset` of the array on.
  void download(const MutableTensorView& array, std::uint64_t offset, std::span<float> values);
  void upload(const void* from, std::size_t count, const MutableTensorView& array,
              std::uint64_t offset);
  void synchronize();

  Model* model_;
  std::vector<std::vector<MutableTensorView>> arrays_;  // by tensor: its values, then its state
  std::vector<float> merged_;
  std::vector<std::byte> rounded_;
  std::map<Device*, std::unique_ptr<Stream>> streams_;
};

}  // namespace paceline
