#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/program/checkpoint_options.h"
#include "common/program/member_config.h"
#include "common/tensor/codec.h"
#include "worker/train/config/data_flags.h"

namespace paceline {

// The worker's command line. What is empty was not given, and gets its default from the network and
// the data; see settings.h.
struct Flags : DataFlags {
  std::map<std::string, std::string> given;  // each flag as it was typed, with its value or ""

  std::string network;
  std::optional<int> num_layers;
  std::optional<float> dropout;
  std::string initializer = "default";
  bool zero_init_residual = false;
  std::string init_from;
  bool new_classifier = false;  // the last layer is not taken from `init_from`

  std::optional<int> batch_size;
  bool balance = false;
  std::optional<std::uint64_t> num_epochs;
  std::optional<std::uint64_t> max_steps;
  std::uint64_t seed = 0;
  std::string optimizer = "sgd";
  std::optional<double> lr;
  std::string lr_schedule;
  std::optional<double> lr_factor;
  std::string lr_step_epochs;
  std::optional<double> warmup_epochs;
  std::string warmup_strategy = "linear";
  std::optional<float> momentum;
  std::optional<float> weight_decay;
  bool no_wd_norm = false;
  std::optional<double> clip_grad_norm;
  float label_smoothing = 0;

  int top_k = 0;
  bool nll_loss = false;
  std::optional<std::uint64_t> disp_batches;
  std::string log_samples;
  bool allow_changes = false;  // from the run that is resumed

  std::vector<int> gpus;         // empty: CPU devices
  bool gpus_from_slots = false;  // the launcher chose them
  int cpu_devices = 1;
  std::optional<double> paced_rate;  // images a second for the whole worker, on one paced device
  // The rates that it changes to, by the number of passes that it has trained.
  std::map<std::uint64_t, double> paced_changes;
  DType dtype = DType::kFloat32;
  std::optional<float> loss_scale;
  bool deterministic = false;
  std::optional<int> compute_threads;
  std::string kv_store;
  std::string transport = "auto";
  DType wire_dtype = DType::kFloat32;
  Coding local_wire_type = Coding::kFloat32;  // with local steps, in place of that
  int local_steps = 0;                        // zero: every step is exchanged
  bool two_bit = false;                       // --gc-type 2bit
  float gc_threshold = 0.5F;
  std::optional<std::uint64_t> max_staleness;
  MemberConfig member;

  // MXNet's way to save weights, and to go on from them.
  std::string model_prefix;
  std::optional<std::uint64_t> save_period;  // epochs; none: 1
  std::optional<std::uint64_t> load_epoch;

  // For a worker that runs alone. In a job these belong to the scheduler.
  std::string out;
  bool overwrite = false;
  CheckpointOptions checkpoints;
  bool trace = false;
  std::optional<int> metrics_port;
  std::string metrics_host;  // empty: loopback

  int devices() const { return gpus.empty() ? cpu_devices : static_cast<int>(gpus.size()); }
};

// Also reads the launcher's variables. Returns nothing if it printed the help. Throws UsageError.
std::optional<Flags> parse_flags(const std::vector<std::string>& arguments);

}  // namespace paceline
