#pragma once

// Values and sums by channel, laid out for the loops of channel_loops.h.

#include <cstddef>
#include <vector>

#include "worker/device/cpu/parallel.h"

namespace paceline::cpu {

// A whole number of pixels that is long enough to keep vector units busy, in elements. Loops over
// an NHWC array take it in rows of this width, so that they are fast for any number of channels.
std::size_t row_width(std::size_t channels);

// One value for each channel, repeated to fill a row.
class ChannelValues {
 public:
  explicit ChannelValues(std::size_t channels) : channels_(channels), row_(row_width(channels)) {}

  void set(std::size_t channel, double value) {
    for (std::size_t i = channel; i < row_.size(); i += channels_)
      row_[i] = static_cast<float>(value);
  }

  float operator[](std::size_t channel) const { return row_[channel]; }
  const float* row() const { return row_.data(); }

 private:
  std::size_t channels_;
  std::vector<float> row_;
};

// One sum for each channel, kept as a row of partial sums for each thread of parallel_for.
class ChannelSums {
 public:
  explicit ChannelSums(std::size_t channels) : channels_(channels), width_(row_width(channels)) {}

  void clear() { rows_.assign(thread_count() * width_, 0.0); }
  double* row(const Subrange& range) { return &rows_[range.index * width_]; }

  // Adds in a fixed order, so that the result does not depend on the threads' timing.
  double total(std::size_t channel) const;

 private:
  std::size_t channels_;
  std::size_t width_;
  std::vector<double> rows_;
};

}  // namespace paceline::cpu
