#pragma once

#include <cuda_runtime_api.h>

#include <variant>

#include "worker/device/cuda/kernels/activation.h"
#include "worker/device/cuda/kernels/arrays.h"
#include "worker/device/cuda/kernels/batch_norm.h"
#include "worker/device/cuda/kernels/convolution.h"
#include "worker/device/cuda/kernels/fold.h"
#include "worker/device/cuda/kernels/loss.h"
#include "worker/device/cuda/kernels/neighbours.h"
#include "worker/device/cuda/kernels/squares.h"
#include "worker/device/cuda/kernels/update.h"

namespace paceline::cuda {

using AnyKernel = std::variant<
    kernels::Sum, kernels::CheckGradients, kernels::Update, kernels::SumSquares, kernels::Repack,
    kernels::Fold, kernels::Unfold, kernels::FillRandom, kernels::Normalize, kernels::Add,
    kernels::ConvolutionReference, kernels::Dropout, kernels::Activate, kernels::Deactivate,
    kernels::NormBatchStatistics, kernels::NormRunningStatistics, kernels::NormApply,
    kernels::NormParameterGradients, kernels::NormInputGradient, kernels::MaxPool,
    kernels::MaxPoolGradient, kernels::AveragePool, kernels::ResponseNorm, kernels::LossShares,
    kernels::SampleLosses, kernels::LossTotals, kernels::LossGradient>;

// Each multiprocessor holds at least this many threads of any kernel at once.
inline constexpr Index kResidentThreads = 512;

// Queues the kernel on `stream`, whose device is the current one.
cudaError_t launch(cudaStream_t stream, const AnyKernel& kernel);

}  // namespace paceline::cuda
