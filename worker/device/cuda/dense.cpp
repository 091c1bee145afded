#include "worker/device/cuda/libraries/cublas_library.h"
#include "worker/device/cuda/trial.h"

namespace paceline::cuda {
namespace {

cudaDataType_t blas_type(DType type) {
  if (type == DType::kFloat32) return CUDA_R_32F;
  return type == DType::kFloat16 ? CUDA_R_16F : CUDA_R_16BF;
}

// cuBLAS reads by columns, so it sees the input as depth x samples, the output as units x samples
// and the weights as depth x units.
class DenseKernel final : public CudaKernel {
 public:
  DenseKernel(Gpu& gpu, const Dense& operation, const KernelSpec& spec)
      : CudaKernel(gpu, spec),
        activation_(operation.activation),
        depth_(static_cast<int>(spec.input.size())),
        units_(operation.units) {}

  std::string method() const override { return "cuBLAS"; }

 private:
  struct Factor {
    const void* values;
    int rows;  // as stored
    cublasOperation_t operation = CUBLAS_OP_N;
  };

  struct Product {
    void* values;
    DType type;
    int rows;
    int columns;
  };

  // With float32 sums, 16-bit factors may give a product of their own type or of float32.
  void multiply(const Factor& a, const Factor& b, int inner, const Product& c) const {
    const cudaDataType_t type = blas_type(spec().type);
    const bool tf32 = type == CUDA_R_32F && gpu().properties.major >= 8;
    PACELINE_CUBLAS(cublasGemmEx, gpu().layers().cublas(), a.operation, b.operation, c.rows,
                    c.columns, inner, &kOne, a.values, type, a.rows, b.values, type, b.rows, &kZero,
                    c.values, blas_type(c.type), c.rows,
                    tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
  }

  void run_forward(const Launch& launch) override {
    multiply({product_weights(launch), depth_, CUBLAS_OP_T}, {launch.input, depth_}, depth_,
             {launch.output, spec().type, units_, launch.pass.live});
    activate(launch, activation_);
  }

  void run_backward(const Launch& launch) override {
    deactivate(launch, activation_);
    multiply({launch.input, depth_}, {launch.output_gradient, units_, CUBLAS_OP_T},
             launch.pass.live, {launch.gradients.weight, DType::kFloat32, depth_, units_});
    if (launch.input_gradient == nullptr) return;
    multiply({product_weights(launch), depth_}, {launch.output_gradient, units_}, units_,
             {launch.input_gradient, spec().type, depth_, launch.pass.live});
  }

  Activation activation_;
  int depth_;
  int units_;
};

}  // namespace

std::unique_ptr<Kernel> make_kernel(Gpu& gpu, const Dense& op, const KernelSpec& spec) {
  auto kernel = std::make_unique<DenseKernel>(gpu, op, spec);
  Trial(gpu, spec).run(*kernel);
  return kernel;
}

}  // namespace paceline::cuda
