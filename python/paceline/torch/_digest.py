"""Finds replicas that have drifted apart, by comparing three numbers for each parameter."""

import contextlib
import functools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence

import numpy as np
import torch

from paceline.kvstore import Error, RootLost
from paceline.torch._job import Job
from paceline.torch._packet import broadcast, is_plain
from paceline.torch._private import write_mark
from paceline.torch._readback import Readback

_EARLY_STEPS = (1, 10, 100)
_EVERY_STEPS = 200
_EVERY_STEPS_IF_ONLY_TOLD = 1000
_ROUNDING = 1e-4  # of a parameter's norm; 16-bit types get more
_SAMPLE = 256  # elements of each parameter
_PIECE = 1 << 20  # elements at a time
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PRIME = 2**52 - 47  # float64 holds every smaller number
_ADVICE = (
    "Load and change weights on all workers alike, and give their optimizers the same settings "
    "and state."
)


class _Trace:
    """Cheap enough for every step: the marks of writes, and samples for those that leave none."""

    def __init__(self) -> None:
        self._marks: list[tuple[int, int]] = []
        self._places: dict[object, list[torch.Tensor]] = {}  # views, by device and type
        self._samples: list[torch.Tensor] = []

    def take(self, parameters: Iterable[torch.Tensor]) -> None:
        trained = [each for each in parameters if each.requires_grad]
        before, self._marks = self._marks, [write_mark(each) for each in trained]
        if [address for _, address in before] != [address for _, address in self._marks]:
            self._places = {}
            for each in trained:
                stored = each.untyped_storage().nbytes() // each.itemsize - each.storage_offset()
                place = each.data.as_strided((min(each.numel(), stored, _SAMPLE),), (1,))
                self._places.setdefault((each.device, each.dtype), []).append(place)
        self._samples = [torch.cat(places) for places in self._places.values()]

    @property
    def writes(self) -> int:
        return sum(count for count, _ in self._marks)

    def hash_samples(self) -> float:
        return sum(map(fingerprint, self._samples))

    def still_fits(self, parameters: Iterable[torch.Tensor]) -> bool:
        marks, samples = self._marks, self._samples
        self.take(parameters)
        return (
            bool(marks) and marks == self._marks and all(map(torch.equal, samples, self._samples))
        )


class ReplicaCheck:
    """Compares the workers' parameters now and then, and when the store closes.

    If it `enforces`, a difference of rounding is mended from worker 0, and a larger one raises.
    Otherwise it waits for no other worker, changes nothing, and warns once of a larger one.

    A step may touch little of the weights whose ids `sparse` gives, which is the same on all
    workers. So between the first comparison and the last, each takes only some of their rows.
    """

    def __init__(
        self,
        job: Job,
        parameters: Iterable[tuple[str, torch.Tensor]],
        sparse: Callable[[], Container[int]],
        enforces: bool = False,
    ) -> None:
        self._store = job.store
        self._members = job.members
        self._name = job.names.take("digest")
        self._enforces = enforces
        self._every = _EVERY_STEPS if enforces else _EVERY_STEPS_IF_ONLY_TOLD
        self._parameters = {
            name: each for name, each in parameters if job.members.are_several and is_plain(each)
        }
        self._sparse = sparse
        self._parts: dict[str, torch.Tensor] = {}  # of each, those that the digest is of
        self._steps = 0
        self._digest: Readback | None = None  # read a step later, so that no GPU is waited for
        self._trace = _Trace()  # of the last step's weights
        self._writes_when_compared = 0
        job.store.before_close(self.finish)

    def after_step(self) -> None:
        """On every worker, wherever the replicas should be equal."""
        if not self._parameters:
            return
        digest, self._digest = self._digest, None
        if digest is not None:
            self._compare_in_training(digest)
        self._steps += 1
        if self._steps in _EARLY_STEPS or self._steps % self._every == 0:
            self._parts = self._choose_parts()
            self._digest = _take_digest(self._parts)
        if self._enforces:
            self._trace.take(self._parameters.values())
            if digest is not None:
                self._writes_when_compared = self._trace.writes

    def start_afresh(self, name: str) -> None:
        """On every worker, when some are new. They are compared early, as at the start."""
        self._name, self._steps, self._digest = name, 0, None

    def finish(self) -> None:
        """A last comparison, with the workers that have finished before this one."""
        if not self._parameters:
            return
        # Scripts load their best or their averaged weights after training, often on one worker.
        # So the job fails only if its last step had already left signs of a difference.
        samples = self._trace.hash_samples()
        writes = self._trace.writes - self._writes_when_compared
        as_trained = self._trace.still_fits(self._parameters.values())
        signs = [not as_trained, samples, -samples, writes, -writes]
        digest = _take_digest(self._parameters)
        _, apart, (changed, *bounds) = self._compare("the end", digest, True, signs)
        were_unequal = bounds[0] != -bounds[1] or bounds[2] != -bounds[3]
        trained = [name for name in apart if self._parameters[name].requires_grad]
        self.close()
        if trained and were_unequal and not changed:
            raise Error(f"{_difference(trained)} at the end of training.\n  {_ADVICE}")
        if apart:
            self._store.warn(
                f"{_difference(apart)} at the end, and the model file has one worker's. That is "
                "as it should be only if the script changed them after its last step."
            )

    def close(self) -> None:
        """Makes no more comparisons."""
        self._parameters, self._parts, self._trace = {}, {}, _Trace()

    def _choose_parts(self) -> dict[str, torch.Tensor]:
        sparse = self._sparse() if self._steps > 1 else ()
        turn = self._steps // self._every
        parts = dict(self._parameters)
        for name, weight in self._parameters.items():
            if id(weight) in sparse and (stride := min(weight.numel() // _PIECE, len(weight))) > 1:
                parts[name] = weight.detach()[turn % stride :: stride]
        return parts

    def _compare_in_training(self, digest: Readback) -> None:
        unequal, apart, _ = self._compare("training", digest, partial=not self._enforces)
        if apart:
            self.close()
            found = f"{_difference(apart)} after step {self._steps}."
            if self._enforces:
                raise Error(f"{found}\n  {_ADVICE}")
            self._store.warn(f"{found} {_ADVICE}")
        elif self._enforces:
            with contextlib.suppress(RootLost):  # the next comparison mends it
                broadcast(self._store, self._name, (self._parts[name] for name in unequal))

    def _compare(
        self, when: str, digest: Readback, partial: bool, more: Sequence[float] = ()
    ) -> tuple[list[str], list[str], list[float]]:
        """The parameters that differ, those that do beyond rounding, and the maxima of `more`."""
        own = digest.wait().numpy()
        maxima = self._members.reduce(
            f"{self._name} in {when}, step {self._steps}",
            [*own.ravel(), *-own.ravel(), *more],
            "max",
            partial=partial,
        )
        highest, negated_lowest = np.reshape(maxima[: 2 * own.size], (2, -1, 3)).tolist()
        unequal, apart = [], []
        rows = zip(self._parameters.items(), highest, negated_lowest, strict=True)
        for (name, parameter), high, low in rows:
            if high[0] == -low[0]:
                continue
            unequal.append(name)
            if not all(_is_rounding(high[i] + low[i], high[2], parameter.dtype) for i in (1, 2)):
                apart.append(name)
        return unequal, apart, maxima[2 * own.size :]


def fingerprint(tensor: torch.Tensor) -> float:
    """A hash of its bits."""
    return float(_digest_of(tensor)[0])


def row_fingerprints(rows: torch.Tensor) -> torch.Tensor:
    """A hash of each row's bits, as int32 on the host. `rows` has two axes."""
    factors, _ = _random_weights(rows.device)
    terms = rows.view(_INTEGERS[rows.itemsize]) * factors[: rows.shape[1]]
    return (terms.sum(1) >> 32).to("cpu", torch.int32)


def _take_digest(tensors: Mapping[str, torch.Tensor]) -> Readback:
    digests = [_digest_of(tensor) for tensor in tensors.values()]
    return Readback(torch.stack([each.to(digests[0].device) for each in digests]))


def _difference(names: list[str]) -> str:
    others = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return f"the workers' weights differ by more than rounding in '{names[0]}'{others}"


def _is_rounding(spread: float, norm: float, dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and spread <= norm * max(_ROUNDING, 4 * torch.finfo(dtype).eps)


def _digest_of(tensor: torch.Tensor) -> torch.Tensor:
    """A hash of its bits; then a random projection and its norm, which tell how far it is off."""
    flat = tensor.detach().resolve_conj().resolve_neg().flatten()
    if flat.is_complex():
        flat = torch.view_as_real(flat).flatten()
    factors, direction = _random_weights(flat.device)
    codes, projections, squares = [], [], []
    for number, piece in enumerate(flat.split(_PIECE)):
        terms = piece.view(_INTEGERS[piece.itemsize]) * factors[: len(piece)]
        # With the high half folded in, changes to the top bits of 64 cannot cancel.
        codes.append(
            (terms ^ terms >> 32 if piece.itemsize == 8 else terms).sum() * (2 * number + 1)
        )
        values = piece.float().nan_to_num(0, 0, 0)
        projections.append((values * direction[: len(piece)]).sum())
        squares.append(values.square().sum())
    code, projection, square = (
        functools.reduce(torch.add, x) for x in (codes, projections, squares)
    )
    return torch.stack([(code % _PRIME).double(), projection.double(), square.sqrt().double()])


@functools.cache
def _random_weights(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The same in every process: odd 64-bit numbers, and numbers near 1 or -1."""
    bits = np.random.PCG64(0).random_raw(_PIECE).view(np.int64)
    direction = (bits / 2.0**63 + np.sign(bits) / 2).astype(np.float32)
    return torch.from_numpy(bits | 1).to(device), torch.from_numpy(direction).to(device)
