"""Tables in a store that runs alone."""

import gc
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest

from paceline import Error, UsageError, kvstore
from paceline.kvstore import FirstRows, KVStore, Optimizer, RowOptimizer, RowPush, TableInit

SGD = RowOptimizer(learning_rate=1)
NORMAL = FirstRows("normal", 0.5, seed=3)


def rows(*values: float, width: int = 2, dtype: Any = np.float32) -> Any:
    return np.repeat(np.array(values, dtype)[:, None], width, axis=1)


@pytest.fixture
def kv() -> KVStore:
    store = kvstore.create("local")
    store.init("dense", rows(1))
    fixed = TableInit("fixed", 4, 2, optimizer=SGD, values=rows(0, 1, 2, 3))
    store.init_tables([fixed, TableInit("grows", None, 2, NORMAL, SGD)])
    return store


def test_a_look_up_gives_each_id_once_and_makes_no_row(kv: KVStore) -> None:
    fixed, grows = kv.tables
    ids = np.array([[-5, 2**62], [-5, 0]])
    first, second, none = kv.look_up([(fixed, [3, 1, 3]), (grows, ids), (fixed, [])], training=True)
    assert sorted(first.ids) == [1, 3] and list(first.ids[first.positions]) == [3, 1, 3]
    assert np.array_equal(first.wait()[first.positions], rows(3, 1, 3))
    assert np.array_equal(second.wait()[second.positions], NORMAL.of(ids, 2))
    assert none.wait().shape == (0, 2) and grows.count() == 0
    assert np.shares_memory(first.wait(), first.wait()) and first.wait().flags.writeable
    assert kv.table("fixed") is fixed and (grows.rows, grows.width) == (None, 2)


def test_a_look_ups_arrays_outlive_it_and_its_store() -> None:
    kv = kvstore.create()
    (table,) = kv.init_tables([TableInit(1, None, 1000, NORMAL)])
    (found,) = kv.look_up([(table, range(100))], training=True)
    ids, values = found.ids, found.wait()
    del kv, table, found
    gc.collect()
    assert np.array_equal(values, NORMAL.of(ids, 1000))


def test_pushes_sum_repeats_and_lists_and_take_the_nearest_optimizer(kv: KVStore) -> None:
    fixed = kv.table("fixed")
    (plain,) = kv.init_tables([TableInit("plain", 4, 2)])
    kv.set_optimizer(Optimizer(learning_rate=0.5))
    lists = [[1, 1], np.array([3, 1], np.int32)], [rows(1, 2), rows(4, 8, dtype=np.float16)]
    kv.push_rows([RowPush(fixed, *lists), RowPush(plain, *lists)])
    assert np.array_equal(fixed.read(range(4)), rows(0, -10, 2, -1))
    assert np.array_equal(plain.read(range(4)), rows(0, -5.5, 0, -2))
    kv.push_rows([RowPush(fixed, [0], rows(1), RowOptimizer(learning_rate=2), weight=3)])
    kv.push_rows([RowPush(fixed, [2], rows(1), weight=3, reduction="mean")])
    kv.push_rows([RowPush(fixed, [1], rows(np.nan), weight=0), RowPush(plain, None, None)]).wait()
    assert np.array_equal(fixed.read(range(4)), rows(-6, -10, 1, -1))


@pytest.mark.parametrize("seed", range(4))
def test_a_wait_gives_what_a_plain_look_up_would_at_that_moment(seed: int) -> None:
    draw = random.Random(seed)
    kv = kvstore.create()
    tables = kv.init_tables(
        [
            TableInit("fixed", 12, 2, NORMAL, RowOptimizer("sparse_adam")),
            TableInit("choosy", None, 2, NORMAL, RowOptimizer("rowwise_adagrad"), admit_after=3),
            TableInit("assigned", 12, 2),
        ]
    )

    def some_ids() -> list[int]:
        return draw.choices(range(12), k=draw.randrange(6))

    waiting, finished = [], []
    for turn in range(500):
        chosen = draw.sample(tables, draw.randint(1, 3))
        (action,) = draw.choices(
            ["ahead", "push", "wait", "drop", "write", "restart"], [8, 10, 14, 2, 2, 1]
        )
        if action == "ahead":
            training = draw.random() < 0.7
            requests = [(table, some_ids()) for table in chosen + chosen[:1]]
            waiting += [
                (each, training) for each in kv.look_up(requests, training=training, ahead=True)
            ]
        elif action == "push":
            ids = some_ids()
            kv.push_rows([RowPush(table, ids, rows(*ids) + turn) for table in chosen])
        elif action == "write":
            chosen[0].write([draw.randrange(12)], rows(turn))
        elif action == "restart":
            chosen[0].restart(FirstRows("uniform", seed=turn))
        elif waiting:
            ahead, training = waiting.pop(draw.randrange(len(waiting)))
            if action == "wait":
                (plain,) = kv.look_up([(ahead.table, ahead.ids)], training=training)
                assert np.array_equal(ahead.wait(), plain.wait()), turn
                finished.append((ahead, plain))
    assert len(finished) > 100
    assert all(np.array_equal(ahead.wait(), plain.wait()) for ahead, plain in finished)


@pytest.mark.parametrize(
    ("rule", "arrays", "width"), [("sparse_adam", 2, 2), ("rowwise_adagrad", 1, 1)]
)
def test_a_table_that_is_given_anothers_rows_and_state_goes_on_alike(
    rule: Any, arrays: int, width: int
) -> None:
    kv = kvstore.create()
    optimizer = RowOptimizer(rule)
    old, new = kv.init_tables([TableInit(key, None, 2, NORMAL, optimizer) for key in "ab"])
    state, steps = old.read_state(0, [7], optimizer)
    assert (state.tolist(), steps) == ([[0] * width], 0)
    for step in range(3):
        kv.push_rows([RowPush(old, [step, -1], rows(1 + step, 2))])
    for ids, values in old.scan():
        new.write(ids, values)
        for index in range(arrays):
            state, steps = old.read_state(index, ids, optimizer)
            assert state.shape == (4, width) and state.all() and steps == 3
            new.write_state(index, ids, state, optimizer, steps)
    kv.push_rows([RowPush(table, [0, -1, 9], rows(1, 2, 3)) for table in (old, new)])
    assert np.array_equal(old.read(range(-1, 10)), new.read(range(-1, 10)))


def test_the_state_of_one_rule_is_not_taken_for_that_of_another() -> None:
    kv = kvstore.create()
    (table,) = kv.init_tables([TableInit("t", None, 2, NORMAL, RowOptimizer("adagrad"))])
    kv.push_rows([RowPush(table, [7], rows(1))])
    for rule in ("sparse_adam", "rowwise_adagrad"):
        state, steps = table.read_state(0, [7], RowOptimizer(rule))
        assert not state.any() and steps == 0


def test_a_table_that_is_loaded_to_its_limit_loses_only_a_few_rows_to_new_ones() -> None:
    kv = kvstore.create()
    old, new = kv.init_tables(
        [TableInit("old", None, 2), TableInit("new", None, 2, NORMAL, SGD, memory_limit=4_000_000)]
    )
    old.write(range(115_000), np.ones((115_000, 2), np.float32))
    ids, values = map(np.concatenate, zip(*old.scan(), strict=True))
    new.write(ids, values)
    for first in range(-20_000, 0, 2_000):
        kv.push_rows([RowPush(new, np.arange(first, first + 2_000), values[:2_000])])
        assert new.count() > 100_000
    held = new.count()
    with pytest.raises(UsageError, match=r"rows for table 'new' take 6\.4.*memory_limit is 4"):
        new.write(range(200_000), np.ones((200_000, 2), np.float32))
    assert new.count() == held


def test_many_rows_are_written_and_scanned_in_pieces() -> None:
    values = np.arange(3000 * 800, dtype=np.float32).reshape(3000, 800)
    (table,) = kvstore.create().init_tables([TableInit("t", 3000, 800, NORMAL, values=values)])
    pieces = list(table.scan())
    ids = np.concatenate([ids for ids, _ in pieces])
    assert sorted(ids) == list(range(3000)) and table.count() == 3000
    assert all(np.array_equal(got, values[ids]) and got.nbytes <= 65536 for ids, got in pieces)
    spoiled = values + 1
    spoiled[-1, -1] = np.inf
    with pytest.raises(UsageError, match="id 2999 of table 't' holds an infinity"):
        table.write(None, spoiled)
    assert np.array_equal(table.read(range(3000)), values)
    table.restart(FirstRows())
    assert table.count() == 0 and not list(table.scan()) and not table.read([5]).any()


def push(*arguments: Any, **options: Any) -> Callable[[KVStore], object]:
    """The wrong push comes after a sound one."""
    return lambda kv: kv.push_rows(
        [RowPush(kv.tables[1], [1], rows(1)), RowPush(kv.tables[0], *arguments, **options)]
    )


def init(*arguments: Any, **options: Any) -> Callable[[KVStore], object]:
    return lambda kv: kv.init_tables([TableInit("sound", 1, 1), TableInit(*arguments, **options)])


def of_another_store(kv: KVStore) -> None:
    kv.look_up([(kvstore.create().init_tables([TableInit("far", 1, 1)])[0], [0])])


REFUSALS: list[tuple[Callable[[KVStore], object], type[Exception], str]] = [
    (push([4], rows(1)), UsageError, "table 'fixed' has no row 4: its ids are 0 to 3"),
    (push([-1], rows(1)), UsageError, "table 'fixed' has no row -1"),
    (push([0, 1], rows(1, np.nan)), UsageError, "id 1 of table 'fixed' holds a NaN"),
    (push([2, 2], rows(3e38, 3e38)), UsageError, "id 2 of table 'fixed' holds an infinity"),
    (push([0], rows(1, width=3)), UsageError, r"'fixed' takes rows of width 2.* \(1, 3\)"),
    (push([0, 1, 2], rows(1, 2, width=3)), UsageError, "'fixed' takes rows of width 2"),
    (push([0, 1], rows(1)), UsageError, "'fixed' has 2 elements, which is not 2 rows of width 2"),
    (push([0], rows(1, dtype=float)), TypeError, "table 'fixed' holds float64"),
    (push([0.0], rows(1)), TypeError, "ids for table 'fixed' must be 64-bit integers"),
    (push([2**64], rows(1)), TypeError, "ids for table 'fixed'"),
    (push([0], None), TypeError, "value for table 'fixed'"),
    (push(None, rows(1)), TypeError, "ids for table 'fixed'"),
    (push([[0]], [rows(1), rows(1)]), UsageError, "'fixed' needs an equally long"),
    (push([0], rows(1), weight=-1), UsageError, "table 'fixed' has weight -1"),
    (push([0], rows(1), reduction="max"), UsageError, "no reduction 'max'"),
    (push([0], rows(1), Optimizer()), TypeError, "is a RowOptimizer"),
    (push([0], rows(1), RowOptimizer(learning_rate=np.nan)), UsageError, "'fixed'.* learning rate"),
    (push([0], rows(1), RowOptimizer("adam")), UsageError, "no rule 'adam'"),  # type: ignore[arg-type]
    (lambda kv: RowOptimizer("adagrad", momentum=0.9), UsageError, "no use for momentum"),
    (lambda kv: kv.push_rows([RowPush(kv.tables[1], [1], rows(1))] * 2), UsageError, "twice"),
    (lambda kv: kv.look_up([(kv.tables[0], [0, 9])]), UsageError, "'fixed' has no row 9"),
    (lambda kv: kv.look_up([("fixed", [0])]), TypeError, "not str"),  # type: ignore[list-item]
    (of_another_store, UsageError, "'far' belongs to another store"),
    (lambda kv: kv.tables[0].write([1, 1], rows(5, 6)), UsageError, "id 1 of table 'fixed'"),
    (lambda kv: kv.tables[1].write(None, rows(5)), UsageError, "'grows' grows"),
    (lambda kv: kv.tables[0].read_state(0, [0], SGD), UsageError, "'fixed' has no state number 0"),
    (lambda kv: kv.tables[0].restart(FirstRows(scale=np.inf)), UsageError, "'fixed' have scale"),
    (lambda kv: kv.push("fixed", rows(1, 2, 3, 4)), UsageError, "'fixed' is a table"),
    (lambda kv: kv.pull("fixed", rows(1, 2, 3, 4)), UsageError, "'fixed' is a table"),
    (lambda kv: kv.overwrite("grows", "values", rows(1)), UsageError, "'grows' is a table"),
    (lambda kv: kv.init("grows", rows(1)), Error, "already initialised"),
    (lambda kv: kv.table("dense"), UsageError, "'dense' is dense"),
    (lambda kv: kv.table("other"), Error, "'other' was never initialised"),
    (init("dense", 1, 1), Error, "'dense' is already initialised"),
    (init("", 1, 1), Error, "cannot name a key"),
    (init("t", 1, 1, optimizer=RowOptimizer(learning_rate=-1)), UsageError, "'t'.* negative"),
    (init("t", 1, 0), UsageError, "table 't'"),
    (init("t", -1, 1), TypeError, "rows cannot be -1"),
    (init("t", 2, 2, values=rows(1)), UsageError, "table 't' has 2 elements"),
    (init("t", 2, 2, values=rows(1), ids=[2]), UsageError, "table 't' has no row 2"),
    (init("t", 2, 2, ids=[1]), UsageError, "'t' is given ids, but no values"),
]


@pytest.mark.parametrize(("call", "kind", "text"), REFUSALS)
def test_a_wrong_call_names_the_table_and_changes_nothing(
    kv: KVStore, call: Callable[[KVStore], object], kind: type[Exception], text: str
) -> None:
    with pytest.raises(kind, match=text):
        call(kv)
    fixed, grows = kv.tables
    assert grows.count() == 0
    kv.init_tables([TableInit("sound", 1, 1)])
    kv.push_rows([RowPush(fixed, [0], rows(1))])
    assert np.array_equal(fixed.read(range(4)), rows(-1, 1, 2, 3))


def test_tables_are_refused_with_local_steps(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("PACELINE_LOCAL_STEPS", "4")
    with pytest.raises(UsageError, match="table 't' cannot be trained with local steps"):
        kvstore.create().init_tables([TableInit("t", 1, 1)])
