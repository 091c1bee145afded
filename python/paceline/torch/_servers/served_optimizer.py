"""What the servers hold of one optimizer: a key for each parameter, with its state."""

import dataclasses
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch import nn

from paceline.kvstore import Optimizer, UsageError
from paceline.torch._backward import require_trainable
from paceline.torch._replica import Replica
from paceline.torch._servers.parameter import ServedParameter
from paceline.torch._servers.rules import ONLY_FOR_ROWS, rule_of


class ServedOptimizer:
    """Iterates over the parameters that are served. Those that were always frozen are not, nor
    those `in_tables`."""

    def __init__(
        self,
        replica: Replica,
        optimizer: torch.optim.Optimizer,
        overlaps: bool,
        in_tables: Callable[[nn.Parameter], bool],
    ) -> None:
        self._in_tables = in_tables
        self.steps = 0  # that have ended, also by being skipped
        self._optimizer = optimizer
        self._names = replica.names
        self._job = replica.job
        self._overlaps = overlaps
        self._by_id: dict[int, ServedParameter] = {}

    def __iter__(self) -> Iterator[ServedParameter]:
        return iter(self._by_id.values())

    def find(self, parameter: nn.Parameter) -> ServedParameter | None:
        return self._by_id.get(id(parameter))

    def staged(self) -> list[ServedParameter]:
        return [served for served in self if served.staged]

    def serve_trainable(self, also: Container[str] = ()) -> bool:
        """Collective. Gives keys to the parameters that have come to need them, if any have."""
        new = [
            (self._names[id(parameter)], parameter, number)
            for number, group in enumerate(self._optimizer.param_groups)
            for parameter in group["params"]
            if id(parameter) not in self._by_id and parameter.numel()
            if parameter.requires_grad or self._names[id(parameter)] in also
            if not self._in_tables(parameter)
        ]
        for name, parameter, number in new:
            require_trainable(name, parameter)
            if type(self._optimizer) in ONLY_FOR_ROWS:
                rule_of(self._optimizer, self._optimizer.param_groups[number])
        for name, parameter, number in new:
            served = ServedParameter(self._job, name, parameter, number, self._overlaps)
            served.takes_sparse = type(self._optimizer) is torch.optim.SGD
            served.loaded = bool(self._optimizer.state.get(parameter))
            self._by_id[id(parameter)] = served
        if new:
            self._job.keys.init([self._by_id[id(each)].declaration() for _, each, _ in new])
        return bool(new)

    def read_rules(self) -> list[Optimizer]:
        """Of the groups. Raises for settings that the servers lack."""
        if type(self._optimizer) in ONLY_FOR_ROWS:
            return []
        lags = self._job.store.is_async
        return [
            dataclasses.replace(rule_of(self._optimizer, group), compensates_staleness=lags)
            for group in self._optimizer.param_groups
        ]

    def upload_changes(self, among: list[ServedParameter], rules: list[Optimizer]) -> None:
        """Gives the servers what the script has loaded or changed, as worker 0 has it."""
        store = self._job.store
        outdated = [served for served in among if served.loaded or served.is_rewritten()]
        if not outdated:
            return
        if store.is_async and self.steps > 0:
            raise changed_in_async_mode(outdated[0].name)
        for served in outdated:
            if not store.is_async:
                served.fence()
            state = self._optimizer.state.pop(served.parameter, {})
            if self._job.members.is_first:
                served.write(rules[served.group], state if served.loaded else None)
            served.loaded = False
        if store.is_async:
            store.wait_all()
            store.barrier()

    def read_state(self) -> dict[torch.Tensor, dict[str, Any]]:
        """The entries of the optimizer's `state` that lie on the servers. Not collective."""
        self.require_between_steps("state_dict()")
        rules = self.read_rules()
        return {
            served.parameter: state
            for served in self
            if not served.loaded and (state := served.read_state(rules[served.group]))
        }

    def give_state_back(self) -> None:
        """The script's optimizer gets the servers' state, in the form that its step() needs."""
        for parameter, state in self.read_state().items():
            group = self._optimizer.param_groups[self._by_id[id(parameter)].group]
            for name, values in state.items():
                if name != "step":
                    state[name] = values.to(parameter.dtype)
                elif group.get("fused") or group.get("capturable"):
                    state[name] = values.to(parameter.device)
            self._optimizer.state[parameter] = state

    def require_between_steps(self, call: str) -> None:
        if any(served.rule is not None for served in self):
            raise UsageError(
                f"{call} cannot come between backward() and step(), when the servers are already "
                "updating.\n  Call it after step()."
            )


def changed_in_async_mode(name: str) -> UsageError:
    return UsageError(
        f"the weights or the optimizer's state of '{name}' were changed by the script, which would "
        "undo other workers' updates.\n  In async mode, load them before the first step."
    )
