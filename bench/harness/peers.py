"""The processes of an MXNet `dist_sync` job."""

from bench.harness.processes import TUNED_MALLOC


def mxnet_members(hosts: list[str], port: int) -> list[tuple[int, dict[str, str]]]:
    """The index of its host and the variables of each member, starting with worker 0.

    Each of the addresses gets a worker and a server, and the first the scheduler.
    """
    shared = {
        "DMLC_PS_ROOT_URI": hosts[0],
        "DMLC_PS_ROOT_PORT": str(port),
        "DMLC_NUM_WORKER": str(len(hosts)),
        "DMLC_NUM_SERVER": str(len(hosts)),
        **TUNED_MALLOC,
    }
    members = [(role, index) for role in ("worker", "server") for index in range(len(hosts))]
    return [
        (index, {**shared, "DMLC_ROLE": role, "DMLC_NODE_HOST": hosts[index]})
        for role, index in (*members, ("scheduler", 0))
    ]
