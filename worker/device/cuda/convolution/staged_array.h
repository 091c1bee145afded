#pragma once

#include <cstddef>
#include <optional>

#include "worker/device/cuda/cuda_stream.h"

namespace paceline::cuda {

// An array that a layer stores in one layout and cuDNN wants in another.
struct StagedArray {
  // As rows.
  struct Layout {
    DType type;
    int width;

    bool operator==(const Layout&) const = default;
  };

  Layout own;
  Layout wanted;
  std::size_t rows;  // as it is wanted
  Scratch& scratch;
  std::optional<kernels::Folding> folding = {};  // whose folded array has the wanted layout

  // Where cuDNN finds or puts the array.
  template <typename Void>
  Void* address(Void* array) const {
    return differs() ? staged() : array;
  }

  const void* bring(CudaStream& stream, const void* array) const;
  void take_back(CudaStream& stream, void* array, bool accumulates = false) const;

 private:
  bool differs() const { return folding || own != wanted; }
  void* staged() const { return scratch.reserve(rows * wanted.width * size_of(wanted.type)); }
  void repack(CudaStream& stream, const void* from, Layout source, void* to, Layout target,
              bool accumulates) const;
};

}  // namespace paceline::cuda
