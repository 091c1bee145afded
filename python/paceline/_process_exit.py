"""Makes an exception that a script does not catch the failure of its job.

These hooks only learn the cause. The store is closed, or not, when the exit status is known: see
python/native/process_exit.h.
"""

import atexit
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any, NoReturn

from paceline import _native

_LONGEST_CAUSE = 16_000  # characters
_uncaught = threading.Event()
_at_exit: list[Callable[[], None]] = []
_caught: list[BaseException] = []  # by multiprocessing, which then called sys.exit
_survived: list[object] = []  # before the job, as by the notebook that has forked this worker


def describe(error: BaseException) -> str:
    """A line that sums it up, for where there is room for no more, and then the traceback."""
    if isinstance(error, SystemExit):
        return f"its script exited with {'status ' * isinstance(error.code, int)}{error.code}"
    message = traceback.format_exception_only(error)
    summary = next((line for line in message if not line.startswith(" ")), message[-1])
    text = summary.splitlines()[0][:500] + "\n" + "".join(traceback.format_exception(error))
    if len(text) > _LONGEST_CAUSE:
        half = _LONGEST_CAUSE // 2
        text = f"{text[:half]}\n  ...\n{text[-half:]}"
    return text.rstrip().encode(errors="backslashreplace").decode()


def is_success(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and error.code in (None, 0)


def has_failed() -> bool:
    """Whether an exception has ended the script, or one of its threads."""
    return _uncaught.is_set() or _last_error() is not None


def _last_error() -> BaseException | None:
    """Python keeps the one that ended the script, even if the script has replaced our hook."""
    error: BaseException | None = getattr(sys, "last_value", None)
    if error is None or error in _survived:
        return _caught[-1] if _caught else None
    return error


def at_exit(callback: Callable[[], None]) -> None:
    """As atexit.register, but also in a process that multiprocessing has forked."""
    atexit.register(callback)
    _at_exit.append(callback)


@functools.cache
def watch() -> None:
    """For a worker of a job. The hooks that were there still run."""
    process = os.getpid()
    _survived.append(getattr(sys, "last_value", None))
    excepthook, thread_hook, unraisablehook = (
        sys.excepthook,
        threading.excepthook,
        sys.unraisablehook,
    )

    def ends_job(error: BaseException | None) -> bool:
        """Returns whether the error only echoes the job's end, and so has no traceback to show."""
        interactive = sys.flags.inspect or hasattr(sys, "ps1")
        if error is None or isinstance(error, SystemExit) or interactive or os.getpid() != process:
            return False
        _uncaught.set()
        if _is_echo(error):
            return True
        _native.abort_job(describe(error))
        return False

    def in_main(
        kind: type[BaseException], error: BaseException, frames: TracebackType | None
    ) -> None:
        if ends_job(error):
            _report_echo(error)
        else:
            excepthook(kind, error, frames)

    def in_thread(arguments: threading.ExceptHookArgs) -> None:
        if not ends_job(arguments.exc_value):
            thread_hook(arguments)

    def in_exit_handler(arguments: Any) -> None:
        # Python also reports the errors of destructors here, which scripts are used to surviving.
        if "atexit" not in (arguments.err_msg or "") or not ends_job(arguments.exc_value):
            unraisablehook(arguments)

    sys.excepthook, threading.excepthook, sys.unraisablehook = in_main, in_thread, in_exit_handler
    atexit.register(_note_exiting)
    if (multiprocessing := sys.modules.get("multiprocessing")) and multiprocessing.parent_process():
        _watch_exit_calls(process)


@contextmanager
def as_under_torchrun() -> Iterator[None]:
    """Around `watch`, for a script that may survive its threads' errors, or end with `os._exit`."""
    hooks = threading.excepthook, sys.unraisablehook
    yield
    threading.excepthook, sys.unraisablehook = hooks
    _watch_exit_calls(os.getpid())


def _watch_exit_calls(process: int) -> None:
    """For a child of mp.spawn, whose exceptions reach no hook. If forked, it runs no handler."""
    exit_python, exit_process = sys.exit, os._exit

    def exit_with_cause(status: Any = None, /) -> NoReturn:
        error = sys.exc_info()[1]
        ends_process = threading.current_thread() is threading.main_thread()
        if ends_process and status not in (None, 0) and isinstance(error, Exception):
            _caught.append(error)
        exit_python(status)

    def exit_after_leaving(status: int) -> NoReturn:
        try:
            while os.getpid() == process and status == 0 and _at_exit:
                _at_exit.pop()()
        except Exception as error:
            if not _is_echo(error):
                traceback.print_exc()
            status = 1
        finally:
            if os.getpid() == process:
                _note_exiting()
                status = _native.leave_before_exit(status)
            exit_process(status)

    sys.exit, os._exit = exit_with_cause, exit_after_leaving


def _is_echo(error: BaseException) -> bool:
    return isinstance(error, (_native.JobStopped, _native.JobOver, _native.CannotResume))


def _status_of_echo(error: BaseException) -> int:
    if isinstance(error, _native.JobOver):
        return 0
    stopped = isinstance(error, _native.JobStopped)
    return _native.EXIT_JOB_STOPPED if stopped else _native.EXIT_CANNOT_RESUME


def _report_echo(error: BaseException) -> None:
    if isinstance(error, _native.JobOver):
        print(error, file=sys.stderr)
    else:
        _native.print_error(str(error))


def _note_exiting() -> None:
    error = _last_error()
    if error is not None and _is_echo(error):
        _native.set_exit_status(_status_of_echo(error))
    _native.note_exiting("" if error is None else describe(error))
