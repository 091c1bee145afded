// The all-reduce of rows, by which sparse gradients travel.

#include <algorithm>
#include <cstring>
#include <utility>

#include "common/base/error.h"
#include "common/table/rows.h"
#include "python/native/arguments.h"
#include "python/native/bindings.h"

namespace paceline::python {
namespace {

struct RowSum {
  SessionTicket ticket;
  std::shared_ptr<Rows> rows;
  std::size_t width = 0;
};

template <typename Number>
std::span<Number> read_array(Arguments& arguments, py::handle array, Access access) {
  const std::span<std::byte> bytes = arguments.read_bytes(array, "an array of rows", access);
  invariant(reinterpret_cast<std::uintptr_t>(bytes.data()) % alignof(Number) == 0 || bytes.empty(),
            "an array of rows is not aligned");
  return {reinterpret_cast<Number*>(bytes.data()), bytes.size() / sizeof(Number)};
}

RowSum start_row_sum(const std::shared_ptr<Session>& self, const std::string& name, py::handle ids,
                     py::handle values, std::size_t width, bool mean) {
  KVStore& store = self->store();
  Arguments arguments;
  const auto own_ids = read_array<const std::uint64_t>(arguments, ids, Access::kRead);
  const auto own_values = read_array<const float>(arguments, values, Access::kRead);
  RowSum sum{{self}, std::make_shared<Rows>(), width};
  without_gil([&] {
    sum.ticket.ticket = store.all_reduce_rows(name, own_ids, own_values, width, sum.rows, mean);
  });
  return sum;
}

std::size_t count_summed_rows(const RowSum& self) {
  self.ticket.wait();
  return self.rows->ids.size();
}

// In ascending order of the ids, as a coalesced tensor has them.
void copy_summed_rows(const RowSum& self, py::handle ids, py::handle values) {
  const std::size_t count = count_summed_rows(self);
  Arguments arguments;
  const auto out_ids = read_array<std::uint64_t>(arguments, ids, Access::kWrite);
  const auto out_values = read_array<float>(arguments, values, Access::kWrite);
  invariant(out_ids.size() == count && out_values.size() == count * self.width,
            "the arrays do not fit a sum of rows");
  without_gil([&] {
    std::vector<std::pair<std::uint64_t, std::size_t>> order(count);
    for (std::size_t row = 0; row < count; ++row) order[row] = {self.rows->ids[row], row};
    std::sort(order.begin(), order.end());
    for (std::size_t row = 0; row < count; ++row) {
      out_ids[row] = order[row].first;
      std::memcpy(&out_values[row * self.width], &self.rows->values[order[row].second * self.width],
                  self.width * sizeof(float));
    }
  });
}

}  // namespace

void bind_row_sums(py::module_& module, StoreClass& store) {
  py::class_<RowSum>(module, "RowSum", py::module_local())
      .def("count", &count_summed_rows)
      .def("copy_to", &copy_summed_rows);
  store.def("all_reduce_rows", &start_row_sum);
}

}  // namespace paceline::python
