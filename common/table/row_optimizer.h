#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace paceline {

// What a table does to the rows that a round names. Other rows and their state stay as they are.
// With g the rescaled sum, d = g + weight_decay * w, and t the table's number of updates:
enum class RowRule : std::uint8_t {
  kAssign,          // w = g. As in MXNet, this one also clears all other rows.
  kSgd,             // m = momentum * m + d;  w -= lr * m
  kNag,             // m = momentum * m + d;  w -= lr * (d + momentum * m)
  kAdagrad,         // s += d * d;  w -= lr / (1 + (t - 1) * rate_decay) * d / (sqrt(s) + epsilon)
  kRowwiseAdagrad,  // the same, with one s for the row, which gains the mean of d * d
  kSparseAdam,      // moments of d; epsilon is added before the bias correction
};

// In double, because PyTorch works out its factors so.
struct RowOptimizer {
  RowRule rule = RowRule::kSgd;
  double learning_rate = 0.01;
  double momentum = 0;
  double weight_decay = 0;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double rate_decay = 0;
  double initial_accumulator = 0;  // Adagrad's first s
  double rescale = 1;

  bool operator==(const RowOptimizer&) const = default;
};

// Of the state that each row has beside its values.
struct StateShape {
  std::uint32_t arrays = 0;
  std::uint32_t width = 0;  // of each

  std::size_t values() const { return std::size_t{arrays} * width; }
  bool operator==(const StateShape&) const = default;
};

StateShape state_shape(const RowOptimizer& optimizer, std::uint32_t width);

// Every number of a row's state, before the row's first update.
float first_state(const RowOptimizer& optimizer);

// Whether one can go on with the other's state.
bool share_state(const RowOptimizer& one, const RowOptimizer& other);

// What is wrong with it, or nothing.
std::string find_flaw(const RowOptimizer& optimizer);
// Throws UsageError, which names the table.
void validate(const RowOptimizer& optimizer, const std::string& name);

}  // namespace paceline
