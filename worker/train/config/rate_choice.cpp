#include "worker/train/config/rate_choice.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace paceline {
namespace {

constexpr float kReferenceMomentum = 0.9F;

// Even with compensation, late gradients are stable only up to about a quarter of the rate that a
// sync step bears. Those of mlp and convnet were found on Fashion-MNIST. The large networks' are a
// quarter of the rate for a batch of 8192, where published recipes end.
double highest_async_rate(const std::string& network) {
  if (is_small_network(network)) return network == "mlp" ? 0.1 : 0.03;
  return network.starts_with("resnet") ? 0.8 : 0.08;
}

double sync_rate(const RateBasis& basis) {
  const double scale = basis.samples_at_once() / kReferenceBatch;
  if (is_small_network(basis.network)) return std::min(0.1 * scale, 0.2);
  // The others have no batch norm, and diverge at a ResNet's rate.
  return (basis.network.starts_with("resnet") ? 0.1 : 0.01) * scale;
}

double rate_of_one_update(const RateBasis& basis) {
  if (basis.concurrent == 1) return sync_rate(basis);
  return std::min(sync_rate(basis), highest_async_rate(basis.network)) / basis.concurrent;
}

}  // namespace

bool is_small_network(const std::string& network) {
  return network == "mlp" || network == "lenet" || network == "convnet";
}

// A residual delays large gradients, and momentum on top of that delay diverges.
float usual_momentum(const RateBasis& basis) { return basis.two_bit ? 0 : kReferenceMomentum; }

double usual_rate(const Flags& flags, const RateBasis& basis) {
  if (flags.optimizer.starts_with("adam")) return 1e-3 / std::sqrt(basis.concurrent);
  // Half of what the usual momentum would have added.
  const double makeup = basis.two_bit && flags.momentum.value_or(0) == 0 ? 5 : 1;
  return makeup * rate_of_one_update(basis);
}

std::optional<std::string> compression_warning(const Flags& flags) {
  const bool inert = flags.optimizer.starts_with("adam") || flags.momentum.value_or(0) > 0.5F;
  if (!flags.two_bit || !inert) return std::nullopt;
  return "--gc-type 2bit delays large gradients, and momentum or Adam on top of that can learn "
         "badly. The default, sgd with --mom 0, is safer.";
}

std::optional<std::string> rate_warning(const Flags& flags, const RateBasis& basis) {
  // Adam's rate hardly follows the batch, and fine-tuning takes small rates on purpose.
  if (flags.lr.value_or(0) == 0 || flags.optimizer.starts_with("adam") ||
      !flags.init_from.empty()) {
    return std::nullopt;
  }
  const double usual = usual_rate(flags, basis);
  const double ratio = *flags.lr / usual;
  const bool async = basis.concurrent > 1;
  const bool low = static_cast<double>(basis.batch) >= 2 * kReferenceBatch && ratio < 0.501;
  if (!low && ratio < (async ? 2.99 : 7.99)) return std::nullopt;
  const std::string size =
      async ? fmt::format("{} async workers with batches of {}", basis.concurrent, basis.batch)
            : fmt::format("a global batch of {}", basis.batch);
  return fmt::format(
      "--lr {:g} looks unscaled for {}. It is used as given; for {}, about {:.3g} is usual there.",
      *flags.lr, size, basis.network, usual);
}

}  // namespace paceline
