#pragma once

#include <cuda_runtime_api.h>

#include <variant>

#include "worker/device/cuda/kernels/activation.h"
#include "worker/device/cuda/kernels/arrays.h"
#include "worker/device/cuda/kernels/batch_norm.h"
#include "worker/device/cuda/kernels/convolution.h"
#include "worker/device/cuda/kernels/loss.h"
#include "worker/device/cuda/kernels/neighbours.h"
#include "worker/device/cuda/kernels/update.h"

namespace paceline::cuda {

using Job =
    std::variant<jobs::Sum, jobs::CheckGradients, jobs::Update, jobs::Repack, jobs::FillRandom,
                 jobs::Normalize, jobs::Add, jobs::PadRows, jobs::ConvolutionReference,
                 jobs::Dropout, jobs::Activate, jobs::Deactivate, jobs::NormBatchStatistics,
                 jobs::NormRunningStatistics, jobs::NormApply, jobs::NormParameterGradients,
                 jobs::NormInputGradient, jobs::MaxPool, jobs::MaxPoolGradient, jobs::AveragePool,
                 jobs::ResponseNorm, jobs::LossShares, jobs::SampleLosses, jobs::LossTotals,
                 jobs::LossGradient>;

// Each multiprocessor holds at least this many threads of any job at once.
inline constexpr Index kResidentThreads = 512;

// Queues the job on `stream`, whose device is the current one.
cudaError_t launch(cudaStream_t stream, const Job& job);

}  // namespace paceline::cuda
