"""Keeps the job's secret out of the environment, which child processes inherit and print.

A script may still start its own workers, as mp.spawn and Lightning do. So the secret moves to a
file in this process's memory, which only the same user can open, and a variable names that file.
"""

import os

VARIABLE = "PACELINE_SECRET"
FILE_VARIABLE = "PACELINE_SECRET_FILE"


def hide() -> str:
    """Moves the secret there if it is in the environment. Returns it, or ""."""
    secret = os.environ.pop(VARIABLE, "").strip(" \t\r\n")
    if secret:
        keep(secret)
    return secret


def keep(secret: str) -> tuple[int, int]:
    """Makes it the secret of this process and its children. Returns the arguments of `path`."""
    import ctypes

    # Python's own binding is missing from builds for an old C library, such as conda-forge's.
    # The descriptor stays open across exec, by which a script may run itself again.
    descriptor = ctypes.CDLL(None).memfd_create(b"paceline-secret", 0)
    os.fchmod(descriptor, 0o600)
    os.write(descriptor, os.fsencode(secret))
    place = int(os.readlink("/proc/self")), descriptor
    os.environ[FILE_VARIABLE] = path(*place)
    # Or the native module would prefer a secret that it took from there when it was loaded.
    os.putenv(VARIABLE, "")
    return place


def path(process: int, descriptor: int) -> str:
    return f"/proc/{process:d}/fd/{descriptor:d}"
