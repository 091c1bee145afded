#include "worker/kvstore/staging/resident_sums.h"

#include <cmath>

#include "common/base/error.h"
#include "common/protocol/wire_conversion.h"
#include "common/tensor/squares.h"

namespace paceline {
namespace {

std::size_t partials_of(const KeyCall& call) {
  return count_square_blocks(call.key->count) * kPartialSquares;
}

}  // namespace

BusyStreams ResidentSums::begin(std::span<KeyCall> calls) {
  BusyStreams busy;
  lanes_->begin_call();
  std::vector<ResidentRun<KeyCall>> runs;
  std::map<Lane*, std::vector<const KeyCall*>> measured;
  for (KeyCall& call : calls) {
    if (!applies_gradient(call)) continue;
    Lane& lane = lanes_->of(*call.key->home);
    lanes_->await_ready(call.values, &lane, busy);
    busy.insert(&lane.outward());
    if (!needs_no_sum(call)) add_to_runs(runs, lane, call);
    measured[&lane].push_back(&call);
  }
  for (const ResidentRun<KeyCall>& run : runs) hold_sum(run, busy);
  for (const auto& [lane, own] : measured) measure(*lane, own);
  return busy;
}

void ResidentSums::hold_sum(const ResidentRun<KeyCall>& run, BusyStreams& busy) {
  Device& home = run.lane->device();
  const TensorView& whole = run.values.front();
  Room& room = sums_[run.calls.front()->key->number];
  if (const std::size_t bytes = whole.count * sizeof(float); room.bytes < bytes) {
    room.on_device.reset();
    room.on_device = home.allocate(bytes);
    room.bytes = bytes;
  }
  auto* sum = reinterpret_cast<float*>(room.on_device.get());
  for (std::uint32_t slice = 0; slice < count_slices(whole.count); ++slice) {
    const auto [first, count] = slice_extent(whole.count, slice);
    run.lane->outward().sum(lanes_->collect(*run.lane, run.values, first, count, busy), whole.type,
                            1, sum + first, count);
  }
  for (KeyCall* call : run.calls) {
    call->values = {TensorView(sum, call->key->count, DType::kFloat32, &home)};
    sum += call->key->count;
  }
}

void ResidentSums::measure(Lane& lane, std::span<const KeyCall* const> calls) {
  std::size_t bytes = 0;
  for (const KeyCall* call : calls) bytes += partials_of(*call) * sizeof(double);
  Room& room = partials_[calls.front()->key->number];
  if (room.bytes < bytes) {
    room.pin.reset();
    room.on_device = lane.device().allocate(bytes);
    room.on_host = Mapping::anonymous(bytes);
    room.pin = lane.device().pin(room.on_host.bytes());
    room.bytes = bytes;
  }
  auto* on_device = reinterpret_cast<double*>(room.on_device.get());
  auto* copy = reinterpret_cast<double*>(room.on_host.bytes().data());
  std::vector<SquareSum> sums;
  std::size_t first = 0;
  for (const KeyCall* call : calls) {
    const TensorView& value = call->values.front();
    sums.push_back(
        {value.data, value.type, gradient_factor(call->request), value.count, on_device + first});
    partials_on_host_[call->key->number] = copy + first;
    first += partials_of(*call);
  }
  lane.outward().sum_squares(sums);
  lane.outward().copy(on_device, copy, bytes);
}

void ResidentSums::end(std::span<const KeyCall> calls) {
  for (const KeyCall& call : calls) {
    if (!applies_gradient(call)) continue;
    const KeyRequest& request = call.request;
    const std::span partials(partials_on_host_.at(call.key->number), partials_of(call));
    for (std::size_t block = 0; block < count_square_blocks(call.key->count); ++block) {
      const double sum =
          add_partial_squares(partials.subspan(block * kPartialSquares).first<kPartialSquares>());
      call.buffers.squares.get()[block] = sum;
      if (!std::isfinite(sum) && !request.optimizer.skips_overflow &&
          request.optimizer.rule != UpdateRule::kAssign) {
        throw Error(nonfinite_gradient_message(0, call.key->name, request.step.value()));
      }
    }
  }
}

}  // namespace paceline
