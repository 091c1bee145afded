#pragma once

// What we compute ourselves around cuDNN's convolutions.

#include "worker/device/cuda/kernels/convolution_problem.h"
#include "worker/device/cuda/kernels/grid.h"

namespace paceline::cuda::kernels {

// Computes chosen elements of a convolution's result from the definition, without bias or ReLU.
// `parts` neighbouring threads share the terms of each, and each leaves its sum in `sums`.
struct ConvolutionReference {
  Grid grid;
  ConvolutionForm form;
  Direction direction = Direction::kOutput;
  ConvolutionArrays arrays;
  const Index* elements = nullptr;
  Index terms = 0;
  Index parts = 1;
  float* sums = nullptr;

  // A place in an NHWC array, or in the OHWI weights.
  struct Coordinates {
    int n, y, x, c;
  };

  PACELINE_HOST_DEVICE static Coordinates coordinates_of(Index i, const ImageShape& shape) {
    const auto index = static_cast<int>(i);
    const int pixel = index / shape.channels;
    return {pixel / shape.width / shape.height, pixel / shape.width % shape.height,
            pixel % shape.width, index % shape.channels};
  }

  // Zero outside the image.
  template <typename T>
  PACELINE_HOST_DEVICE static float at(const void* array, const ImageShape& shape, Coordinates p) {
    if (p.y < 0 || p.y >= shape.height || p.x < 0 || p.x >= shape.width) return 0;
    return read<T>(array, ((p.n * shape.height + p.y) * shape.width + p.x) * shape.channels + p.c);
  }

  // The input that the weight `w` meets for the output `o`.
  template <typename T>
  PACELINE_HOST_DEVICE float input_for(Coordinates o, Coordinates w) const {
    const Window& window = form.window;
    return at<T>(arrays.input, form.input,
                 {o.n, o.y * window.stride + w.y - window.padding,
                  o.x * window.stride + w.x - window.padding, w.c});
  }

  template <typename T>
  PACELINE_HOST_DEVICE float product(Index element, Index term) const {
    const Window& window = form.window;
    const ImageShape filter = form.filter();
    if (direction == Direction::kOutput) {
      const Coordinates o = coordinates_of(element, form.output);
      Coordinates w = coordinates_of(term, filter);
      w.n = o.c;
      return input_for<T>(o, w) * at<T>(arrays.weights, filter, w);
    }
    if (direction == Direction::kWeights) {
      const Coordinates w = coordinates_of(element, filter);
      Coordinates o = coordinates_of(term, {1, form.output.height, form.output.width});
      o.c = w.n;
      return input_for<T>(o, w) * at<T>(arrays.output, form.output, o);
    }
    const Coordinates in = coordinates_of(element, form.input);
    Coordinates w = coordinates_of(term, {1, window.size, window.size});
    w.c = in.c;
    const int down = in.y + window.padding - w.y;
    const int across = in.x + window.padding - w.x;
    if (down % window.stride != 0 || across % window.stride != 0) return 0;
    return at<T>(arrays.weights, filter, w) *
           at<T>(arrays.output, form.output,
                 {in.n, down / window.stride, across / window.stride, w.n});
  }

  template <typename T>
  PACELINE_HOST_DEVICE void run(Index i) const {
    float sum = 0;
    for (Index term = i % parts; term < terms; term += parts) {
      sum += product<T>(elements[i / parts], term);
    }
    sums[i] = sum;
  }
};

}  // namespace paceline::cuda::kernels
