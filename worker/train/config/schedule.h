#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace paceline {

// The learning rate, as a function of the data that the whole job has used. It is the same for any
// number of workers and devices, and in async mode.
struct Schedule {
  enum class Kind : std::uint8_t { kConstant, kStep, kPolynomial, kCosine };

  Kind kind = Kind::kConstant;
  double base = 0;
  double epochs = 1;                // where polynomial and cosine reach zero
  std::vector<double> drop_epochs;  // of the step schedule
  double factor = 0.1;              // at each drop
  double power = 2;                 // of the polynomial
  double warmup_epochs = 0;
  double warmup_power = 1;

  // For the batch that takes the job from `begin` to `end` epochs. Warm-up goes by `end`, so that
  // the first step already moves, and multiplies the rest.
  double rate(double begin, double end) const;

  // How many drops lie at or before `epoch`.
  int drops(double epoch) const;

  std::string describe() const;
};

}  // namespace paceline
