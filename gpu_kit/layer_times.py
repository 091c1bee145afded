"""Stage 5: each layer's time and method. The log gets them all, and the table their sums."""

import re
from collections import defaultdict
from collections.abc import Iterator

from gpu_kit.context import Context
from gpu_kit.programs import log
from gpu_kit.rows import FAILED, FALLBACK, OK, Row
from gpu_kit.selftest import Check, Selftest, describe, network_flags


def milliseconds(layer: Check) -> float:
    """In one step, of all layers that are like it."""
    return float(layer["count"] * (layer["forward_ms"] + layer["backward_ms"]))


def layer_name(layer: Check) -> str:
    return str(layer["name"].partition(": ")[2])


def log_layers(title: str, layers: list[Check]) -> None:
    log(f"\n{title}\n{'ms a step':>9} {'count':>5} {'forward':>8} {'backward':>8}  layer; method")
    for layer in layers:
        method = layer["detail"].partition("; ")[2]
        log(
            f"{milliseconds(layer):9.3f} {layer['count']:5.0f} {layer['forward_ms']:8.3f} "
            f"{layer['backward_ms']:8.3f}  {layer_name(layer)}{method and '; '}{method}"
        )


def sum_by_kind(layers: list[Check]) -> str:
    kinds: dict[str, float] = defaultdict(float)
    for layer in layers:
        kinds[re.split(r",| \d| to ", layer_name(layer))[0]] += milliseconds(layer)
    largest = sorted(kinds.items(), key=lambda kind: -kind[1])[:4]
    shares = ", ".join(f"{kind} {time:.2f}" for kind, time in largest)
    return f"{sum(kinds.values()):.2f} ms a step: {shares}"


def rows(context: Context) -> Iterator[Row]:
    for network in context.networks:
        title = describe(context, network)
        selftest = Selftest(context, *network_flags(context, "time", network))
        yield from (row for row in selftest.problems() if row.status == FAILED)
        layers = [check for check in selftest.checks if "forward_ms" in check]
        layers.sort(key=milliseconds, reverse=True)
        log_layers(title, layers)
        total = selftest.total(title)
        if total.status not in (OK, FALLBACK):
            yield total
            continue
        fallbacks = sum(layer["status"] == "fallback" for layer in layers)
        note = f"; {fallbacks} fell back" if fallbacks else ""
        yield Row(title, total.status, sum_by_kind(layers) + note)
        yield Row(f"{network}'s slowest", OK, f"{layer_name(layers[0])}: {layers[0]['detail']}")
