"""A file system that serves a folder slowly, as a distant or overloaded one would.

Usage: slow_files.py FOLDER MOUNT_POINT MILLISECONDS_A_READ MEGABYTES_A_SECOND
It needs Debian's python3-fusepy, and ends when it is unmounted.
"""

import os
import sys
import threading
import time
from typing import Any

from fusepy import FUSE, Operations

# Smaller reads are of headers, which a real client would have read ahead.
SMALL_READ = 4096


class SlowFiles(Operations):  # type: ignore[misc]
    def __init__(self, folder: str, latency: float, bytes_per_second: float) -> None:
        self._folder = folder
        self._latency = latency
        self._bytes_per_second = bytes_per_second
        self._lock = threading.Lock()
        self._free_at = 0.0

    def getattr(self, path: str, fh: int | None = None) -> dict[str, Any]:
        status = os.stat(self._folder + path)
        return {name: getattr(status, name) for name in ("st_mode", "st_size", "st_mtime")}

    def open(self, path: str, flags: int) -> int:
        return os.open(self._folder + path, os.O_RDONLY)

    def release(self, path: str, fh: int) -> None:
        os.close(fh)

    def read(self, path: str, size: int, offset: int, fh: int) -> bytes:
        if size > SMALL_READ:
            with self._lock:
                start = max(self._free_at, time.monotonic())
                self._free_at = done = start + size / self._bytes_per_second
            time.sleep(max(done + self._latency - time.monotonic(), 0))
        return os.pread(fh, size, offset)


if __name__ == "__main__":
    source, mount_point, milliseconds, megabytes = sys.argv[1:]
    files = SlowFiles(source, float(milliseconds) / 1e3, float(megabytes) * 1e6)
    FUSE(files, mount_point, foreground=True, ro=True, direct_io=True)
