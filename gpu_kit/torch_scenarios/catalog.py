"""All scenarios, in the order in which they run."""

from gpu_kit.torch_scenarios import (
    async_scenarios,
    clipping_scenarios,
    compiled_scenarios,
    exact_scenarios,
    model_scenarios,
    optimizer_scenarios,
    sparse_scenarios,
    stream_scenarios,
    table_scenarios,
    tensor_scenarios,
)
from gpu_kit.torch_scenarios.scenario import Scenario

_MODULES = (
    exact_scenarios,
    optimizer_scenarios,
    clipping_scenarios,
    tensor_scenarios,
    table_scenarios,
    sparse_scenarios,
    model_scenarios,
    stream_scenarios,
    async_scenarios,
    # Last, since a process that has compiled anything no longer leaves weights under way.
    compiled_scenarios,
)

SCENARIOS = {
    each.name: each
    for module in _MODULES
    for each in vars(module).values()
    if isinstance(each, Scenario)
}
