#include "worker/device/cpu/matrix.h"

#include <oneapi/dnnl/dnnl.h>

#include <utility>

#include "common/base/error.h"

namespace paceline::cpu {

Matrix Matrix::transpose() const {
  Matrix result = *this;
  std::swap(result.rows_, result.columns_);
  result.transposed_ = !transposed_;
  return result;
}

Matrix Matrix::row_range(std::size_t begin, std::size_t end) const {
  Matrix result = *this;
  result.values_ += transposed_ ? begin : begin * pitch_;
  result.rows_ = end - begin;
  return result;
}

void multiply(const Matrix& left, const Matrix& right, float* result, bool accumulates) {
  invariant(left.columns_ == right.rows_, "the sides of a matrix product must agree");
  const auto dim = [](std::size_t value) { return static_cast<dnnl_dim_t>(value); };
  const dnnl_status_t status = dnnl_sgemm(
      left.transposed_ ? 'T' : 'N', right.transposed_ ? 'T' : 'N', dim(left.rows_),
      dim(right.columns_), dim(left.columns_), 1, left.values_, dim(left.pitch_), right.values_,
      dim(right.pitch_), accumulates ? 1 : 0, result, dim(right.columns_));
  if (status != dnnl_success) {
    fail("oneDNN could not multiply matrices of {}x{} and {}x{}: {}", left.rows_, left.columns_,
         right.rows_, right.columns_,
         status == dnnl_out_of_memory ? "out of memory" : "internal error");
  }
}

}  // namespace paceline::cpu
