"""What `.grad` is once the gradient has gone to the servers."""

from typing import Any

import torch

from paceline.kvstore import UsageError
from paceline.torch._private import (
    is_unscaling,
    leaves_of,
    no_torch_function,
    running_node,
    tensor_without_values,
)

ADVICE = (
    'Pass update="workers", where .grad is the mean over the workers, or local_gradients=True, '
    "where it is this worker's own until step()."
)
_FOR_CLIPPING = (
    "To clip it, pass max_grad_norm= to DistributedOptimizer in place of clip_grad_norm_, and read "
    "the norm from optimizer.grad_norm."
)
_FOR_SCALERS = "Give the GradScaler the DistributedOptimizer, and not the optimizer inside it."


class SentGradient(torch.Tensor):
    """Has no values, so whatever would read or change them is refused where it happens."""

    parameter_name: str
    overflowed: bool | None = None  # what a GradScaler is to find, once the servers have told
    __torch_function__ = no_torch_function

    @staticmethod
    def of(name: str, parameter: torch.Tensor) -> "SentGradient":
        sent = tensor_without_values(SentGradient, parameter)
        sent.parameter_name = name
        return sent

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"<the gradient of '{self.parameter_name}', which has gone to the servers>"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: object, arguments: Any = (), keywords: object = None
    ) -> None:
        leaves = leaves_of((arguments, keywords))
        sent = next(leaf for leaf in leaves if isinstance(leaf, SentGradient))
        if running_node() is not None:
            raise second_gradient(sent.parameter_name)
        if is_unscaling(function) and sent.overflowed is not None:
            if sent.overflowed:
                arguments[1].fill_(1)
            return
        advice = _FOR_SCALERS if is_unscaling(function) else f"{_FOR_CLIPPING}\n  {ADVICE}"
        raise UsageError(
            f"backward() has sent the gradient of '{sent.parameter_name}' to the servers, so it "
            f"cannot be read, clipped or changed ({function}).\n  {advice}"
        )


def second_gradient(name: str) -> UsageError:
    return UsageError(
        f"'{name}' got a second gradient before step(), but the servers update the weights with "
        "its first.\n  To accumulate, run all but the last backward() under optimizer.no_sync(). "
        "To skip steps, or to share it between reentrant checkpoints, pass local_gradients=True."
    )
