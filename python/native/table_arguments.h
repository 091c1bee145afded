#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "python/native/tensor.h"
#include "worker/kvstore/table.h"

namespace paceline::python {

RowOptimizer read_row_optimizer(py::handle optimizer);
FirstRows read_first_rows(py::handle first);

// As Arguments, for a call on tables, with the classes of _table_requests.py. The results name only
// host memory: values on a GPU are copied.
class TableArguments {
 public:
  RowIds read_ids(const std::string& table, py::handle ids);
  // Their last axes must make rows of `width`, unless they are flat.
  TensorView read_values(const std::string& table, py::handle values, std::uint64_t width);
  RowValues read_rows(const std::string& table, py::handle ids, py::handle values,
                      std::uint64_t width);
  TableInit read_init(py::handle init);

 private:
  std::deque<py::object> owners_;
  std::vector<std::unique_ptr<std::byte[]>> copies_;
};

}  // namespace paceline::python
