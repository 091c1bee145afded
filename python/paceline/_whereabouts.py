"""Tells the store where a script is that has made no call for a while, and what it could still do.

The job names a stuck worker's place by this. It finds a deadlock only among workers none of whose
threads can make another call.
"""

import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from types import FrameType

_LIBRARIES = (
    sysconfig.get_path("stdlib") + os.sep,
    os.path.dirname(__file__) + os.sep,
    "<frozen ",
)
# The threads that these files start run nothing of the script's, and never call a store
# while another thread waits in it.
_BYSTANDERS = (
    "/multiprocessing/queues.py",
    "/multiprocessing/resource_sharer.py",
    "/paceline/torch/_tables/loaders.py",
    "/tensorboard/summary/writer/event_file_writer.py",
    "/torch/_inductor/compile_worker/subproc_pool.py",
    "/torch/utils/data/_utils/pin_memory.py",
    "/tqdm/_monitor.py",
)
# A thread that stays in one of these waits for the other ranks.
_COLLECTIVES = (
    "/paceline/torch/_collective_waits.py",
    "/torch/distributed/distributed_c10d.py",
    "/torch/distributed/utils.py",
    "/torch/futures/__init__.py",
    "/torch/nn/parallel/distributed.py",
)
_MOST_FRAMES = 3  # of the script's own, in a place
_MOST_THREADS = 3  # besides the main one


@dataclass
class TorchWaits:
    """What the stacks do not show of the waits for torch.distributed."""

    ended: int = 0
    in_reduction: bool = False  # DDP's own, at the end of a backward pass


torch_waits = TorchWaits()


def look(blocked: Collection[int]) -> tuple[bytes, int, str, bool, int]:
    """`blocked` are the threads that wait in the store. Returns a Sighting, and `ended`."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    main = threading.main_thread().ident
    busy = [
        thread
        for thread, frame in frames.items()
        if thread not in blocked
        and not _is_bystander(frame)
        and not _waits_for_a_thread(frame, frames, blocked)
    ]
    where = "at " + _describe(frames[main]) if main in frames else "at its exit"
    others = [thread for thread in (*busy, *blocked) if thread != main and thread in frames]
    for thread in others[:_MOST_THREADS]:
        where += "; another thread is at " + _describe(frames[thread], most=1)
    trace = hash(
        tuple(
            (frame.f_code.co_filename, line)
            for thread in busy
            for frame, line in traceback.walk_stack(frames[thread])
        )
    )
    collective = _collective_in(frames[main]) if main in frames else ""
    return where.encode(errors="backslashreplace"), trace, collective, not busy, torch_waits.ended


def waits_in_collective() -> bool:
    """Whether the main thread is in one of torch.distributed's."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return frame is not None and bool(_collective_in(frame))


def _stack(frame: FrameType) -> list[FrameType]:
    """The innermost first."""
    return [each for each, _ in traceback.walk_stack(frame)]


def _is_library(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return file.startswith(_LIBRARIES) or "-packages" + os.sep in file


def _describe(frame: FrameType, most: int = _MOST_FRAMES) -> str:
    """The innermost frame, and the script's own that lead there."""
    stack = _stack(frame)
    shown = [each for each in stack if not _is_library(each)][:most]
    if not shown or (_is_library(frame) and not frame.f_code.co_filename.startswith(_LIBRARIES[1])):
        shown.insert(0, frame)
    return ", called from ".join(
        f"{each.f_code.co_filename}:{each.f_lineno} in {each.f_code.co_name}" for each in shown
    )


def _is_bystander(frame: FrameType) -> bool:
    files = [each.f_code.co_filename for each in reversed(_stack(frame))]
    body = next((file for file in files if file != threading.__file__), "")
    return body.endswith(_BYSTANDERS)


def _waits_for_a_thread(
    frame: FrameType, frames: Mapping[int, FrameType], blocked: Collection[int]
) -> bool:
    """Whether it stays where it is until another thread of the script acts."""
    file, function = frame.f_code.co_filename, frame.f_code.co_name
    if function == "_engine_run_backward":
        # For a GPU, the callbacks of a backward pass run on a thread that PyTorch has started.
        return any(_is_native(thread, frames) for thread in blocked)
    if file.endswith("/concurrent/futures/thread.py") and function == "_worker":
        queue = frame.f_locals.get("work_queue")
        return queue is not None and bool(queue.empty())
    if file != threading.__file__:
        return False
    variables = frame.f_locals
    if variables.get("timeout") not in (None, -1):
        return False
    if function == "wait":
        return variables.get("waiter") in getattr(variables["self"], "_waiters", ())
    if function in ("join", "_wait_for_tstate_lock"):
        return variables["self"].ident in frames
    return function == "_shutdown"


def _is_native(thread: int, frames: Mapping[int, FrameType]) -> bool:
    if thread == threading.main_thread().ident or thread not in frames:
        return False
    return _stack(frames[thread])[-1].f_code.co_filename != threading.__file__


def _collective_in(frame: FrameType) -> str:
    if frame.f_code.co_name == "_engine_run_backward" and torch_waits.in_reduction:
        return "DDP's all-reduce"
    if not frame.f_code.co_filename.endswith(_COLLECTIVES):
        return ""
    calls = [each for each in _stack(frame) if each.f_code.co_filename.endswith(_COLLECTIVES[1])]
    return "torch.distributed" + (f".{calls[-1].f_code.co_name}" if calls else "")
