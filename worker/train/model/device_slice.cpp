#include "worker/train/model/device_slice.h"

#include <algorithm>
#include <utility>

#include "common/base/error.h"

namespace paceline {

DeviceSlice::DeviceSlice(Device& device, const Graph& graph, ReplicaOptions options, KVStore& store,
                         Sharing sharing)
    : device_(&device),
      type_(options.type),
      image_bytes_(graph.input().size()),
      parameter_floats_(graph.parameter_floats()),
      weights_(array(store, sharing.weights, graph.parameter_floats())),
      gradients_(options.trains ? array(store, sharing.gradients, graph.parameter_floats())
                                : nullptr),
      metrics_(device.allocate(sizeof(BatchMetrics))),
      metrics_on_host_(Mapping::anonymous(2 * sizeof(BatchMetrics))),
      metrics_pin_(device.pin(metrics_on_host_.bytes())),
      uploads_(device.make_stream()),
      compute_(device.make_stream()) {
  const auto batch = static_cast<std::size_t>(std::max(options.batch, options.most_batch));
  for (InputBuffers& inputs : inputs_) {
    inputs.images = device.allocate(batch * image_bytes_);
    inputs.labels = device.allocate(batch * sizeof(std::int32_t));
    inputs.seeds = device.allocate(batch * sizeof(std::uint64_t));
  }
  if (type_ != DType::kFloat32 && !device.shares_host_memory()) {
    rounded_weights_ = device.allocate(parameter_floats_ * size_of(type_));
  }
  options.weights = weights_;
  options.rounded_weights = rounded_weights_.get();
  options.gradients = gradients_;
  replica_ = std::make_unique<Replica>(device, graph, options);
}

float* DeviceSlice::array(KVStore& store, bool shared, std::size_t floats) {
  if (shared && device_->shares_host_memory()) return store.allocate(floats).data();
  return reinterpret_cast<float*>(
      arrays_.emplace_back(device_->allocate(floats * sizeof(float))).get());
}

void DeviceSlice::set_weights(std::span<const float> flat) {
  uploads_->copy(flat.data(), weights_, flat.size_bytes());
  uploads_->synchronize();
}

void DeviceSlice::get_weights(std::span<float> flat) {
  uploads_->copy(weights_, flat.data(), flat.size_bytes());
  uploads_->synchronize();
}

void DeviceSlice::upload(const BatchView& samples) {
  InputBuffers& next = inputs_[1];
  next.count = samples.count;
  if (samples.count == 0) return;
  const auto count = static_cast<std::size_t>(samples.count);
  uploads_->copy(samples.images, next.images.get(), count * image_bytes_);
  uploads_->copy(samples.labels, next.labels.get(), count * sizeof(std::int32_t));
  uploads_->copy(samples.seeds, next.seeds.get(), count * sizeof(std::uint64_t));
}

void DeviceSlice::begin(bool training, int total) {
  std::swap(inputs_[0], inputs_[1]);
  const InputBuffers& inputs = inputs_[0];
  pass_.live = inputs.count;
  if (pass_.live == 0) return;
  // Scaled so that the sum over the worker's devices is the worker's mean.
  pass_ = {.training = training,
           .live = inputs.count,
           .images = reinterpret_cast<const std::uint8_t*>(inputs.images.get()),
           .labels = reinterpret_cast<const std::int32_t*>(inputs.labels.get()),
           .sample_seeds = reinterpret_cast<const std::uint64_t*>(inputs.seeds.get()),
           .gradient_scale = 1 / static_cast<float>(total),
           .statistics_scale = static_cast<float>(inputs.count) / static_cast<float>(total),
           .metrics = reinterpret_cast<BatchMetrics*>(metrics_.get())};
  replica_->begin(pass_);
}

void DeviceSlice::forward(std::size_t first_layer, std::size_t end_layer) {
  if (live() == 0) return;
  for (std::size_t layer = first_layer; layer < end_layer; ++layer) {
    replica_->forward(*compute_, layer);
  }
}

void DeviceSlice::scale_loss(float factor) {
  if (live() == 0) return;
  pass_.gradient_scale *= factor;
  replica_->begin(pass_);
}

void DeviceSlice::backward(std::size_t first_layer, std::size_t end_layer) {
  if (live() == 0) return;
  for (std::size_t layer = end_layer; layer-- > first_layer;) replica_->backward(*compute_, layer);
}

void DeviceSlice::set_aside(std::span<const Parameter> parameters) {
  if (live() == 0) return;
  if (!aside_) aside_ = device_->allocate(parameter_floats_ * sizeof(float));
  for (const Parameter& parameter : parameters) {
    float* sum = reinterpret_cast<float*>(aside_.get()) + parameter.offset;
    const float* gradient = gradients_ + parameter.offset;
    if (has_aside_) {
      const std::array<const void*, 2> terms{sum, gradient};
      compute_->sum(terms, DType::kFloat32, 1, sum, parameter.count);
    } else {
      compute_->copy(gradient, sum, parameter.count * sizeof(float));
    }
  }
  has_aside_ = true;
}

void DeviceSlice::merge(const Parameter& parameter, float factor) {
  if (!has_gradients()) return;
  float* gradient = gradients_ + parameter.offset;
  std::vector<const void*> terms;
  if (live() > 0) terms.push_back(gradient);
  if (has_aside_) terms.push_back(reinterpret_cast<float*>(aside_.get()) + parameter.offset);
  compute_->sum(terms, DType::kFloat32, factor, gradient, parameter.count);
}

void DeviceSlice::note_work(Accounts& accounts) {
  if (has_gradients()) compute_->then(accounts.device_work());
}

void DeviceSlice::mark(std::size_t bucket) {
  while (marks_.size() <= bucket) marks_.push_back(device_->make_event());
  compute_->record(*marks_[bucket]);
}

TensorView DeviceSlice::initial_weights(const Parameter& parameter) const {
  return {weights_ + parameter.offset, parameter.count, DType::kFloat32, device_};
}

MutableTensorView DeviceSlice::weights(const Parameter& parameter, const Event* ready) const {
  if (rounds_weights() && parameter.kind == ParameterKind::kWeight) {
    return {rounded_weights_.get() + parameter.offset * size_of(type_), parameter.count, type_,
            device_, ready};
  }
  return {weights_ + parameter.offset, parameter.count, DType::kFloat32, device_, ready};
}

TensorView DeviceSlice::gradient(const Parameter& parameter, const Event* ready) const {
  return {gradients_ + parameter.offset, parameter.count, DType::kFloat32, device_, ready};
}

void DeviceSlice::end_pass() {
  invariant(ended_.size() < 2, "a pass is finished before the next but one ends");
  if (live() == 0) return ended_.push_back({});
  auto* totals = reinterpret_cast<BatchMetrics*>(metrics_on_host_.bytes().data()) + passes_++ % 2;
  const auto over = std::make_shared<std::promise<std::string>>();
  ended_.push_back({totals, over->get_future()});
  compute_->copy(metrics_.get(), totals, sizeof(BatchMetrics));
  compute_->then([over](const std::string& failure) { over->set_value(failure); });
}

BatchMetrics DeviceSlice::finish() {
  EndedPass pass = std::move(ended_.front());
  ended_.pop_front();
  if (pass.metrics == nullptr) return {};
  if (const std::string failure = pass.failure.get(); !failure.empty()) throw Error(failure);
  return *pass.metrics;
}

}  // namespace paceline
