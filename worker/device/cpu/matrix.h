#pragma once

#include <cstddef>

namespace paceline::cpu {

class Matrix;

// Sets the packed matrix `result` to, or raises it by, left * right. It uses the stream's
// threads, unless it is called from within parallel_for.
void multiply(const Matrix& left, const Matrix& right, float* result, bool accumulates = false);

// A view of a matrix.
class Matrix {
 public:
  // Row-major, with packed rows.
  Matrix(const float* values, std::size_t rows, std::size_t columns)
      : values_(values), rows_(rows), columns_(columns), pitch_(columns) {}

  std::size_t rows() const { return rows_; }
  std::size_t columns() const { return columns_; }

  Matrix transpose() const;
  Matrix row_range(std::size_t begin, std::size_t end) const;

  friend void multiply(const Matrix& left, const Matrix& right, float* result, bool accumulates);

 private:
  const float* values_;
  std::size_t rows_;
  std::size_t columns_;
  std::size_t pitch_;  // between rows, or between columns if transposed
  bool transposed_ = false;
};

}  // namespace paceline::cpu
