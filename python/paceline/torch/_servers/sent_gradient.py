"""What `.grad` is once the gradient has gone to the servers."""

from typing import Any, NoReturn

import torch

from paceline.kvstore import UsageError
from paceline.torch._private import (
    leaves_of,
    no_torch_function,
    running_node,
    tensor_without_values,
)

ADVICE = (
    'Pass update="workers", where .grad is the mean over the workers, or local_gradients=True, '
    "where it is this worker's own until step()."
)


class SentGradient(torch.Tensor):
    """Has no values, so whatever would read or change them is refused where it happens."""

    parameter_name: str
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
        cls, function: Any, types: object, arguments: object = (), keywords: object = None
    ) -> NoReturn:
        leaves = leaves_of((arguments, keywords))
        name = next(leaf for leaf in leaves if isinstance(leaf, SentGradient)).parameter_name
        if running_node() is not None:
            raise second_gradient(name)
        scales = "_amp_foreach" in str(function)
        what = "GradScaler cannot unscale it" if scales else "it cannot be read, clipped or changed"
        raise UsageError(
            f"backward() has sent the gradient of '{name}' to the servers, which update the "
            f"weights at once, so {what} ({function}).\n  {ADVICE}"
        )


def second_gradient(name: str) -> UsageError:
    return UsageError(
        f"'{name}' got a second gradient before step(), but the servers update the weights with "
        "its first.\n  To accumulate, run all but the last backward() under optimizer.no_sync(). "
        "To skip steps, or to share it between reentrant checkpoints, pass local_gradients=True."
    )
