"""Lets one process of each worker join its job, once."""

import os

from paceline import _native, _process_exit

# Names the process that has joined and its job, for the programs that it starts.
_JOINED = "PACELINE_JOINED"


def _job() -> str:
    host = os.environ.get("DMLC_PS_ROOT_URI", "")
    return host and f"{host}:{os.environ.get('DMLC_PS_ROOT_PORT', '')}"


def join(
    name: str, wire_dtype: str, save_model: bool, shared_memory: bool, host_reduction: bool
) -> _native.Store:
    job = _job()
    if not job:
        return _native.Store(name, wire_dtype, save_model, shared_memory, host_reduction)

    process, _, joined = os.environ.get(_JOINED, "").partition("@")
    if joined == job and process == str(os.getpid()):
        raise _native.UsageError("this worker has joined its job already. Use its one store.")
    if joined == job:
        raise _native.UsageError(
            f"this process was started by a worker (process {process}), and cannot join its job."
            '\n  Create the store under `if __name__ == "__main__":`.'
        )
    _process_exit.watch()
    os.environ[_JOINED] = f"{os.getpid()}@{job}"
    try:
        store = _native.Store(name, wire_dtype, save_model, shared_memory, host_reduction)
    except (_native.UsageError, TypeError):
        del os.environ[_JOINED]
        raise
    # The launcher sets these, but a worker that was started by hand or joins late learns them now.
    for variable, value in (
        ("RANK", store.rank),
        ("WORLD_SIZE", store.num_workers),
        ("LOCAL_RANK", store.local_rank),
        ("LOCAL_WORLD_SIZE", store.num_local_workers),
    ):
        os.environ.setdefault(variable, str(value))
    return store
