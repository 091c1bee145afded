"""The options of DistributedOptimizer, by the names that rows use."""

from typing import Any

MODES: dict[str, dict[str, Any]] = {
    "workers": {"update": "workers"},
    "servers": {"update": "servers"},
    "overlap_forward": {"update": "servers", "overlap_forward": True},
    "local_gradients": {"update": "servers", "local_gradients": True, "overlap_forward": True},
}
