"""Runs the same build with a current OpenSSL, as a user can: by preloading its libcrypto."""

from bench import ROOT
from bench.harness.processes import MeasurementError, Words

_CURRENT = ROOT / ".peers/torch/lib/libcrypto.so.3"  # conda-forge's


def current_openssl() -> Words:
    """Options of `paceline launch` or `bench`. The exchange's JSON has the version in "openssl"."""
    if not _CURRENT.exists():
        raise MeasurementError(f"there is no current OpenSSL at {_CURRENT}")
    return ["--env", f"LD_PRELOAD={_CURRENT.resolve()}"]
