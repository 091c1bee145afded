#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/tensor/optimizer.h"
#include "worker/data/augment/augmentation.h"
#include "worker/kvstore/local/local_options.h"
#include "worker/kvstore/position/step_plan.h"
#include "worker/nn/networks.h"
#include "worker/range.h"
#include "worker/train/config/flags.h"
#include "worker/train/config/inheritance.h"
#include "worker/train/config/schedule.h"

namespace paceline {

// What defaults depend on, besides the flags.
struct RunContext {
  int workers = 1;        // for whom the global batch is meant
  int local_workers = 1;  // on this host, which share its cores and memory
  bool async = false;
  bool elastic = false;  // the job has --min-workers
  bool alone = false;    // with no daemons
  bool reduces_on_device = false;
  bool updates_on_device = false;
  int cores = 1;                           // of this host
  std::uint64_t samples = 0;               // to train on; zero without such data
  int classes = 0;                         // of the data; zero without any
  std::optional<ImageShape> native_shape;  // of raw images
  Inheritance inheritance;
  bool resumed = false;
  // Those of the run that is resumed.
  std::optional<std::uint64_t> global_batch;
  std::optional<double> warmup_epochs;
  std::optional<DType> dtype;
};

struct Preprocessing {
  Augmentation training;
  Augmentation validation;
  std::vector<float> mean;  // per channel, on the 0-255 scale
  std::vector<float> deviation;
  bool images_have_input_size = false;  // they are raw ones, so no resize was chosen
};

// A run with every default filled in.
struct Settings {
  NetworkOptions network;
  Preprocessing preprocessing;
  int batch = 0;       // the most that a worker takes in one pass, if shares are equal
  int most_batch = 0;  // that it has room for; more than `batch` only with --balance 1
  StepPlan plan;
  bool leases_steps = false;  // a step is one worker's batch, which it takes when it is free
  std::optional<LocalOptions> local_steps;
  Optimizer optimizer;  // the schedule gives its rate
  Schedule schedule;
  std::optional<float> loss_scale;  // at the start; none: the loss is not scaled
  bool decays_biases = false;       // and batch norm's shifts
  bool decays_norms = true;
  std::uint64_t log_every = 0;
  int compute_threads = 1;  // per device
  std::vector<std::string> warnings;
};

// What Settings::leases_steps is going to be.
bool leases_steps(const Flags& flags, const RunContext& context);

// Throws UsageError if the flags contradict each other or the data.
Settings choose_settings(const Flags& flags, const RunContext& context);

}  // namespace paceline
