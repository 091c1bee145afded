"""A real Slurm on two test hosts, each with four GPUs that are only names. Needs root."""

import os
import shlex
import shutil
import stat
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench.harness.hosts import Hosts, make_hosts
from bench.harness.processes import MeasurementError

GPUS = 4  # on each node
LIFETIME = 600  # seconds, after which the daemons end by themselves

CONFIGURATION = """
ClusterName=test
SlurmctldHost=node1(10.77.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
TaskPlugin=task/none
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
GresTypes=gpu
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
NodeName=node[1-2] NodeAddr=10.77.0.[1-2] CPUs=8 RealMemory=8000 Gres=gpu:dummy:{gpus}
PartitionName=all Nodes=ALL Default=YES
"""


@dataclass(frozen=True)
class Slurm:
    hosts: Hosts

    def on(self, node: int, *command: object) -> list[str]:
        """Runs `command` on that node, and ends all that it leaves behind."""
        folder = shlex.quote(str(self.hosts.folder))
        script = f"hostname node{node}; mount --bind {folder}/hosts /etc/hosts; "
        script += f'SLURM_CONF={folder}/slurm.conf timeout -s KILL {LIFETIME} "$@"; exit'
        unshare = ["unshare", "--uts", "--pid", "--mount-proc", "--kill-child"]
        words = [*self.hosts.on(node), *unshare, "bash", "-ec", script, "-", *command]
        return [str(word) for word in words]

    def run(self, *command: object) -> "subprocess.CompletedProcess[str]":
        return subprocess.run(self.on(1, *command), text=True, capture_output=True, check=False)


@contextmanager
def make_slurm() -> Iterator[Slurm]:
    """Raises MeasurementError if this machine lacks what it takes."""
    if not all(map(shutil.which, ["slurmctld", "slurmd", "sbatch"])):
        raise MeasurementError("Slurm's tests need slurmctld, slurmd and slurm-client")
    with make_hosts(2) as hosts, ExitStack() as stack:
        slurm, folder = Slurm(hosts), hosts.folder
        (folder / "hosts").write_text("127.0.0.1 localhost\n10.77.0.1 node1\n10.77.0.2 node2\n")
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, gpus=GPUS))
        (folder / "gres.conf").write_text(f"Name=gpu Type=dummy File={folder}/gpu[0-{GPUS - 1}]\n")
        # Nothing uses control groups, but slurmd would fail in its search for their version.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        for gpu in range(GPUS):
            os.mknod(folder / f"gpu{gpu}", stat.S_IFCHR | 0o600, Path(os.devnull).stat().st_rdev)
        log = stack.enter_context((folder / "daemons.log").open("w"))
        for node, program in [(1, "slurmctld"), (1, "slurmd"), (2, "slurmd")]:
            daemon = subprocess.Popen(slurm.on(node, program, "-D"), stdout=log, stderr=log)
            stack.callback(daemon.wait)
            stack.callback(daemon.kill)
        deadline = time.monotonic() + 120
        while slurm.run("sinfo", "--noheader", "--format=%D %T").stdout != "2 idle\n":
            assert time.monotonic() < deadline, (folder / "daemons.log").read_text()
            time.sleep(0.2)
        yield slurm
