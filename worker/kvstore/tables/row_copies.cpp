#include "worker/kvstore/tables/row_copies.h"

#include <algorithm>
#include <numeric>
#include <vector>

namespace paceline {

void RowCopies::on_device(const TensorView& tensor, const std::function<void(Stream&)>& work) {
  const Accounts::Waiting waiting = accounts_->wait(Wait::kCopies);
  const std::lock_guard lock(mutex_);
  std::unique_ptr<Stream>& stream = streams_[tensor.device];
  if (!stream) stream = tensor.device->make_urgent_stream();
  if (tensor.ready != nullptr) stream->wait(*tensor.ready);
  work(*stream);
  stream->synchronize();
}

void RowCopies::read(const TensorView& from, std::uint64_t first, std::span<float> to) {
  if (to.empty()) return;
  const std::byte* source = static_cast<const std::byte*>(from.data) + first * size_of(from.type);
  if (from.device == nullptr) return widen(source, from.type, to);
  const std::size_t bytes = to.size() * size_of(from.type);
  if (from.type == DType::kFloat32)
    return on_device(from, [&](Stream& stream) { stream.copy(source, to.data(), bytes); });
  std::vector<std::byte> copied(bytes);
  on_device(from, [&](Stream& stream) { stream.copy(source, copied.data(), bytes); });
  widen(copied.data(), from.type, to);
}

void RowCopies::scatter(const RowsView& rows, std::size_t width, const MutableTensorView& to) {
  auto* const whole = static_cast<std::byte*>(to.data);
  const std::size_t row_bytes = width * size_of(to.type);
  const auto narrow_row = [&](std::size_t row, std::byte* target) {
    narrow(rows.values.subspan(row * width, width), to.type, target);
  };
  if (to.device == nullptr) {
    std::fill_n(whole, to.count * size_of(to.type), std::byte{0});
    for (std::size_t row = 0; row < rows.ids.size(); ++row)
      narrow_row(row, whole + rows.ids[row] * row_bytes);
    return;
  }

  // In ascending order, so that neighbours take one copy.
  std::vector<std::size_t> order(rows.ids.size());
  std::iota(order.begin(), order.end(), 0);
  const auto id_of = [&](std::size_t row) { return rows.ids[row]; };
  std::ranges::sort(order, {}, id_of);
  std::vector<std::byte> narrowed(order.size() * row_bytes);
  for (std::size_t i = 0; i < order.size(); ++i) narrow_row(order[i], &narrowed[i * row_bytes]);
  on_device(to, [&](Stream& stream) {
    stream.zero(whole, to.count * size_of(to.type));
    for (std::size_t first = 0, end = 0; first < order.size(); first = end) {
      const std::uint64_t id = id_of(order[first]);
      while (end < order.size() && id_of(order[end]) == id + (end - first)) ++end;
      stream.copy(&narrowed[first * row_bytes], whole + id * row_bytes, (end - first) * row_bytes);
    }
  });
}

}  // namespace paceline
