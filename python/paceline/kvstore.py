"""A key-value store of tensors, shared by the workers of a job.

    kv = paceline.kvstore.create("dist_device_sync")
    kv.broadcast("w", weights, out=weights)
    kv.set_optimizer(paceline.kvstore.Optimizer("sgd", learning_rate=0.1))
    kv.pushpull("w", gradient, out=weights)

The calls with MXNet's names need no waiting: when one returns, its values may be changed and its
outputs read. `exchange` and `fetch` return a `Ticket` at once instead.
"""

import operator
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any, Literal, NoReturn

import numpy as np
from numpy.typing import NDArray

from paceline import _membership, _mxnet, _native, _process_exit, _row_sparse
from paceline._native import (
    CannotResume,
    Error,
    JobOver,
    JobStopped,
    RootLost,
    Ticket,
    UsageError,
    WholeStep,
)
from paceline._recovery import Recovery
from paceline._reports import Reports
from paceline._requests import (
    Debt,
    Key,
    KeyArray,
    KeyInit,
    ModelTensor,
    Optimizer,
    PushPull,
    ReduceOp,
    Reduction,
    Resumed,
    Rule,
    Tensor,
    Terms,
    Wait,
)
from paceline._table_requests import FirstRows, Ids, RowOptimizer, RowRule, RowSparse, TableInit
from paceline._tables import LookUp, RowPush, Table, Tables

__all__ = [
    "CannotResume",
    "Debt",
    "Error",
    "FirstRows",
    "Ids",
    "JobOver",
    "JobStopped",
    "KVStore",
    "Key",
    "KeyArray",
    "KeyInit",
    "LookUp",
    "ModelTensor",
    "Optimizer",
    "PushPull",
    "ReduceOp",
    "Reduction",
    "Resumed",
    "RootLost",
    "RowOptimizer",
    "RowPush",
    "RowRule",
    "RowSparse",
    "Rule",
    "Table",
    "TableInit",
    "Tensor",
    "Terms",
    "Ticket",
    "UsageError",
    "Wait",
    "WholeStep",
    "create",
    "current",
]

_LOCAL_TYPES = ("int8", "int4")  # for the rounds of local steps; all else travels as float32


class KVStore(Reports, Recovery, Tables):
    """Made by `create`. Any thread may call, but no forked child.

    Calls on one key take effect in the order made. Those marked "collective" are made by every
    worker in the same order, and block until all have. Those of several threads take turns, and
    the job fails if the workers' orders then differ. A wrong argument raises TypeError or Error
    and changes nothing. Once the job has failed, every call and every wait raises its cause.
    """

    def __init__(self, store: _native.Store, wire_dtype: str = "float32") -> None:
        self._store = store
        self.wire_dtype = wire_dtype
        self._unused_option = f"the wire type {wire_dtype}" if wire_dtype in _LOCAL_TYPES else ""
        if os.environ.get("PACELINE_LOCAL_STEPS"):
            self._unused_option = "--local-steps"
        self._wants_local_steps = bool(self._unused_option)
        self._tables = {}
        self._process = os.getpid()
        self._compresses = False
        self._before_close: list[Callable[[], object]] = []

    @property
    def type(self) -> str:
        return self._store.type

    @property
    def is_async(self) -> bool:
        """Whether each push is an update of its own."""
        return self._store.is_async

    @property
    def rank(self) -> int:
        return self._store.rank

    @property
    def num_workers(self) -> int:
        """At the start of the job; see `members`."""
        return self._store.num_workers

    @property
    def local_rank(self) -> int:
        """Among the workers on this host."""
        return self._store.local_rank

    @property
    def num_local_workers(self) -> int:
        return self._store.num_local_workers

    @property
    def num_servers(self) -> int:
        """Zero if this worker runs alone, without a job."""
        return self._store.num_servers

    @property
    def num_local_servers(self) -> int:
        return self._store.num_local_servers

    def init(self, key: Key | Sequence[Key], value: Tensor) -> None:
        """Collective. Creates keys, once each, with worker 0's values.

        A row-sparse value makes a row-sparse key. That is a `RowSparse`, MXNet's RowSparseNDArray,
        or a sparse COO tensor of PyTorch's.
        """
        dense, tables = [], []
        for each in _mxnet.inits(key, value):
            if _row_sparse.is_row_sparse(each.value):
                tables.append(_row_sparse.table_init(each.key, each.value))
            else:
                dense.append(each)
        if tables:
            if twice := {str(each.key) for each in dense} & {str(each.key) for each in tables}:
                raise UsageError(f"key '{min(twice)}' is given a dense and a row-sparse value")
            self._store.check_inits(dense)
            self.init_tables(tables)
        if dense or not tables:
            self.init_keys(dense)

    def broadcast(
        self, key: Key | Sequence[Key], value: Tensor, out: Tensor, priority: int = 0
    ) -> None:
        """Collective. `init`, and then `pull`."""
        _row_sparse.refuse_in("broadcast", _mxnet.group(key, value))
        self._store.broadcast(_mxnet.inits(key, value), _mxnet.pair(key, out), priority)

    def push(self, key: Key | Sequence[Key], value: Tensor, priority: int = 0) -> None:
        """Sends a copy of each key's value, or the sum of a list. Waits for no other worker.

        Of a row-sparse value only its rows travel, and only they are updated.
        """
        self._require_plain_steps()
        dense, rows = [], []
        for name, tensors in _mxnet.group(key, value):
            if any(map(_row_sparse.is_row_sparse, tensors)):
                rows.append(_row_sparse.row_push(self.table(name), tensors))
            else:
                dense.append(PushPull(name, tensors, None, priority))
        if rows:
            self._store.check_pushes(dense)
            self.push_rows(rows)
        if dense or not rows:
            self._store.push_copies(dense)

    def pull(
        self,
        key: Key | Sequence[Key],
        out: Tensor = None,
        priority: int = 0,
        ignore_sparse: bool = True,
    ) -> None:
        """Fills `out` with the values that follow this worker's earlier pushes.

        As in MXNet, a row-sparse `out` is left alone, with a warning. With `ignore_sparse=False` it
        gets all rows, which a dist store refuses.
        """
        if out is None:
            raise TypeError("pull needs `out`, the tensors to fill")
        outs = _mxnet.group(key, out)
        dense, whole = _row_sparse.divide_pull(self, outs, ignore_sparse, "dist" in self.type)
        self._store.pull(dense, priority).wait()
        for name, tensors in whole:
            _row_sparse.pull_rows(self, [(name, tensors)], np.arange(self.table(name).rows or 0))

    def row_sparse_pull(
        self, key: Key | Sequence[Key], out: Tensor = None, priority: int = 0, row_ids: Ids = None
    ) -> None:
        """Gives `out` the rows `row_ids` of a row-sparse key, and zeros for all others.

        `out` is row-sparse or dense. Ids may repeat, come in any order, or be none. There is one
        list of them for all outputs, one for each key, or one for each output.
        """
        if out is None or row_ids is None:
            raise TypeError("row_sparse_pull needs `out`, the tensors to fill, and `row_ids`")
        outs = [group for pair in _mxnet.pair(key, out) for group in _mxnet.group(*pair)]
        _row_sparse.pull_rows(self, outs, row_ids)

    def pushpull(
        self, key: Key | Sequence[Key], value: Tensor, out: Tensor = None, priority: int = 0
    ) -> None:
        """A push and a pull in one round trip. Without `out`, the results replace the values."""
        self._require_plain_steps()
        values = _mxnet.group(key, value)
        outs = values if out is None else _mxnet.group(key, out)
        if self._tables:
            _row_sparse.refuse_in("pushpull", values + outs)
        calls = [PushPull(k, v, o, priority) for (k, v), (_, o) in zip(values, outs, strict=True)]
        self._store.exchange(calls).wait()

    def set_optimizer(self, optimizer: Optimizer | Any) -> None:
        """For this worker's later pushes; in sync mode all workers must agree.

        Takes an `Optimizer`, or MXNet's SGD, NAG or Adam. State such as momentum is kept while the
        rule stays the same; with `rounds_as_torch`, "sgd" and "nag" count as one rule, as do
        "torch_adam" and "adamw". Until this is called, a round's sum replaces the value.

        Row-sparse keys take "sgd", "nag" and "adam", lazily: only the rows pushed are updated.
        """
        self._store.set_optimizer(_mxnet.optimizer(optimizer))

    def set_gradient_compression(self, compression_params: Mapping[str, Any]) -> None:
        """Such as {"type": "2bit", "threshold": 0.5}, for later pushes. All workers must agree."""
        kind, threshold = _mxnet.compression(compression_params)
        self._store.set_gradient_compression(kind, threshold)
        self._compresses = kind != "none"

    @property
    def compresses(self) -> bool:
        """Whether `set_gradient_compression` has turned that on."""
        return self._compresses

    @staticmethod
    def is_capable(capability: str) -> bool:
        if capability.lower() != "optimizer":
            raise UsageError(f"there is no capability '{capability}'; the only one is 'optimizer'")
        return True

    def save_optimizer_states(self, *args: object, **kwargs: object) -> NoReturn:
        _mxnet.refuse("save_optimizer_states")

    def load_optimizer_states(self, *args: object, **kwargs: object) -> NoReturn:
        _mxnet.refuse("load_optimizer_states")

    def _set_updater(self, updater: object) -> NoReturn:
        _mxnet.refuse("_set_updater")

    def allocate(self, shape: int | Sequence[int]) -> NDArray[np.float32]:
        """Zeroed host memory that is exchanged without a copy, as is any contiguous part of it.

        `torch.from_numpy` makes a tensor of it. It is freed only with the store, which it keeps.
        """
        sides = [
            operator.index(side) for side in (shape if isinstance(shape, Sequence) else [shape])
        ]
        return np.frombuffer(self._store.allocate(sides), np.float32).reshape(sides)

    def init_keys(self, keys: Sequence[KeyInit]) -> None:
        """Collective. `init`, with layouts and rules of the keys' own."""
        self._store.init(keys)

    def exchange(self, bucket: PushPull | Sequence[PushPull]) -> Ticket:
        """Starts pushes, and the pulls that follow them. The keys of a bucket differ.

        The store keeps the tensors alive, but until the ticket is done, the values must stay
        unchanged and the outputs untouched. CUDA tensors are taken after the work that is queued on
        their library's current stream. In sync mode a push is done when every worker has pushed the
        key and the update is applied. Blocks while 16 earlier calls on a key are unfinished.
        """
        self._require_plain_steps()
        return self._store.exchange([bucket] if isinstance(bucket, PushPull) else bucket)

    def commit(
        self,
        step: WholeStep,
        *,
        max_norm: float | None = None,
        unscale: float = 1.0,
        discard: bool = False,
        other_norm: float = 0.0,
    ) -> Ticket:
        """Ends a step, whose pushes are then applied together, or else all skipped.

        Its gradients are multiplied by `unscale`, and then clipped to a norm of `max_norm`. It is
        skipped after an overflow under `skips_overflow`, and with `discard`. In sync mode all
        workers give it the same keys and arguments. Its pushes cannot be waited for before this
        call. The ticket is done once `step.norm` is known, ahead of the new weights.
        `other_norm` is that of gradients which the script applies itself, such as a table's. It
        counts in the step's norm as a key's would.

        Pushes under `skips_overflow` that name no step form one by themselves. It ends when the
        script waits for any of them or asks whether one is done, pushes one of its keys again, or
        calls `wait_all` or `barrier`. So start all of a step's pushes before the first wait.
        """
        return self._store.commit(step, max_norm, unscale, discard, other_norm)

    def fetch(self, key: Key | Sequence[Key], out: Tensor, priority: int = 0) -> Ticket:
        """Starts a `pull`. Until the ticket is done, `out` must stay untouched."""
        return self._store.pull(_mxnet.group(key, out), priority)

    def inspect(self, key: Key, array: KeyArray, out: Tensor) -> Ticket:
        """Starts a pull of any of a key's arrays, in float32 whatever the wire type.

        It is in no round, so one worker may make it alone.
        """
        return self._store.inspect(key, array, out)

    def overwrite(self, key: Key, array: KeyArray, value: Tensor, rule: Rule = "assign") -> Ticket:
        """Sets one of a key's arrays, outside any round. State is set for `rule`.

        Other workers must have no reply for the key on its way. With the values, the key's update
        count becomes the number of this worker's pushes.
        """
        return self._store.overwrite(key, array, value, rule)

    def all_reduce(
        self, name: str, values: Tensor, op: ReduceOp = "sum", *, partial: bool = False
    ) -> Ticket:
        """Starts to reduce up to 1 MiB of int64 or float64 on the host, in place and in rank order.

        It needs no key, goes ahead of all pushes, and is over the workers present, in async mode
        too. All make the calls of one name in the same order, and with the same size, type and
        `op`, or the job fails. So it does if one closes its store while others wait for it. Until
        the ticket is done, `values` must stay untouched. A sum of integers wraps, and a NaN wins
        any comparison.

        With `partial` it waits for no other worker: the result is over those that have made the
        call so far, each with its latest values. The last sees all, and the name starts afresh.
        """
        return self._store.all_reduce(name, values, op, partial)

    def broadcast_bytes(self, name: str, buffer: Tensor, root: int = 0) -> Ticket:
        """Starts to fill `buffer` with the bytes of the worker whose `place` is `root`.

        It is any contiguous array on the host, of any size. Nothing is rounded, and the servers
        keep nothing. Workers must agree as for `all_reduce`. If the job goes on without the root,
        the ticket raises RootLost on all the others or on none, and their buffers may then hold a
        part of its bytes.
        """
        return self._store.broadcast_bytes(name, buffer, root)

    def save_model(
        self, tensors: Sequence[ModelTensor], tables: Mapping[str, str] | None = None
    ) -> None:
        """For one worker alone. Sends a model to the scheduler, and waits until it is on the disk.

        Tensors are asked for one at a time. When the job ends well, the latest such model becomes
        model.safetensors, in place of the keys' values. If that one was left unfinished, the job
        fails instead. It does nothing with `save_model=False`, or without a job.

        The file also gets the tables as they are at the job's end, under their own names. With
        `tables={"net.users.": "users"}`, the table "users" becomes `net.users.weight` instead.
        """
        self._store.save_model(tensors, dict(tables or {}))

    def wait_all(self) -> None:
        """Waits for this worker's calls on keys and tables, all-reduces and broadcasts so far."""
        self._store.wait_all()

    def barrier(self) -> None:
        """Collective. First waits for this worker's writes to tables, and its async pushes."""
        self._store.barrier()

    _barrier = barrier

    def before_close(self, callback: Callable[[], object]) -> None:
        """Has `callback` run once, after those given earlier, before the store closes.

        It does not run once the job is known to have failed. At exit the status is not yet known,
        so it must make no collective call, which a worker that goes on training would never join.
        """
        self._before_close.append(callback)

    def _finish(self) -> None:
        while self._before_close and os.getpid() == self._process:
            try:
                self._before_close.pop(0)()
            except BaseException as error:
                self.abort(error)
                raise

    def _finish_at_exit(self) -> None:
        if not _process_exit.has_failed():
            self._finish()

    def close(self) -> None:
        """Finishes this worker's pushes and leaves the job, which ends when all have left.

        A script need not call it: the store is closed at exit, if the exit is a success. While an
        exception is being handled, as in a `finally`, that too is left to the exit.
        """
        if sys.exc_info()[1] is None or self.num_servers == 0:
            self._finish()
            self._store.close()

    def abort(self, cause: str | BaseException) -> None:
        """Fails the job with a text, or with an exception's traceback, unless it has ended."""
        self._before_close.clear()
        self._store.abort(cause if isinstance(cause, str) else _process_exit.describe(cause))

    def __enter__(self) -> "KVStore":
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if error is None or _process_exit.is_success(error):
            self._finish()
            self._store.close()
        else:
            self.abort(error)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a KVStore belongs to the process that created it, and cannot be pickled")


_creating = threading.Lock()
_of_job: list[KVStore] = []
_unclaimed: list[KVStore] = []  # made for the script, which may still ask for one


def create(
    name: str | None = None,
    *,
    wire_dtype: Literal["float32", "float16", "bfloat16", "int8", "int4"] | None = None,
    save_model: bool = True,
    shared_memory: bool = True,
    host_reduction: bool = True,
) -> KVStore:
    """Joins the job that the launcher started, and blocks until all of it has.

    Under torchrun or mp.spawn there is no such job, so the ranks start one. Every rank must call.

    name: local, device, dist_sync, dist_device_sync, dist_async or dist_device_async. None means
        dist_device_sync in a job, and otherwise device, a store for one worker alone.
    wire_dtype: how pushed and pulled values travel. None means the launcher's --wire-dtype, or
        else float32. int8 and int4 are only for local steps.
    save_model: whether the run directory gets a model file, by default of the keys' final values.
    shared_memory: False uses TCP even for servers on this host.
    host_reduction: whether the workers of a host sum their pushes before these cross the network.
    """
    launchers = os.environ.get("PACELINE_WIRE_DTYPE") or "float32"
    wire = wire_dtype or launchers
    options = save_model, shared_memory, host_reduction
    with _creating:
        if _unclaimed:
            is_sync = name in (None, "dist_sync", "dist_device_sync")
            if not is_sync or wire != launchers or not all(options):
                raise UsageError(
                    "this worker has joined its job with the first step of DistributedDataParallel,"
                    f" in sync mode and {launchers}, with the default options.\n  Create the store"
                    " before that step."
                )
            return _unclaimed.pop()
        plain = "float32" if wire in _LOCAL_TYPES else wire
        store = KVStore(_membership.join(name or "", plain, *options), wire)
        if store.num_servers > 0:
            _of_job.append(store)
            _process_exit.at_exit(store._finish_at_exit)
    return store


def create_for_plain_script() -> KVStore:
    """Internal. Joins the job in the name of a script that has not asked to."""
    with _process_exit.as_under_torchrun():
        _unclaimed.append(store := create())
    return store


def native_of(store: KVStore) -> _native.Store:
    """Internal. For the other classes of `_native`."""
    return store._store


def current() -> KVStore | None:
    """The store by which this worker has joined its job, if it has."""
    return _of_job[0] if _of_job else None
