"""Keeps Trainer and Lightning from meeting at every step, and tells when their training ends."""

import functools
import itertools
import sys
from types import ModuleType
from typing import Any

from paceline.torch._local import occasions

# Private. A test counts the collectives of the installed release.
_LIGHTNINGS_LOOP, _LIGHTNINGS_BROADCAST = "_TrainingEpochLoop", "_broadcast_sigterm_tensor"


def adapt(period: int) -> None:
    """Those that the script has imported. A name that a release lacks is passed over."""
    if (trainer := sys.modules.get("transformers.trainer")) is not None:
        _adapt_trainer(trainer)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        if (loops := sys.modules.get(f"{package}.loops.training_epoch_loop")) is not None:
            _adapt_lightning(loops, sys.modules[f"{package}.strategies"], period)


@functools.cache
def _adapt_trainer(module: ModuleType) -> None:
    """It would count all ranks' tokens, to weigh gradients that are no longer averaged."""
    occasions.precede(module.CallbackHandler, "on_train_end", occasions.on_barrier)
    if (fetch := getattr(module.Trainer, "get_batch_samples", None)) is None:
        return

    @functools.wraps(fetch)
    def fetch_alone(trainer: Any, *arguments: Any, **keywords: Any) -> Any:
        trainer.args.average_tokens_across_devices = False
        return fetch(trainer, *arguments, **keywords)

    module.Trainer.get_batch_samples = fetch_alone


@functools.cache
def _adapt_lightning(loops: ModuleType, strategies: ModuleType, period: int) -> None:
    """Before each batch, rank 0 would tell the others whether it has had a SIGTERM."""
    occasions.precede(strategies.Strategy, "on_train_end", occasions.on_barrier)
    loop = getattr(loops, _LIGHTNINGS_LOOP, None)
    if (tell := getattr(loop, _LIGHTNINGS_BROADCAST, None)) is None:
        return
    calls = itertools.count(1)

    @functools.wraps(tell)
    def tell_seldom(own: object) -> None:
        if next(calls) % period == 0:
            tell(own)

    setattr(loop, _LIGHTNINGS_BROADCAST, tell_seldom)
