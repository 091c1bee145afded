"""Encrypts what DDP itself sends between hosts through the script's process group.

That is the first weights, the buffers at each forward pass, and the gradients of the first backward
pass. They cannot go by the servers, since a plain script joins its job only after its first step.
"""

import functools
import hashlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from paceline import _native
from paceline._torch_ranks import Ranks
from paceline.torch._attach._private import share_broadcasts
from paceline.torch._attach.seal_agreement import agree_on_sealer
from paceline.torch._host_group import backend_for
from paceline.torch._packet import Form, Packet, in_groups, is_plain
from paceline.torch._sparse.rows import Rows
from paceline.torch._streams import is_capturing

_EXTRA = _native.Sealer.EXTRA_BYTES
_CPU = torch.device("cpu")


class SealedGroup:
    """Collectives of the default group. All ranks make the same calls, in the same order."""

    def __init__(self, sealer: _native.Sealer) -> None:
        self._sealer = sealer
        self._calls = 0
        self._run = ""

    def broadcast(self, tensors: Sequence[torch.Tensor], root: int) -> None:
        for group in in_groups(tensors):
            forms, device = tuple(map(Form.of, group)), group[0].device
            is_small = sum(form.size for form in forms) < 1 << 20
            packet = (_kept_packet if is_small else Packet)(forms, device)
            box, purpose = packet.room(_EXTRA), self._next_purpose(_carrier(device))
            if dist.get_rank() == root:
                box[:-_EXTRA] = packet.pack(group)
                self._sealer.seal(purpose, box)
            carried = box.to(_carrier(device))
            dist.broadcast(carried, root)
            if dist.get_rank() != root:
                packet.unpack(self._open(purpose, carried.cpu(), root), group)

    def all_reduce(self, values: torch.Tensor) -> None:
        """Sums a flat tensor in place. Each rank adds up one part, in the order of the ranks."""
        rank, size, device = dist.get_rank(), dist.get_world_size(), _carrier(values.device)
        count = -(-len(values) // size)
        parts = torch.zeros(size * count, dtype=values.dtype, device=_CPU)
        parts[: len(values)] = values
        purpose = self._next_purpose(device)
        boxes = [
            self._seal(f"{purpose} from {rank} to {other}", part)
            for other, part in enumerate(parts.view(size, count))
        ]
        sent = torch.stack(boxes).to(device)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent)
        total = torch.zeros(
            count, dtype=torch.promote_types(values.dtype, torch.float32), device=_CPU
        )
        for other, box in enumerate(received.cpu()):
            total += self._open(f"{purpose} from {other} to {rank}", box, other).view(values.dtype)
        own = self._seal(f"{purpose} sum {rank}", total.to(values.dtype))
        dist.all_gather(list(received), own.to(device))
        sums = [
            self._open(f"{purpose} sum {other}", box, other)
            for other, box in enumerate(received.cpu())
        ]
        values.copy_(torch.cat(sums).view(values.dtype)[: len(values)])

    def all_reduce_rows(self, gradient: torch.Tensor) -> torch.Tensor:
        """The sum of sparse gradients. Each rank gets all ranks' rows, and adds them in order."""
        rank, size, device = dist.get_rank(), dist.get_world_size(), _carrier(gradient.device)
        own = Rows.of(gradient.float().coalesce())
        counts = torch.zeros(size, dtype=torch.float64, device=_CPU)
        counts[rank] = len(own.ids)
        self.all_reduce(counts)
        most, width = int(counts.max()), own.values.shape[1]
        ids, values = own.ids.new_zeros(most), own.values.new_zeros(most, width)
        ids[: len(own.ids)], values[: len(own.ids)] = own
        purpose = self._next_purpose(device)
        contents = torch.cat([ids.view(torch.uint8), values.flatten().view(torch.uint8)])
        sent = self._seal(f"{purpose} from {rank}", contents).to(device)
        received = [torch.empty_like(sent) for _ in range(size)]
        dist.all_gather(received, sent)
        terms = []
        for other, count in enumerate(map(int, counts)):
            opened = self._open(f"{purpose} from {other}", received[other].cpu(), other)
            their_ids = opened[: ids.nbytes].view(ids.dtype)
            their_values = opened[ids.nbytes :].view(values.dtype).view(most, width)
            terms.append(Rows(their_ids[:count], their_values[:count]))
        return Rows(*map(torch.cat, zip(*terms, strict=True))).coalesced().as_gradient(gradient)

    def _next_purpose(self, carrier: torch.device) -> str:
        """So that a box opens only in the call for which it was sealed."""
        self._run = self._run or _name_run(carrier)
        self._calls += 1
        return f"run {self._run} call {self._calls}"

    def _seal(self, purpose: str, values: torch.Tensor) -> torch.Tensor:
        box = torch.empty(values.nbytes + _EXTRA, dtype=torch.uint8, device=_CPU)
        box[:-_EXTRA] = values.view(torch.uint8)
        self._sealer.seal(purpose, box)
        return box

    def _open(self, purpose: str, box: torch.Tensor, sender: int) -> torch.Tensor:
        if not self._sealer.open(purpose, box):
            raise _native.Error(
                f"what DDP got from rank {sender} through torch.distributed was changed on its "
                "way, and was not used.\n  Start the job again. If this goes on, suspect the "
                "network, or somebody on it."
            )
        return box[:-_EXTRA]


# A model's buffers travel at every step.
_kept_packet = functools.lru_cache(maxsize=4)(Packet)


def _name_run(carrier: torch.device) -> str:
    """Collective. A name that no earlier run has had, though it may have had the same secret."""
    rank, own = dist.get_rank(), list(os.urandom(16))
    table = torch.zeros(dist.get_world_size(), len(own), dtype=torch.int32, device=carrier)
    table[rank] = torch.tensor(own, dtype=torch.int32, device=carrier)
    dist.all_reduce(table)
    rows = table.tolist()
    rows[rank] = own  # what came back may be a recording
    return hashlib.sha256(str(rows).encode()).hexdigest()


def _carrier(device: torch.device) -> torch.device:
    """Where the group can send from. NCCL takes nothing from the host."""
    return _CPU if backend_for(_CPU) else device


class _Sealing:
    def __init__(self) -> None:
        self.variables: Mapping[str, str] | None = None  # the launcher's, once it is installed
        self.process = 0

    @functools.cached_property
    def group(self) -> SealedGroup | None:
        """Collective at first. None only in a job without a secret."""
        assert self.variables is not None
        store = Ranks(dist.get_rank(), dist.get_world_size(), has_group=True).open_store()
        sealer = agree_on_sealer(store, dist.get_rank(), dist.get_world_size(), self.variables)
        return None if sealer is None else SealedGroup(sealer)


_sealing = _Sealing()


def is_wanted(variables: Mapping[str, str]) -> bool:
    """Whether the job spans hosts, and the user has not left it to the script's own back end."""
    return (
        "DMLC_PS_ROOT_URI" in variables
        and variables.get("LOCAL_WORLD_SIZE") != variables.get("WORLD_SIZE")
        and "1" not in (variables.get("PACELINE_NO_ENCRYPT"), variables.get("PACELINE_OBSERVE"))
    )


def install(variables: Mapping[str, str]) -> None:
    """Before the first wrapper is made."""
    if _sealing.variables is not None or not is_wanted(variables):
        return
    _sealing.variables, _sealing.process = variables, os.getpid()
    share_broadcasts(_broadcast_plain_tensors)


def _broadcast_plain_tensors(
    process_group: Any, tensors: Sequence[torch.Tensor], root: int
) -> Sequence[torch.Tensor]:
    if (sealed := sealed_for(process_group)) is None:
        return tensors
    sealed.broadcast([each for each in tensors if is_plain(each)], root)
    return [each for each in tensors if not is_plain(each)]


def sealed_for(process_group: Any) -> SealedGroup | None:
    """Collective. None if that group's traffic goes in clear."""
    variables = _sealing.variables
    if variables is None or os.getpid() != _sealing.process or is_capturing():
        return None
    is_whole = str(process_group.size()) == variables.get("WORLD_SIZE")
    return _sealing.group if is_whole and process_group is dist.group.WORLD else None
