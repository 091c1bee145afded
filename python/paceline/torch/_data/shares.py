"""Which samples of an epoch this worker takes. The store's BatchAssigner does the arithmetic."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from paceline._native import Balancer, BatchAssigner
from paceline.kvstore import Terms
from paceline.torch._data.order import Order, Ranges

# The number of the next batch in the run; how far the order has been handed out; and what lost
# workers owe of that.
Position = tuple[int, int, Ranges]


@dataclass(frozen=True)
class Share:
    """This worker's part of one batch of the job."""

    number: int  # of that batch in the run
    start: int  # in the order
    ranges: Ranges  # of the order; none if `samples` is zero
    indices: list[Any]
    samples: int  # zero: the indices are others', and only let this worker take part in the step
    weight: float  # its samples, as a multiple of the workers' mean


class Shares:
    """With `lease`, a batch is one worker's alone. Otherwise it is meant for `workers` together.

    Nothing is assigned before the first `regroup`. With `pads`, no share is a single sample, on
    which batch norm may fail.
    """

    def __init__(
        self,
        order: Order,
        start: Position,
        workers: int,
        pads: bool,
        lease: Callable[[int], int | None] | None = None,
        regroup_every: int = 0,
        balancer: Balancer | None = None,
    ) -> None:
        source = order.source
        sharers = 1 if lease else workers
        used = source.used_of(len(order), sharers)
        number, cursor, owed = start
        # With another batch size than the checkpoint's, drop_last may end the epoch earlier.
        owed = [(first, min(stop, used)) for first, stop in owed if first < used]
        start = number, min(cursor, used), owed
        batch = source.batch_size * sharers
        self.assigner = BatchAssigner(used, batch, start, lease, regroup_every, balancer)
        self._order = order
        self._pads = pads and source.batch_size > 1 and len(order) > 1
        self._leases = lease is not None
        self._members = 1

    def regroup(self, terms: Terms) -> bool:
        """Their steps are batches. Returns whether the shares assigned ahead still hold."""
        self._members = 1 if self._leases else terms.members
        return self.assigner.on_regroup(terms)

    def __iter__(self) -> Iterator[Share]:
        order = self._order
        while (assigned := self.assigner.next()) is not None:
            number, batch, own = assigned
            start = (own or batch)[0][0]
            indices = order.indices(own or [(start, start + 1)])
            if self._pads and len(indices) == 1:
                other = (start - 1) % len(order)
                indices += order.indices([(other, other + 1)])
            samples = order.samples(own)
            weight = samples * self._members / max(order.samples(batch), 1)
            yield Share(number, start, own, indices, samples, weight)


def even_terms(step: int, members: int, place: int) -> Terms:
    """With nothing owed."""
    return Terms(0, step, members, place, members, (), False, "", False, False, False, step, ())
