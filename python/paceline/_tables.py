"""A store's tables: rows under 64-bit ids, which live on the servers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline import _native
from paceline._native import Ticket, UsageError
from paceline._requests import Key, Reduction, Tensor
from paceline._table_requests import FirstRows, Ids, RowOptimizer, TableInit, as_ids


class Table:
    """Made by `KVStore.init_tables`. Its calls are for one worker alone, and in no round.

    Other workers see a write once this one has been at a `barrier` with them. Values are copied
    before a call returns.
    """

    name: str
    rows: int | None  # None: it grows
    width: int
    admit_after: int
    memory_limit: int
    row_sparse_shape: tuple[int, ...]  # empty unless it is a row-sparse key

    def __init__(self, store: _native.Store, table: _native.Table) -> None:
        self._store = store
        self._table = table
        self.name, self.rows, self.width, self.admit_after, self.memory_limit, shape = (
            table.describe()
        )
        self.row_sparse_shape = tuple(shape)

    def __repr__(self) -> str:
        return f"Table({self.name!r}, rows={self.rows}, width={self.width})"

    def write(self, ids: Ids | None, values: Tensor) -> Ticket:
        """Sets the rows of distinct ids, or with None all rows of a fixed table."""
        return self._table.write(None if ids is None else as_ids(ids, self.name), values)

    def write_state(
        self, index: int, ids: Ids, values: Tensor, optimizer: RowOptimizer, steps: int
    ) -> Ticket:
        """Sets array 0 or 1 of the rows' state under `optimizer`, which `steps` updates made."""
        return self._table.write_state(index, as_ids(ids, self.name), values, optimizer, steps)

    def restart(self, first: FirstRows) -> Ticket:
        """Drops all rows and their state."""
        return self._table.restart(first)

    def read(self, ids: Ids) -> NDArray[np.float32]:
        """Waits for a row for each id, in the order given. It makes none."""
        (found,) = self._store.look_up([(self._table, as_ids(ids, self.name))], False, False)
        return LookUp(self, *found)._in_given_order()

    def read_state(
        self, index: int, ids: Ids, optimizer: RowOptimizer
    ) -> tuple[NDArray[np.float32], int]:
        """As `read`, with the number of updates that made the state. Zeros if there is none."""
        found = LookUp(self, *self._table.read_state(index, as_ids(ids, self.name), optimizer))
        return found._in_given_order(), found._look_up.steps()

    def count(self) -> int:
        """The rows that the servers hold, which are those that have been pushed or written."""
        return self._table.count()

    def scan(self) -> Iterator[tuple[NDArray[np.int64], NDArray[np.float32]]]:
        """The ids and values of those rows, in small pieces and in the store's order."""
        after = None
        while True:
            ids, rows = map(np.asarray, self._table.scan(after))
            if not len(ids):
                return
            after = int(ids[-1])
            yield ids, rows


class LookUp:
    """The rows of some ids, each once. It may be dropped.

    Its arrays are no copies, and `torch.from_numpy` takes them.
    """

    __slots__ = ("__weakref__", "_look_up", "ids", "positions", "table")

    table: Table
    ids: NDArray[np.int64]  # in the store's order, which pushes take fastest; never change them
    positions: NDArray[np.int64]  # for each id given, flattened: its index in `ids`

    def __init__(
        self, table: Table, look_up: _native.LookUp, ids: memoryview, positions: memoryview
    ) -> None:
        self.table = table
        self._look_up = look_up
        self.ids = np.frombuffer(ids, np.int64)
        self.positions = np.frombuffer(positions, np.int64)

    def wait(self) -> NDArray[np.float32]:
        """A row for each of `ids`. Once this is called, later changes no longer reach them."""
        return np.asarray(self._look_up.wait())

    def scatter(self, out: Tensor) -> None:
        """Waits, and fills a tensor of all rows of a fixed table, with zeros for the other ids."""
        self._look_up.scatter(out)

    def _in_given_order(self) -> NDArray[np.float32]:
        return self.wait().take(self.positions, axis=0)


class RowPush(NamedTuple):
    """One table's share of `KVStore.push_rows`. The rows of equal ids are summed."""

    table: Table
    ids: Ids | list[Ids] | None  # None: no rows, but the push still counts
    values: Tensor | list[Tensor] | None  # a row for each id; a list has a tensor for each of `ids`
    optimizer: RowOptimizer | None = None  # for this push, in place of the table's or the store's
    weight: float = 1.0  # as in PushPull
    reduction: Reduction = "sum"


def _native_table(table: Table) -> _native.Table:
    if not isinstance(table, Table):
        raise TypeError(f"a table is what init_tables or table returns, not {type(table).__name__}")
    return table._table


def _parts(name: str, ids: Ids, values: Tensor) -> list[tuple[NDArray[np.int64], Tensor]]:
    if ids is None and values is None:
        return []
    if not isinstance(values, (list, tuple)):
        return [(as_ids(ids, name), values)]
    if not isinstance(ids, (list, tuple)) or len(ids) != len(values):
        raise UsageError(f"a list of tensors for table '{name}' needs an equally long one of ids")
    return [(as_ids(some, name), rows) for some, rows in zip(ids, values, strict=True)]


class Tables:
    """The calls of a store that take many tables at once. Each call travels as one."""

    _store: _native.Store
    _tables: dict[str, Table]
    _require_plain_steps: Callable[[], None]
    _wants_local_steps: bool

    def init_tables(self, tables: Sequence[TableInit]) -> list[Table]:
        """Collective. Creates tables, which share the names of keys.

        A table that the job resumes keeps its saved rows.
        """
        if self._wants_local_steps and tables:
            raise UsageError(
                f"table '{tables[0].key}' cannot be trained with local steps, since no worker has "
                "a copy of it.\n  Leave out the local steps, or use a dense key."
            )
        inits = [
            each if each.ids is None else replace(each, ids=as_ids(each.ids, str(each.key)))
            for each in tables
        ]
        made = [Table(self._store, table) for table in self._store.init_tables(inits)]
        self._tables.update((table.name, table) for table in made)
        return made

    def table(self, key: Key) -> Table:
        """The table or the row-sparse key of that name."""
        found = Table(self._store, self._store.table(key))
        return self._tables.setdefault(found.name, found)

    @property
    def tables(self) -> list[Table]:
        """In the order made."""
        return list(self._tables.values())

    def look_up(
        self, requests: Sequence[tuple[Table, Ids]], *, training: bool = False, ahead: bool = False
    ) -> list[LookUp]:
        """Starts to read the rows that follow this worker's earlier pushes. It makes none.

        Ids may repeat, and are copied.

        training: a push of these rows is to follow. In a growing table, an id that it will admit
            then has its first values, and not zeros.
        ahead: the rows start to travel now, but are those that a plain look-up would give at the
            first `wait`.
        """
        given = [(_native_table(table), as_ids(ids, table.name)) for table, ids in requests]
        found = self._store.look_up(given, training, ahead)
        return [LookUp(table, *each) for (table, _), each in zip(requests, found, strict=True)]

    def push_rows(self, pushes: Sequence[RowPush]) -> Ticket:
        """Starts a push of a copy of each table's rows. The tables differ.

        Each takes part in its table's round as a push of a key does, but in no `WholeStep`. An id
        out of range, a wrong width, a NaN or an infinity raises UsageError, and nothing is sent.
        Blocks while 16 earlier calls on a table are unfinished.
        """
        self._require_plain_steps()
        return self._store.push_rows(
            [
                (_native_table(table), _parts(table.name, ids, values), optimizer, weight, how)
                for table, ids, values, optimizer, weight, how in pushes
            ]
        )
