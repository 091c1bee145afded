#include "worker/train/model/device_weights.h"

namespace paceline {
namespace {

// Scratch memory of more floats, as for the whole model, is not kept.
constexpr std::size_t kMostKeptScratch = std::size_t{1} << 24;

}  // namespace

DeviceWeights::DeviceWeights(Model& model, KVStore& store) : model_(&model) {
  for (const Parameter& parameter : model.graph().parameters())
    arrays_.push_back(store.resident(parameter.name).arrays);
}

Stream& DeviceWeights::stream_of(const MutableTensorView& array) {
  std::unique_ptr<Stream>& stream = streams_[array.device];
  if (!stream) stream = array.device->make_urgent_stream();
  return *stream;
}

void DeviceWeights::download(const MutableTensorView& array, std::uint64_t offset,
                             std::span<float> values) {
  stream_of(array).copy(static_cast<const float*>(array.data) + offset, values.data(),
                        values.size_bytes());
}

void DeviceWeights::upload(const void* from, std::size_t count, const MutableTensorView& array,
                           std::uint64_t offset) {
  const std::size_t size = size_of(array.type);
  stream_of(array).copy(from, static_cast<std::byte*>(array.data) + offset * size, count * size);
}

void DeviceWeights::synchronize() {
  for (const auto& [device, stream] : streams_) stream->synchronize();
}

void DeviceWeights::read(std::span<const WeightsPiece> pieces) {
  for (const WeightsPiece& piece : pieces) model_->await_update(piece.tensor);
  for (const WeightsPiece& piece : pieces)
    download(arrays_[piece.tensor].front(), piece.offset, piece.values);
  synchronize();
}

void DeviceWeights::merge(std::span<const WeightsPiece> pieces) {
  std::size_t total = 0;
  for (const WeightsPiece& piece : pieces) {
    model_->await_update(piece.tensor);
    total += piece.values.size();
  }
  if (merged_.size() < total) merged_.resize(total);
  std::size_t at = 0;
  for (const WeightsPiece& piece : pieces) {
    const std::span own = std::span(merged_).subspan(at, piece.values.size());
    if (piece.keep != 0) download(arrays_[piece.tensor].front(), piece.offset, own);
    at += own.size();
  }
  synchronize();

  at = 0;
  for (const WeightsPiece& piece : pieces) {
    const std::span own = std::span(merged_).subspan(at, piece.values.size());
    merge_into(own, piece);
    upload(own.data(), own.size(), arrays_[piece.tensor].front(), piece.offset);
    // The layers read copies, which are all of one type.
    const Outputs copies = model_->weights_of(model_->graph().parameters()[piece.tensor]);
    const void* values = own.data();
    if (const DType type = copies.front().type; type != DType::kFloat32) {
      rounded_.resize(merged_.size() * size_of(type));
      values = &rounded_[at * size_of(type)];
      narrow(own, type, &rounded_[at * size_of(type)]);
    }
    for (const MutableTensorView& copy : copies) upload(values, own.size(), copy, piece.offset);
    at += own.size();
  }
  synchronize();
  if (total <= kMostKeptScratch) return;
  merged_ = std::vector<float>();
  rounded_ = std::vector<std::byte>();
}

void DeviceWeights::read_state(std::size_t tensor, std::size_t array, std::span<float> values) {
  download(arrays_[tensor][1 + array], 0, values);
  synchronize();
}

void DeviceWeights::write_state(std::size_t tensor, std::size_t array,
                                std::span<const float> values) {
  upload(values.data(), values.size(), arrays_[tensor][1 + array], 0);
  synchronize();
}

}  // namespace paceline
