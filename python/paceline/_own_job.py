"""Starts a job for workers that no launcher of ours has started.

Rank 0 starts the scheduler, and the first worker of each host a server, through `paceline daemons`.
They agree on that through torch.distributed's store. Anybody can read that store, so no secret
passes through it. It may also hold the keys of an earlier attempt, so ours have random names.
"""

import contextlib
import hashlib
import json
import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline import _native, _secret
from paceline._torch_ranks import TIMEOUT, Ranks

if TYPE_CHECKING:
    from torch.distributed import Store

_Message = dict[str, Any]

_MEETING = "paceline/meeting"  # names the current one
_DIRECTORY = "paceline/directory/"  # of the run, for its restarts
_MOST_SERVERS = 1024


def start(ranks: Ranks) -> None:
    """Collective. Leaves in the environment what a launcher would have put there."""
    job = _lead(ranks) if ranks.rank == 0 else _follow(ranks)
    if "error" in job:
        raise (_native.UsageError if job.get("usage") else _native.Error)(job["error"])
    if job["server"]:
        own = _start_daemons(ranks, job)
        if "error" in own:
            raise _native.Error(f"cannot start this host's server: {own['error']}")
    os.environ.update(
        DMLC_PS_ROOT_URI=job["host"],
        DMLC_PS_ROOT_PORT=str(job["port"]),
        DMLC_NUM_WORKER=str(ranks.size),
        DMLC_NUM_SERVER=str(job["servers"]),
        PACELINE_RANK=str(ranks.rank),
    )


def _lead(ranks: Ranks) -> _Message:
    """A store that we serve closes on return, so before any worker can be through `create`."""
    store = ranks.open_store()
    meeting = f"paceline/{secrets.token_hex(8)}"
    store.set(_MEETING, meeting)
    workers = [_describe_self(ranks)]
    for rank in range(1, ranks.size):
        for _ in _patiently(f"rank {rank}"):
            if store.check([f"{meeting}/{rank}"]):
                break
        workers.append(json.loads(store.get(f"{meeting}/{rank}")))

    hosts: dict[str, int] = {}  # the first rank of each
    for rank, worker in enumerate(workers):
        hosts.setdefault(worker["identity"], rank)
    servers = list(hosts.values())[:_MOST_SERVERS]
    job: _Message = {"servers": len(servers), "server": 0, "host": "127.0.0.1", "port": 0}
    if len(hosts) == 1:
        job["secret_file"] = _secret.keep(secrets.token_urlsafe(32))
    else:
        job["host"] = _address_facing(workers)
        job |= _refuse_without_one_secret(workers)
    if "error" not in job:
        job |= _start_scheduler(ranks, job, store)
    for rank, worker in enumerate(workers[1:], start=1):
        server = servers.index(rank) if rank in servers else None
        store.set(f"{meeting}/{worker['token']}", json.dumps({**job, "server": server}))
    for _ in _patiently("the other ranks"):
        if store.add(f"{meeting}/read", 0) == ranks.size - 1:
            break
    return job


def _follow(ranks: Ranks) -> _Message:
    me = _describe_self(ranks)
    store, greeted = ranks.open_store(), ""
    for _ in _patiently("rank 0"):
        try:
            meeting = store.get(_MEETING).decode() if store.check([_MEETING]) else ""
            if meeting and meeting != greeted:
                store.set(f"{meeting}/{ranks.rank}", json.dumps(me))
                greeted = meeting
            if meeting and store.check([f"{meeting}/{me['token']}"]):
                break
        except RuntimeError:
            if ranks.has_group or greeted:
                raise
            # It was that of an earlier process group, which rank 0 has only now destroyed.
            store = ranks.open_store()
    job: _Message = json.loads(store.get(f"{greeted}/{me['token']}"))
    if "secret_file" in job:
        # Only the same user can open another process's descriptors.
        _secret.keep(Path(_secret.path(*job["secret_file"])).read_text())
    # Rank 0 may close the store before its answer has left.
    with contextlib.suppress(RuntimeError):
        store.add(f"{greeted}/read", 1)
    return job


def _patiently(whom: str) -> Iterator[None]:
    """Yields now and then, until the time is up."""
    began, said = time.monotonic(), False
    while (waited := time.monotonic() - began) < TIMEOUT.total_seconds():
        yield
        if waited > 60 and not said:
            said = True
            print(f"Paceline is waiting for {whom} to create its store.", file=sys.stderr)
        time.sleep(min(0.002 + waited / 10, 0.2))
    raise _native.Error(
        f"{whom} did not create a store within {TIMEOUT.total_seconds():.0f} s. Every rank must,"
        " as by making its DistributedOptimizer."
    )


def _describe_self(ranks: Ranks) -> _Message:
    # Equal for processes that share loopback, and see each other in /proc.
    identity = [socket.gethostname()]
    with contextlib.suppress(OSError):
        identity += [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "pid")]
        identity.append(Path("/proc/sys/kernel/random/boot_id").read_text())
    master = os.environ.get("MASTER_ADDR") or (_host_of_group(ranks) if ranks.has_group else "")
    return {
        "token": secrets.token_hex(8),
        "name": identity[0],
        "identity": " ".join(identity),
        "address": _address_towards(master or identity[0]),
        "secret_check": _check_digits(),
    }


def _check_digits() -> str:
    """Of the secret, or "" for none: enough to show a slip, and too few to help a guess."""
    secret = b""
    with contextlib.suppress(OSError):
        secret = Path(os.environ.get(_secret.FILE_VARIABLE, "")).read_bytes().strip()
    return hashlib.sha256(secret).hexdigest()[:4] if secret else ""


def _host_of_group(ranks: Ranks) -> str:
    """That of its init_method, or "" for a file."""
    store = ranks.open_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return str(getattr(store, "host", ""))


def _address_towards(host: str) -> str:
    """This host's, on the way there; "" for none but loopback. It sends nothing."""
    with contextlib.suppress(OSError):
        places = socket.getaddrinfo(host.strip("[]"), 1, type=socket.SOCK_DGRAM)
        family, kind, _, _, place = min(places, key=lambda found: found[0] != socket.AF_INET)
        with socket.socket(family, kind) as probe:
            probe.connect(place)
            address: str = probe.getsockname()[0]
        if not address.startswith("127.") and address != "::1":
            return address
    return ""


def _address_facing(workers: list[_Message]) -> str:
    """Rank 0's. Its own name may mean loopback to it, as on Debian."""
    others = (worker for worker in workers if worker["identity"] != workers[0]["identity"])
    ways = (_address_towards(worker["address"]) for worker in others if worker["address"])
    return next(filter(None, ways), workers[0]["address"] or "127.0.0.1")


def _refuse_without_one_secret(workers: list[_Message]) -> _Message:
    for rank, worker in enumerate(workers):
        check = worker["secret_check"]
        if not check or check != workers[0]["secret_check"]:
            error = (
                f"a job on several hosts needs a secret, and rank {rank} ({worker['name']}) has"
                f" {'another than rank 0' if check else 'none that it can read'}."
                " Make one with:\n    head -c 32 /dev/urandom | base64\n  Give every host"
                f" that same text in {_secret.VARIABLE}, or in a file that {_secret.FILE_VARIABLE}"
                " names. Only a file reaches hosts from a script that has imported paceline."
            )
            return {"error": error, "usage": True}
    return {}


def _start_scheduler(ranks: Ranks, job: _Message, store: "Store") -> _Message:
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT") or "0"
    key = _DIRECTORY + os.environ.get("TORCHELASTIC_RUN_ID", "")
    out = os.environ.get("PACELINE_OUT", "")
    if not out and restarts != "0" and store.check([key]):
        # Only a name under runs/, since a stranger could have written it.
        out = f"runs/{Path(store.get(key).decode()).name}"
        out = out if Path(out, "logs", "scheduler.log").exists() else ""
    clear = ["--no-encrypt"] * (os.environ.get("PACELINE_NO_ENCRYPT") == "1")
    answer = _start_daemons(ranks, job, "--out", out, "--restarts", restarts, *clear)
    if "error" in answer:
        advice = "\n  With no launcher, PACELINE_OUT stands for --out." * (
            "--out" in answer["error"]
        )
        return {"error": f"rank 0 cannot start the job: {answer['error']}{advice}"}
    store.set(key, answer.pop("directory"))
    return answer


def _start_daemons(ranks: Ranks, job: _Message, *options: str) -> _Message:
    command = [str(Path(__file__).parent / "bin" / "paceline"), "daemons", *options]
    command += [f"--parent={os.getpid()}", f"--workers={ranks.size}", f"--servers={job['servers']}"]
    command += [f"--server-rank={job['server']}", f"--host={job['host']}", f"--port={job['port']}"]
    try:
        # In a session of their own, they serve a script that saves after its group has got SIGTERM.
        daemons = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, start_new_session=True
        )
    except OSError as error:
        return {"error": f"cannot run {command[0]}: {error.strerror}"}
    assert daemons.stdout is not None
    with daemons.stdout:
        text = daemons.stdout.read()
    answer: _Message = json.loads(text) if text else {"error": "paceline daemons gave no answer"}
    if "error" in answer:
        daemons.wait()
    else:
        _native.outlast_daemons(daemons.pid)
        daemons.returncode = 0  # so that Popen leaves the real one to the exit
    return answer
