#include "worker/train/model/model.h"

#include <algorithm>
#include <utility>

#include "common/base/error.h"

namespace paceline {
namespace {

constexpr Optimizer kStatisticsRule{.rule = UpdateRule::kRunningAverage,
                                    .momentum = kStatisticsMomentum};

}  // namespace

Model::Model(const Graph& graph, const Flags& flags, const Settings& settings,
             std::span<Device* const> devices, KVStore& store)
    : graph_(&graph),
      settings_(&settings),
      store_(&store),
      buckets_(plan_buckets(graph)),
      tickets_(buckets_.size()),
      slices_(devices.size()),
      runs_ahead_(!devices.front()->shares_host_memory()),
      threads_(devices.size(), runs_ahead_),
      loss_scale_(settings.loss_scale),
      // Under a bound each step refreshes, so the weights of a reply would never be used.
      replies_with_weights_(!flags.max_staleness),
      max_norm_(flags.clip_grad_norm) {
  const int count = static_cast<int>(devices.size());
  threads_.for_each([&](std::size_t index) {
    const Range share = slice_of({0, static_cast<std::uint64_t>(settings.batch)}, count, index);
    const Range most = slice_of({0, static_cast<std::uint64_t>(settings.most_batch)}, count, index);
    const ReplicaOptions options{.batch = static_cast<int>(share.size()),
                                 .mean = settings.preprocessing.mean,
                                 .deviation = settings.preprocessing.deviation,
                                 .label_smoothing = flags.label_smoothing,
                                 .top_k = flags.top_k,
                                 .trains = settings.plan.steps() > 0,
                                 .type = flags.dtype,
                                 .most_batch = static_cast<int>(most.size())};
    // The gradients of several devices are summed into the store's memory anyway.
    const DeviceSlice::Sharing sharing{.weights = index == 0, .gradients = count == 1};
    slices_[index] = std::make_unique<DeviceSlice>(*devices[index], graph, options, store, sharing);
  });
}

void Model::initialize(std::span<const float> flat) {
  if (!flat.empty()) slices_.front()->set_weights(flat);
  std::vector<KeyInit> keys;
  for (const Parameter& parameter : graph_->parameters()) {
    keys.push_back({parameter.name, slices_.front()->initial_weights(parameter), parameter.layout,
                    std::nullopt, parameter.counter_name});
    if (is_running_statistic(parameter.kind)) keys.back().optimizer = kStatisticsRule;
  }
  // So that a store whose keys live on a device makes their state now, not in the first step.
  if (settings_->plan.steps() > 0) store_->set_optimizer(settings_->optimizer);
  store_->init(keys);
  // A joiner has to wait for its turn.
  if (!store_->joined_late()) pull();
}

Outputs Model::weights_of(const Parameter& parameter) const {
  Outputs outputs;
  for (const auto& slice : slices_) outputs.push_back(slice->weights(parameter));
  return outputs;
}

void Model::pull() {
  for (const Parameter& parameter : graph_->parameters()) {
    store_->pull(parameter.name, weights_of(parameter));
  }
  store_->wait_all();
}

// A push of weight zero changes nothing, and unlike a pull its reply is compensated for staleness.
void Model::refresh(std::uint64_t step, double learning_rate) {
  for (std::size_t bucket = 0; bucket < buckets_.size(); ++bucket) {
    std::vector<PushPull> items;
    for (const Parameter& parameter : parameters_of(bucket)) {
      items.push_back({.key = parameter.name,
                       .outputs = weights_of(parameter),
                       .options = options_for(parameter, bucket, step, learning_rate)});
      items.back().options.weight = 0;
      items.back().options.optimizer.value().skips_overflow = false;
    }
    tickets_[bucket] = store_->pushpull(std::move(items));
  }
}

std::vector<float> Model::weights() {
  std::vector<float> flat(graph_->parameter_floats());
  if (!slices_.front()->rounds_weights()) {
    slices_.front()->get_weights(flat);
    return flat;
  }
  std::vector<Pull> pulls;
  for (const Parameter& parameter : graph_->parameters()) {
    pulls.push_back({parameter.name, std::span(flat).subspan(parameter.offset, parameter.count)});
  }
  store_->pull_bucket(std::move(pulls)).wait();
  return flat;
}

void Model::upload(const BatchView& batch) {
  const int count = static_cast<int>(slices_.size());
  for (int index = 0; index < count; ++index) {
    const Range share = slice_of({0, static_cast<std::uint64_t>(batch.count)}, count, index);
    slices_[index]->upload({static_cast<int>(share.size()),
                            batch.images + share.begin * graph_->input().size(),
                            batch.labels + share.begin, batch.seeds + share.begin});
  }
  for (const auto& slice : slices_) slice->await_upload();
  uploaded_ = batch.count;
}

std::size_t Model::first_layer(std::size_t bucket) const {
  return bucket < buckets_.size() ? buckets_[bucket].first_layer : graph_->layers().size();
}

std::span<const Parameter> Model::parameters_of(std::size_t bucket) const {
  const auto& [layer, first, end] = buckets_[bucket];
  return std::span(graph_->parameters()).subspan(first, end - first);
}

void Model::note_work() {
  for (const auto& slice : slices_) slice->note_work(*accounts_);
}

void Model::await(const Ticket& ticket) {
  if (!ticket.done()) note_work();
  ticket.wait();
}

void Model::await_update(std::size_t parameter) {
  const auto bucket = std::ranges::upper_bound(buckets_, parameter, {}, &Bucket::end_parameter);
  await(tickets_[bucket - buckets_.begin()]);
}

// Where the update runs on the devices, their streams wait for it, and the host only once all of
// forward is queued.
void Model::run_forward(bool training, int total) {
  unfinished_.push_back(uploaded_);
  threads_.for_each([&](std::size_t index) {
    slices_[index]->begin(training, total);
    slices_[index]->forward(0, first_layer(0));
  });
  for (std::size_t bucket = 0; bucket < buckets_.size(); ++bucket) {
    const Ticket& ticket = tickets_[bucket];
    const bool streams_wait = runs_ahead_ && ticket.stays_on_devices();
    if (!streams_wait) await(ticket);
    threads_.for_each([&](std::size_t index) {
      if (streams_wait) slices_[index]->follow(ticket);
      slices_[index]->forward(first_layer(bucket), first_layer(bucket + 1));
    });
  }
  for (const Ticket& ticket : tickets_) await(ticket);
}

void Model::evaluate() {
  run_forward(false, uploaded_);
  for (const auto& slice : slices_) slice->end_pass();
}

// Every reply of the last step is in, so all sync workers change the scale together.
void Model::conclude_step() {
  const std::optional<WholeStep> step = std::exchange(whole_step_, std::nullopt);
  if (!step) return;
  const bool overflowed = commit_.overflowed();
  gradient_norm_ = max_norm_ && !overflowed ? std::optional(step->norm()) : std::nullopt;
  if (loss_scale_) loss_scale_->after_step(overflowed);
}

void Model::wait_for_exchange() {
  store_->wait_all();
  conclude_step();
}

void Model::forward(const PassRole& role) {
  role_ = role;
  if (role.first) {
    step_samples_ = 0;
    for (const auto& slice : slices_) slice->begin_step();
  }
  step_samples_ += uploaded_;
  // Damaged samples may yet be missing from later passes, which `backward` makes up for.
  run_forward(true, role.first && role.last ? uploaded_ : static_cast<int>(role.share));
  conclude_step();
  if (loss_scale_) {
    for (const auto& slice : slices_) slice->scale_loss(loss_scale_->value());
  }
}

void Model::backward(std::uint64_t step, double learning_rate) {
  const bool merges = role_.last && !role_.first && step_samples_ > 0;
  const float factor =
      merges ? static_cast<float>(role_.share) / static_cast<float>(step_samples_) : 1;
  if (role_.last && (max_norm_ || loss_scale_)) whole_step_.emplace();
  for (std::size_t bucket = buckets_.size(); bucket-- > 0;) {
    threads_.for_each([&](std::size_t index) {
      DeviceSlice& slice = *slices_[index];
      slice.backward(first_layer(bucket), first_layer(bucket + 1));
      if (merges) {
        for (const Parameter& parameter : parameters_of(bucket)) slice.merge(parameter, factor);
      }
      if (role_.last) slice.mark(bucket);
    });
    if (role_.last) exchange(bucket, step, learning_rate);
  }
  if (!role_.last) {
    threads_.for_each([&](std::size_t index) { slices_[index]->set_aside(graph_->parameters()); });
  }
  if (whole_step_) commit_ = store_->commit(*whole_step_, {.max_norm = max_norm_});
  note_work();
  for (const auto& slice : slices_) slice->end_pass();
}

Optimizer Model::optimizer_for(const Parameter& parameter, double learning_rate) const {
  const ParameterKind kind = parameter.kind;
  Optimizer optimizer = is_running_statistic(kind) ? kStatisticsRule : settings_->optimizer;
  optimizer.skips_overflow = loss_scale_.has_value();
  if (is_running_statistic(kind)) return optimizer;
  optimizer.learning_rate = static_cast<float>(learning_rate);
  optimizer.rescale /= loss_scale();
  const bool bias = kind == ParameterKind::kBias || kind == ParameterKind::kNormShift;
  const bool norm = kind == ParameterKind::kNormScale || kind == ParameterKind::kNormShift;
  if ((bias && !settings_->decays_biases) || (norm && !settings_->decays_norms)) {
    optimizer.weight_decay = 0;
  }
  return optimizer;
}

PushOptions Model::options_for(const Parameter& parameter, std::size_t bucket, std::uint64_t step,
                               double learning_rate) const {
  return {.priority = -static_cast<int>(bucket),
          .weight = static_cast<double>(step_samples_),
          .reduction = Reduction::kMean,
          .optimizer = optimizer_for(parameter, learning_rate),
          .step = step};
}

void Model::exchange(std::size_t bucket, std::uint64_t step, double learning_rate) {
  std::vector<PushPull> items;
  for (const Parameter& parameter : parameters_of(bucket)) {
    PushPull item{.key = parameter.name,
                  .options = options_for(parameter, bucket, step, learning_rate)};
    item.options.whole_step = whole_step_;
    for (const auto& slice : slices_) {
      const Event* ready = slice->event(bucket);
      if (slice->has_gradients()) item.values.push_back(slice->gradient(parameter, ready));
      if (replies_with_weights_) item.outputs.push_back(slice->weights(parameter, ready));
    }
    items.push_back(std::move(item));
  }
  tickets_[bucket] = store_->pushpull(std::move(items));
}

Score Model::finish() {
  invariant(!unfinished_.empty(), "only a pass that was queued is finished");
  Score score{.samples = static_cast<std::uint64_t>(unfinished_.front())};
  unfinished_.pop_front();
  for (const auto& slice : slices_) {
    const BatchMetrics metrics = slice->finish();
    score += {0, metrics.loss, metrics.top_1, metrics.top_k};
  }
  return score;
}

void abandon(KVStore& store, const std::exception& error) {
  store.abort(explain(error));
  try {
    store.wait_all();
  } catch (const std::exception&) {
    // The failure comes back only once the devices are idle.
  }
}

}  // namespace paceline
