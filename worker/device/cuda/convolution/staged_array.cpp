#include "worker/device/cuda/convolution/staged_array.h"

namespace paceline::cuda {

const void* StagedArray::bring(CudaStream& stream, const void* array) const {
  if (folding) {
    invariant(own.type == wanted.type, "folding keeps the type");
    stream.run(kernels::Fold{over_packs(own.type, rows * wanted.width, wanted.width), *folding,
                             array, staged()});
  } else if (differs()) {
    repack(stream, array, own, staged(), wanted, false);
  }
  return address(array);
}

void StagedArray::take_back(CudaStream& stream, void* array, bool accumulates) const {
  if (folding) {
    const std::size_t images = rows * wanted.width / folding->folded.size();
    stream.run(kernels::Unfold{{static_cast<Index>(images * folding->plain.size()), wanted.type},
                               *folding,
                               staged(),
                               array,
                               own.type != wanted.type,
                               accumulates});
  } else if (differs()) {
    repack(stream, staged(), wanted, array, own, accumulates);
  }
}

void StagedArray::repack(CudaStream& stream, const void* from, Layout source, void* to,
                         Layout target, bool accumulates) const {
  const DType type = source.type == DType::kFloat32 ? target.type : source.type;
  const std::size_t count = rows * target.width;
  stream.run(kernels::Repack{over_packs(type, count, count), from, to,
                             static_cast<Index>(source.width), static_cast<Index>(target.width),
                             source.type != type, target.type != type, accumulates});
}

}  // namespace paceline::cuda
