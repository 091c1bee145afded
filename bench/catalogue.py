"""The benchmarks, by the names that `./run bench` takes.

Each is a module with `add_options(parser)`, and `measure(programs, options)`, which yields rows.
The first line of its docstring says what it measures, in `--help` and in docs/benchmarks.md.
"""

from bench.exchange import links, one_host, packet_loss, wire_accuracy
from bench.loader import speed
from bench.quality import local_quality
from bench.recovery import (
    async_and_elastic,
    checkpoint,
    checkpoint_memory,
    failover,
    goodput,
    replicas,
    worker_loss,
)
from bench.scaling import balance, curve, efficiency, local_steps, plan_check
from bench.tables import size as table_size
from bench.tables import speed as table_speed
from bench.training import clipping_speed, compute, diloco, script_speed, torch_speed
from bench.verdict import accounting, causes

BENCHMARKS = {
    "scaling": efficiency,
    "curve": curve,
    "balance": balance,
    "local_steps": local_steps,
    "local_quality": local_quality,
    "links": links,
    "packet_loss": packet_loss,
    "exchange": one_host,
    "compute": compute,
    "torch": torch_speed,
    "clipping": clipping_speed,
    "scripts": script_speed,
    "diloco": diloco,
    "tables": table_speed,
    "table_size": table_size,
    "loader": speed,
    "wire_accuracy": wire_accuracy,
    "checkpoint": checkpoint,
    "checkpoint_memory": checkpoint_memory,
    "goodput": goodput,
    "failover": failover,
    "replicas": replicas,
    "worker_loss": worker_loss,
    "async_and_elastic": async_and_elastic,
    "verdicts": causes,
    "accounting": accounting,
    "plan_check": plan_check,
}
SUBJECTS = {name: str(module.__doc__).splitlines()[0] for name, module in BENCHMARKS.items()}
