"""What a PyTorch script shows of its model on a host's link."""

# ruff: noqa: F811 (arguments name the fixtures that are imported)

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from nodes import SECRET, hosts, said  # noqa: F401
from paceline import _native

# Rank 0 captures its own host's link. Each kind of tensor is all alike, and has a value of its own.
CAPTURED = """
    import json, os, socket, struct
    import torch, torch.distributed as dist

    rank = int(os.environ["RANK"])
    capture = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    capture.setsockopt(socket.SOL_SOCKET, 33, 64 << 20)  # SO_RCVBUFFORCE
    capture.bind(("eth0", 3))
    capture.setblocking(False)
    dist.init_process_group("gloo")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.full((1001,), 1.25 if rank == 0 else 0.0))
            self.table = torch.nn.Embedding.from_pretrained(torch.zeros(5, 16), False, sparse=True)
            self.register_buffer("statistics", torch.zeros(1000))
            self.register_buffer("count", torch.tensor(rank + 7))

        def forward(self, slope):
            return slope * (self.weight.sum() + 6 * self.table(torch.tensor([1, 2 + rank])).sum())

    model = Model()
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(ddp.parameters(), 1)
    for slope in (9.0, 15.0, 15.0):
        model.statistics.fill_(2.75 if rank == 0 else 0.0)
        optimizer.zero_grad()
        ddp(slope).backward()
        optimizer.step()
    dist.barrier()

    seen = b""
    try:
        while True:
            seen += capture.recv(1 << 18)
    except BlockingIOError:
        pass
    values = {"weights": 1.25, "buffers": 2.75, "first gradients": 9.0, "gradients": 15.0}
    values |= {"first rows": 18.0, "rows": 30.0}
    assert model.table.weight.T.tolist() == [[0, -234, -78, -78, -78]] * 16
    shown = [name for name, value in values.items() if struct.pack("f", value) * 8 in seen]
    state = [each.unique().tolist() for each in (model.weight, model.statistics, model.count)]
    print("RESULT", json.dumps([rank, state, shown]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("clear", [False, True])
def test_a_capture_shows_a_ddp_scripts_tensors_only_with_no_encrypt(launch, hosts, clear):
    pytest.importorskip("torch")
    flags = [*hosts.launch_flags([1, 2, 2]), *["--no-encrypt"] * clear]
    job = launch(CAPTURED, workers=3, flags=flags, prefix=hosts.on(1))
    results = said(job)
    assert [state for _, state, _ in results] == [[[1.25 - 39], [2.75], [7]]] * 3, job.output
    kinds = ["weights", "buffers", "first gradients", "gradients", "first rows", "rows"]
    assert results[0][2] == kinds * clear
    assert "not encrypted" not in job.output


def test_a_box_opens_only_unchanged_and_for_its_purpose(monkeypatch, tmp_path):
    def sealer_with(secret):
        (path := tmp_path / secret).touch(0o600)
        path.write_text(secret)
        monkeypatch.setenv("PACELINE_SECRET_FILE", str(path))
        return _native.Sealer()

    sealer, text = sealer_with(SECRET), b"the first weights"
    box = np.frombuffer(text + bytes(sealer.EXTRA_BYTES), np.uint8).copy()
    sealer.seal("call 1", box)
    assert text not in box.tobytes()
    assert not sealer.open("call 2", box.copy())
    assert not sealer_with(SECRET + "!").open("call 1", box.copy())
    for place in range(len(box)):
        assert not sealer.open("call 1", box ^ (np.arange(len(box)) == place).astype(np.uint8))
    assert sealer.open("call 1", box) and box.tobytes().startswith(text)


@pytest.mark.slow
def test_first_weights_of_an_earlier_run_with_the_same_secret_are_refused(monkeypatch, tmp_path):
    torch = pytest.importorskip("torch")
    from paceline.torch._attach import sealed_group

    (path := tmp_path / "secret").touch(0o600)
    path.write_text(SECRET)
    monkeypatch.setenv("PACELINE_SECRET_FILE", str(path))
    monkeypatch.setattr(sealed_group, "_carrier", lambda device: device)

    def broadcast_as(rank, carry, weights):
        """In a new run of two ranks, each of whose collectives is `carry`."""
        group = SimpleNamespace(
            get_rank=lambda: rank, get_world_size=lambda: 2, all_reduce=carry, broadcast=carry
        )
        monkeypatch.setattr(sealed_group, "dist", group)
        sealed_group.SealedGroup(_native.Sealer()).broadcast([weights], 0)

    recording, weights = [], torch.zeros(4)
    broadcast_as(0, lambda sent, *_: recording.append(sent.clone()), torch.ones(4))
    with pytest.raises(_native.Error, match="was changed on its way"):
        broadcast_as(1, lambda received, *_: received.copy_(recording.pop(0)), weights)
    assert not recording and not weights.any()


# For each of two ranks that has the package: whether it has the secret.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("secrets", "launched", "forged", "outcome"),
    [
        ([True, True], True, False, "sealed"),
        ([False, False], False, False, "clear"),
        ([False], False, False, "clear"),
        ([True], True, False, "lacks Paceline's package"),
        ([True, False], True, False, "rank 1 failed: this worker has no secret"),
        ([False, False], True, False, "failed: this worker has no secret"),
        ([True, False], False, False, "only some ranks have a secret"),
        ([True, True], False, True, "the ranks have no secret"),
    ],
)
def test_ddps_weights_go_in_clear_only_in_a_job_without_a_secret(
    monkeypatch, secrets, launched, forged, outcome
):
    dist = pytest.importorskip("torch.distributed")
    from paceline.torch._attach import seal_agreement

    own, store = threading.local(), dist.HashStore()

    def make_sealer():
        if not secrets[own.rank]:
            raise _native.Error("this worker has no secret")
        return "sealed"

    def agree(rank):
        own.rank, variables = rank, {"PACELINE_PROCESS": "1"} if launched else {}
        try:
            return seal_agreement.agree_on_sealer(store, rank, 2, variables) or "clear"
        except _native.Error as error:
            return str(error)

    monkeypatch.setattr(_native, "Sealer", make_sealer)
    monkeypatch.setattr(seal_agreement, "_SECONDS_TO_AGREE", 60 * (len(secrets) - 1))
    if forged:
        store.set("paceline/None/sealing", seal_agreement._NONE)
    with ThreadPoolExecutor(2) as pool:
        for found in pool.map(agree, range(len(secrets))):
            is_refused = outcome in found and found.endswith("pass --no-encrypt.")
            assert found == outcome if outcome in ("sealed", "clear") else is_refused, found
