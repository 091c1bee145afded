#include "common/tensor/torch_rounding.h"

#include <array>
#include <charconv>

namespace paceline {
namespace {

// The double of the shortest decimal that gives `value`: 0.999 for 0.999F, and not 0.99900001.
// That is what a script held, if it wrote the number with up to six digits.
double as_written(float value) {
  std::array<char, 32> text{};
  const char* end = std::to_chars(text.data(), text.data() + text.size(), value).ptr;
  double written = value;
  std::from_chars(text.data(), end, written);
  return written;
}

}  // namespace

TorchAdamStep prepare_torch_adam(const Optimizer& optimizer, std::uint64_t number) {
  const auto t = static_cast<double>(number);
  const double rate = as_written(optimizer.learning_rate);
  const double beta1 = as_written(optimizer.beta1);
  const double beta2 = as_written(optimizer.beta2);
  const bool decoupled = optimizer.rule == UpdateRule::kAdamW;
  return {
      .coupled_decay = decoupled ? 0 : optimizer.weight_decay,
      .shrink = decoupled ? static_cast<float>(1 - rate * as_written(optimizer.weight_decay)) : 1,
      .first_gain = static_cast<float>(1 - beta1),
      .beta2 = optimizer.beta2,
      .second_gain = static_cast<float>(1 - beta2),
      .second_correction = static_cast<float>(std::sqrt(1 - std::pow(beta2, t))),
      .epsilon = optimizer.epsilon,
      .rate = static_cast<float>(rate / (1 - std::pow(beta1, t)))};
}

}  // namespace paceline
