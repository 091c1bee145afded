#include "python/native/table_arguments.h"

#include <fmt/ranges.h>

#include <optional>
#include <utility>

#include "common/base/error.h"
#include "python/native/arguments.h"
#include "python/native/foreign_gpu.h"

namespace paceline::python {
namespace {

RowRule row_rule_named(const std::string& name) {
  if (name == "assign") return RowRule::kAssign;
  if (name == "sgd") return RowRule::kSgd;
  if (name == "nag") return RowRule::kNag;
  if (name == "adagrad") return RowRule::kAdagrad;
  if (name == "rowwise_adagrad") return RowRule::kRowwiseAdagrad;
  if (name == "sparse_adam") return RowRule::kSparseAdam;
  fail<UsageError>(
      "tables have no rule '{}'. Choose sgd, nag, adagrad, rowwise_adagrad, sparse_adam or assign.",
      name);
}

FirstRows::Kind first_rows_named(const std::string& name) {
  if (name == "zeros") return FirstRows::Kind::kZeros;
  if (name == "normal") return FirstRows::Kind::kNormal;
  if (name == "uniform") return FirstRows::Kind::kUniform;
  fail<UsageError>("a table's first rows cannot be '{}'. Choose zeros, normal or uniform.", name);
}

bool ends_in_rows(const Shape& shape, std::uint64_t width) {
  std::uint64_t elements = 1;
  for (std::size_t axis = shape.size(); axis > 0 && elements < width; --axis)
    elements *= shape[axis - 1];
  return shape.size() < 2 || elements == width;
}

}  // namespace

RowOptimizer read_row_optimizer(py::handle optimizer) {
  if (!py::hasattr(optimizer, "rate_decay")) {
    throw py::type_error(
        fmt::format("a table's optimizer is a RowOptimizer, not {}", type_name(optimizer)));
  }
  return {.rule = row_rule_named(field<std::string>(optimizer, "rule")),
          .learning_rate = field<double>(optimizer, "learning_rate"),
          .momentum = field<double>(optimizer, "momentum"),
          .weight_decay = field<double>(optimizer, "weight_decay"),
          .beta1 = field<double>(optimizer, "beta1"),
          .beta2 = field<double>(optimizer, "beta2"),
          .epsilon = field<double>(optimizer, "epsilon"),
          .rate_decay = field<double>(optimizer, "rate_decay"),
          .initial_accumulator = field<double>(optimizer, "initial_accumulator"),
          .rescale = field<double>(optimizer, "rescale")};
}

FirstRows read_first_rows(py::handle first) {
  return {.kind = first_rows_named(field<std::string>(first, "kind")),
          .scale = field<float>(first, "scale"),
          .seed = field<std::uint64_t>(first, "seed")};
}

RowIds TableArguments::read_ids(const std::string& table, py::handle ids) {
  return borrow_ids(ids, fmt::format("the list of ids for table '{}'", table),
                    owners_.emplace_back());
}

TensorView TableArguments::read_values(const std::string& table, py::handle values,
                                       std::uint64_t width) {
  Tensor tensor = borrow(values, fmt::format("the value for table '{}'", table), Access::kRead);
  const MutableTensorView& view = tensor.view;
  if (view.count == 0) return {nullptr, 0, view.type};
  if (!ends_in_rows(tensor.shape, width)) {
    fail<UsageError>("table '{}' takes rows of width {}, but a tensor for it has shape ({})", table,
                     width, fmt::join(tensor.shape, ", "));
  }
  if (tensor.gpu == nullptr) {
    owners_.push_back(std::move(tensor.owner));
    return view;
  }
  const std::size_t bytes = view.count * size_of(view.type);
  void* copied = copies_.emplace_back(std::make_unique_for_overwrite<std::byte[]>(bytes)).get();
  tensor.gpu->copy_to_host(view.data, copied, bytes);
  return {copied, view.count, view.type};
}

RowValues TableArguments::read_rows(const std::string& table, py::handle ids, py::handle values,
                                    std::uint64_t width) {
  return {read_ids(table, ids), read_values(table, values, width)};
}

TableInit TableArguments::read_init(py::handle init) {
  const Key key = read_key(py::object(init.attr("key")));
  const py::object ids = init.attr("ids");
  const py::object values = init.attr("values");
  const py::object optimizer = init.attr("optimizer");
  const auto width = field<std::uint32_t>(init, "width");
  TableInit table{.key = key,
                  .spec = {.rows = field<std::optional<std::uint64_t>>(init, "rows"),
                           .width = width,
                           .admit_after = field<std::uint32_t>(init, "admit_after"),
                           .memory_limit = field<std::uint64_t>(init, "memory_limit")},
                  .first = read_first_rows(py::object(init.attr("first"))),
                  .saved = field<bool>(init, "saved"),
                  .row_sparse_shape = field<Shape>(init, "row_sparse_shape")};
  if (!optimizer.is_none()) table.optimizer = read_row_optimizer(optimizer);
  if (!values.is_none()) table.values = read_values(key.name(), values, width);
  if (!ids.is_none()) table.ids = read_ids(key.name(), ids);
  if (table.values && !table.row_sparse_shape.empty()) table.type = table.values->type;
  return table;
}

}  // namespace paceline::python
