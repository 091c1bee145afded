// Tables, their look-ups, and pushes of rows. The store copies what a call is given before it
// returns, so no tensor is held afterwards.

#include <algorithm>
#include <optional>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "common/base/error.h"
#include "python/native/bindings.h"
#include "python/native/table_arguments.h"

namespace paceline::python {
namespace {

// Both keep their store.
struct SessionTable {
  std::shared_ptr<Session> session;
  Table table;
};

struct SessionLookUp {
  std::shared_ptr<Session> session;
  LookUp look_up;
};

// Memory that NumPy can wrap: ids, or rows of floats.
struct TableArray {
  std::shared_ptr<const void> owner;
  const void* data = nullptr;
  py::ssize_t count = 0;  // of ids or rows
  py::ssize_t width = 0;  // zero: ids

  py::buffer_info buffer() const {
    static std::int64_t nothing = 0;
    void* const first = count > 0 ? const_cast<void*>(data) : &nothing;
    if (width == 0) return {first, sizeof(std::int64_t), sizeof(long) == 8 ? "l" : "q", count};
    const auto element = static_cast<py::ssize_t>(sizeof(float));
    return {first, element, "f", 2, {count, width}, {width * element, element}};
  }
};

TableArray ids_array(std::shared_ptr<const void> owner, RowIds ids) {
  return {std::move(owner), ids.data(), std::ssize(ids)};
}

TableArray rows_array(std::shared_ptr<const void> owner, std::span<const float> values,
                      std::uint32_t width) {
  return {std::move(owner), values.data(), std::ssize(values) / width, width};
}

// The store would wait for that itself, but would not run signal handlers.
const Table& with_room(const SessionTable& given) {
  given.session->store();
  while (const std::optional<Ticket> oldest = given.table.obstacle())
    SessionTicket{given.session, *oldest}.wait();
  return given.table;
}

template <typename Call>
SessionTicket start_on_tables(const std::shared_ptr<Session>& session, Call call) {
  Ticket ticket;
  without_gil([&] { ticket = call(); });
  return {session, std::move(ticket)};
}

std::vector<SessionTable> with_session(const std::shared_ptr<Session>& session,
                                       const std::vector<Table>& tables) {
  std::vector<SessionTable> held;
  held.reserve(tables.size());
  for (const Table& table : tables) held.push_back({session, table});
  return held;
}

std::vector<SessionTable> init_tables(const std::shared_ptr<Session>& self,
                                      const py::iterable& given) {
  self->store();
  auto arguments = std::make_unique<TableArguments>();
  std::vector<TableInit> inits;
  for (const py::handle init : given) inits.push_back(arguments->read_init(init));
  try {
    return with_session(
        self, self->run([inits](KVStore& store) { return store.init_tables(inits); }, "init"));
  } catch (const py::error_already_set&) {
    // The call goes on, and no ticket tells for how long.
    static auto& abandoned = *new std::vector<std::unique_ptr<TableArguments>>;
    abandoned.push_back(std::move(arguments));
    throw;
  }
}

// A look-up, its ids and its positions.
py::tuple with_arrays(const std::shared_ptr<Session>& session, const LookUp& look_up) {
  const auto owner = std::make_shared<const LookUp>(look_up);
  return py::make_tuple(SessionLookUp{session, look_up}, ids_array(owner, look_up.ids()),
                        ids_array(owner, look_up.positions()));
}

py::list look_up_rows(const std::shared_ptr<Session>& self,
                      const std::vector<std::pair<SessionTable, py::object>>& given, bool training,
                      bool ahead) {
  KVStore& store = self->store();
  TableArguments arguments;
  std::vector<RowRequest> requests;
  requests.reserve(given.size());
  for (const auto& [table, ids] : given)
    requests.push_back({with_room(table), arguments.read_ids(table.table.name(), ids)});
  std::vector<LookUp> look_ups;
  without_gil([&] { look_ups = store.look_up(requests, {training, ahead}); });
  py::list results;
  for (const LookUp& each : look_ups) results.append(with_arrays(self, each));
  return results;
}

// A table, its pairs of ids and values, an optimizer or None, a weight and a reduction.
using GivenPush = std::tuple<SessionTable, std::vector<std::pair<py::object, py::object>>,
                             py::object, double, std::string>;

SessionTicket push_rows(const std::shared_ptr<Session>& self, const std::vector<GivenPush>& given) {
  KVStore& store = self->store();
  TableArguments arguments;
  std::vector<RowPush> pushes;
  pushes.reserve(given.size());
  // The tables of a call mostly share one.
  py::object last_given = py::none();
  std::optional<RowOptimizer> last;
  for (const auto& [held, parts, optimizer, weight, reduction] : given) {
    const Table& table = with_room(held);
    if (!optimizer.is(last_given)) {
      last = optimizer.is_none() ? std::nullopt : std::optional(read_row_optimizer(optimizer));
      last_given = optimizer;
    }
    RowPush& push =
        pushes.emplace_back(RowPush{table, {}, last, weight, reduction_named(reduction)});
    for (const auto& [ids, values] : parts)
      push.parts.push_back(arguments.read_rows(table.name(), ids, values, table.spec().width));
  }
  return start_on_tables(self, [&] { return store.push_rows(pushes); });
}

SessionTicket write_rows(const SessionTable& self, py::handle ids, py::handle given) {
  const Table& table = with_room(self);
  TableArguments arguments;
  const TensorView values = arguments.read_values(table.name(), given, table.spec().width);
  if (ids.is_none()) return start_on_tables(self.session, [&] { return table.write_all(values); });
  const RowValues rows{arguments.read_ids(table.name(), ids), values};
  return start_on_tables(self.session, [&] { return table.write(rows); });
}

SessionTicket write_row_state(const SessionTable& self, int array, py::handle ids,
                              py::handle values, py::handle given, std::uint64_t steps) {
  const Table& table = with_room(self);
  const RowOptimizer optimizer = read_row_optimizer(given);
  TableArguments arguments;
  // A rule with no state is for the store to refuse.
  const std::uint32_t width = std::max(state_shape(optimizer, table.spec().width).width, 1U);
  const RowValues rows = arguments.read_rows(table.name(), ids, values, width);
  return start_on_tables(self.session,
                         [&] { return table.write_state(array, rows, optimizer, steps); });
}

py::tuple read_row_state(const SessionTable& self, int array, py::handle given_ids,
                         py::handle given) {
  const Table& table = with_room(self);
  const RowOptimizer optimizer = read_row_optimizer(given);
  TableArguments arguments;
  const RowIds ids = arguments.read_ids(table.name(), given_ids);
  std::optional<LookUp> found;
  without_gil([&] { found = table.read_state(array, ids, optimizer); });
  return with_arrays(self.session, found.value());
}

py::tuple scan_rows(const SessionTable& self, std::optional<std::int64_t> after) {
  const auto piece = std::make_shared<const ScannedPiece>(
      self.session->run([table = self.table, after](KVStore&) { return table.scan(after); }));
  return py::make_tuple(ids_array(piece, piece->ids),
                        rows_array(piece, piece->values, self.table.spec().width));
}

TableArray await_rows(const SessionLookUp& self) {
  self.session->store();
  start_on_tables(self.session, [&] { return self.look_up.ticket(); }).wait();
  return rows_array(std::make_shared<const LookUp>(self.look_up), self.look_up.rows(),
                    self.look_up.width());
}

void scatter_rows(const SessionLookUp& self, py::handle out) {
  await_rows(self);
  Arguments arguments;
  const MutableTensorView output = arguments.read_output(self.look_up.table().name(), out);
  const auto fill = [look_up = self.look_up, output] { look_up.scatter(output); };
  if (output.device == nullptr) return without_gil(fill);
  // CUDA is entered only from a thread of ours; see ForeignGpu.
  std::future<void> filled = start(fill);
  without_gil([&] { filled.get(); });
}

TableArray make_first_rows(py::handle given, py::handle given_ids, std::uint32_t width) {
  if (width == 0 || width > kMostTableWidth) fail<UsageError>("rows cannot have width {}", width);
  const FirstRows first = read_first_rows(given);
  py::object owner;
  const RowIds ids = borrow_ids(given_ids, "the list of ids", owner);
  const auto values = std::make_shared<std::vector<float>>(ids.size() * width);
  without_gil([&] {
    for (std::size_t row = 0; row < ids.size(); ++row) {
      make_first_row(first, static_cast<std::uint64_t>(ids[row]),
                     std::span(*values).subspan(row * width, width));
    }
  });
  return rows_array(values, *values, width);
}

void bind_table_class(py::module_& module) {
  using Self = const SessionTable&;
  py::class_<SessionTable>(module, "Table", py::module_local())
      .def("describe",
           [](Self self) {
             const TableSpec& spec = self.table.spec();
             return py::make_tuple(self.table.name(), spec.rows, spec.width, spec.admit_after,
                                   spec.memory_limit, self.table.row_sparse_shape());
           })
      .def("write", &write_rows)
      .def("write_state", &write_row_state)
      .def("restart",
           [](Self self, py::handle given) {
             const FirstRows first = read_first_rows(given);
             const Table& table = with_room(self);
             return start_on_tables(self.session, [&] { return table.restart(first); });
           })
      .def("read_state", &read_row_state)
      .def("count",
           [](Self self) {
             return self.session->run([table = self.table](KVStore&) { return table.count(); });
           })
      .def("scan", &scan_rows);
}

}  // namespace

void bind_tables(py::module_& module, StoreClass& store) {
  py::class_<TableArray>(module, "TableArray", py::module_local(), py::buffer_protocol())
      .def_buffer([](const TableArray& self) { return self.buffer(); });
  bind_table_class(module);
  py::class_<SessionLookUp>(module, "LookUp", py::module_local())
      .def("wait", &await_rows)
      .def("scatter", &scatter_rows)
      .def("steps", [](const SessionLookUp& self) {
        await_rows(self);
        return self.look_up.steps();
      });
  module.def("first_rows", &make_first_rows);

  using Self = const std::shared_ptr<Session>&;
  store.def("init_tables", &init_tables);
  store.def("table", [](Self self, py::handle key) {
    return SessionTable{self, self->store().table(read_key(key))};
  });
  store.def("look_up", &look_up_rows);
  store.def("push_rows", &push_rows);
}

}  // namespace paceline::python
