from collections.abc import Callable, Sequence

from paceline._requests import (
    Key,
    KeyInit,
    ModelTensor,
    Optimizer,
    PushPull,
    Resumed,
    Tensor,
    Terms,
)

__version__: str
EXIT_JOB_STOPPED: int
EXIT_CANNOT_RESUME: int

def abort_job(cause: str) -> None: ...
def outlast_daemons(process: int) -> None: ...
def leave_before_exit(status: int) -> int: ...
def note_exiting(cause: str) -> None: ...
def set_exit_status(status: int) -> None: ...
def print_error(message: str) -> None: ...
def can_open_gpu(ordinal: int) -> bool: ...
def host_memory() -> tuple[int, int, int]:
    """This process's resident bytes at their highest and now, and how many more it could have."""

class Sealer:
    """Encrypts with the job's secret. A box is its contents, and then room for so many bytes."""

    EXTRA_BYTES: int
    def __init__(self) -> None: ...
    def seal(self, purpose: str, box: Tensor) -> None: ...
    def open(self, purpose: str, box: Tensor) -> bool: ...

class Error(RuntimeError):
    """A failure that the user can act on. The text names the cause."""

class UsageError(Error, ValueError):
    """A wrong setting."""

class JobStopped(Error):
    """The job was stopped because of another member. The text is that member's cause."""

class JobOver(Error):
    """The job ended well before this worker could enter it."""

class RootLost(Error):
    """A broadcast's root was lost, in a job that goes on without it."""

class CannotResume(Error):
    """No checkpoint is fit to continue from."""

class Ticket:
    """Stands for a call under way. It may be dropped."""

    def wait(self) -> None:
        """Returns once the outputs hold the new values, for the host and for every stream."""

    def overflowed(self) -> bool:
        """Waits, and tells whether the call's whole step was skipped, as after an overflow."""

    def done(self, timeout: float = 0.0) -> bool:
        """Whether `wait` would return or raise within `timeout` seconds."""

class WholeStep:
    """Pushes that are applied together, with one factor, or not at all. See `KVStore.commit`."""

    def __init__(self) -> None: ...
    @property
    def norm(self) -> float:
        """Of its gradients, after unscaling and before clipping, once its commit is done."""

class Balancer:
    """That of worker/kvstore/position, with the clock and the reports of a store."""

    def __init__(
        self,
        store: Store,
        lead: int,
        least: int,
        start_sum: Callable[[list[float]], Callable[[], list[float]]],
    ) -> None: ...
    def set_most(self, most: int) -> None: ...
    def restart_clock(self) -> None: ...
    def end_step(self, step: int, first_batch: int, last_batch: int) -> None: ...

class BatchAssigner:
    """That of worker/kvstore/position, for one epoch. Ranges are pairs of a start and an end."""

    def __init__(
        self,
        samples: int,
        batch: int,
        start: tuple[int, int, Sequence[Sequence[int]]],  # its step, cursor and owed ranges
        lease: Callable[[int], int | None] | None,
        regroup_every: int,
        balancer: Balancer | None,
    ) -> None: ...
    anchor: tuple[int, int, list[tuple[int, int]]]
    position: tuple[int, int, list[tuple[int, int]]]
    steps_left: int  # from `position`
    def before(self, step: int) -> tuple[int, int, list[tuple[int, int]]]: ...
    def next(self) -> tuple[int, list[tuple[int, int]], list[tuple[int, int]]] | None:
        """A step, the ranges of its batch, and those of this worker's share."""

    def on_regroup(self, terms: Terms) -> bool: ...
    def rewind(self) -> None: ...

class LocalSteps:
    """That of worker/kvstore/local. `weights` is an OwnWeights, and `options` a LocalSteps."""

    def __init__(
        self,
        store: Store,
        # For each: its key, shape and order of axes, and whether it is only averaged.
        tensors: Sequence[tuple[str, Sequence[int], Sequence[int], bool]],
        weights: object,
        options: object,
        wire_dtype: str,
        inner_momentum: float,
    ) -> None: ...
    def after_step(self, samples: int) -> None: ...
    def synchronize(self) -> None: ...
    def restart(self) -> None: ...
    def read_shared(self, tensor: int, out: Tensor) -> None: ...
    def save(self, name: str) -> None: ...
    def restore(self, name: str) -> bool: ...

class Store:
    def __init__(
        self,
        type: str,
        wire_dtype: str,
        save_model: bool,
        shared_memory: bool,
        host_reduction: bool,
    ) -> None: ...
    type: str
    is_async: bool
    rank: int
    num_workers: int
    local_rank: int
    num_local_workers: int
    num_servers: int
    num_local_servers: int
    members: int
    place: int
    planned_workers: int
    min_workers: int
    joined_late: bool
    checkpoints: bool
    checkpoint_steps: int
    checkpoint_option: str
    resumed: Resumed | None
    stop_requested: bool
    stop_timeout: float
    def allocate(self, shape: Sequence[int]) -> memoryview: ...
    def init(self, keys: Sequence[KeyInit]) -> None: ...
    def broadcast(
        self, keys: Sequence[KeyInit], outs: Sequence[tuple[Key, Tensor]], priority: int
    ) -> None: ...
    def set_optimizer(self, optimizer: Optimizer) -> None: ...
    def set_gradient_compression(self, type: str, threshold: float) -> None: ...
    def exchange(self, calls: Sequence[PushPull]) -> Ticket: ...
    def commit(
        self, step: WholeStep, max_norm: float | None, unscale: float, discard: bool
    ) -> Ticket: ...
    def push_copies(self, calls: Sequence[PushPull]) -> None: ...
    def pull(self, outs: Sequence[tuple[Key, Tensor]], priority: int) -> Ticket: ...
    def inspect(self, key: Key, array: str, out: Tensor) -> Ticket: ...
    def overwrite(self, key: Key, array: str, value: Tensor, rule: str) -> Ticket: ...
    def all_reduce(self, name: str, values: Tensor, op: str, partial: bool) -> Ticket: ...
    def broadcast_bytes(self, name: str, buffer: Tensor, root: int) -> Ticket: ...
    def save_model(self, tensors: Sequence[ModelTensor]) -> None: ...
    def wait_all(self) -> None: ...
    def barrier(self) -> None: ...
    def install_probe(
        self, look: Callable[[list[int]], tuple[bytes, int, str, bool, int]]
    ) -> None: ...
    def close(self) -> None: ...
    def abort(self, cause: str) -> None: ...
    def describe(
        self,
        settings: Sequence[tuple[str, str, bool]],
        warnings: Sequence[str],
        total_steps: int,
        log_every: int,
        model_json: str,
        phrases: dict[str, str],
        lazy_keys: bool,
        local_steps: int,
        wire_dtype: str,
    ) -> None: ...
    def report_step(
        self,
        step: int,
        epoch: int,
        samples: int,
        seconds: float,
        learning_rate: float,
        metrics: Sequence[tuple[str, float]],
        ended: float | None,
    ) -> None: ...
    def report_epoch(self, epoch: int, seconds: float, idle: float) -> None: ...
    def report_validation(
        self, epoch: int, samples: int, metrics: Sequence[tuple[str, float]]
    ) -> None: ...
    def warn(self, text: str) -> None: ...
    def add_wait(self, cause: str, since: float) -> None: ...
    def begin_step(self, step: int) -> bool: ...
    def regroup(self, step: int, state: str, defers_joiners: bool) -> Terms: ...
    def lease(self) -> int: ...
    def lease_below(self, limit: int) -> int | None: ...
    def start_leases(self, next_lease: int, open_leases: Sequence[int]) -> None: ...
    def set_max_staleness(self, updates: int) -> None: ...
    def checkpoint(self, step: int, program_state: str) -> None: ...
    def write_state(self, name: str, data: Tensor) -> None: ...
    def read_state(self, name: str, offset: int, out: Tensor) -> None: ...
    def mark_step(self, step: int, program_state: str, states: dict[str, bytes]) -> None: ...
    def withdraw_marks(self, reason: str) -> None: ...
    def await_end(self) -> str: ...
    def request_stop(self, signal: int) -> None: ...
