"""Makes sure that all ranks can encrypt DDP's traffic, before any of them sends some.

The ranks tell each other through the store of their process group, which takes anybody's word. So
nothing that it says can make a rank of a job with a secret send in clear.
"""

import sys
import time
from collections.abc import Mapping
from typing import Any

from paceline import _native, _secret

# As a rule DDP has just compared the ranks' models. With init_sync=False one may still compile.
_SECONDS_TO_AGREE = 300
# Each shows that the job has a secret. The last is set by a launcher, which always makes one.
_SIGNS_OF_A_SECRET = (
    _secret.VARIABLE,
    _secret.FILE_VARIABLE,
    "PACELINE_SECRET_SOCKET",
    "PACELINE_PROCESS",
)
_ALL, _NONE = "all ranks have the secret", "the ranks have no secret"


def agree_on_sealer(
    store: Any, rank: int, size: int, variables: Mapping[str, str]
) -> _native.Sealer | None:
    """Collective. Returns None if the job has no secret, and raises if it cannot use its secret."""
    key = f"paceline/{variables.get('TORCHELASTIC_RESTART_COUNT')}/sealing"
    needs_secret = any(map(variables.get, _SIGNS_OF_A_SECRET))
    sealer = None
    try:
        sealer = _native.Sealer()
    except _native.Error as error:
        if needs_secret:
            store.compare_set(key, "", f"rank {rank} failed: {str(error).rstrip('.')}")
    store.add(f"{key}/able", int(sealer is not None))
    decision = _decide(store, key, size)
    if sealer is not None and decision == _ALL:
        return sealer
    if sealer is not None or needs_secret or decision != _NONE:
        raise _native.Error(
            f"DDP's weights cannot be encrypted, and were not sent, because {decision}.\n  Give "
            "every worker Paceline's package and the job's secret. Or, on a network that you "
            "trust, pass --no-encrypt."
        )
    if store.add(f"{key}/told", 1) == 1:
        print(f"warning: DDP's weights are not encrypted, because {_NONE}", file=sys.stderr)
    return None


def _decide(store: Any, key: str, size: int) -> str:
    """The first decision holds."""
    is_last = store.add(f"{key}/arrived", 1) == size
    deadline = time.monotonic() + _SECONDS_TO_AGREE
    while not (is_last or store.check([key]) or time.monotonic() > deadline):
        time.sleep(0.005)
    if (able := store.add(f"{key}/able", 0)) in (0, size):
        proposal = _ALL if able else _NONE
    elif is_last:
        proposal = "only some ranks have a secret"
    else:
        proposal = f"some rank lacks Paceline's package, or is {_SECONDS_TO_AGREE} s late"
    return str(store.compare_set(key, "", proposal).decode())
