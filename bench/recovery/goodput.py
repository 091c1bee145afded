"""The speed that a PyTorch job keeps while hosts die, beside torchft and torchrun. Needs root.

Four test hosts each train the same small MLP, with 32 samples a worker. They share this machine's
cores, so a step is paced: it takes 1/128 s for each of the worker's samples, before the exchange.
Each system runs one job. It is timed undisturbed, and then while one of hosts 2 to 4 is killed in
every period. All processes of that host get SIGKILL, sshd too, and it boots again after --down
seconds. Host 1 has the scheduler, the lighthouse or the rendezvous, and is never killed.

Only samples that are kept count, and not those of a step that is dropped or rolled back. The
missing host alone costs about 4%. Starting Python counts against all systems, and takes longer
when several hosts do it at once on the shared cores, as under torchrun.

The kernel of a killed host closes its connections, so the others know at once. With --power they
must wait out a silence, which for Paceline is 5 s: a twelfth of the period.

Paceline  `launch --min-workers 3` and its defaults, with DataLoader and optimizer.track. A host
          boots only its sshd.
torchft   A replica group on each host, over Gloo. A host boots straight into its worker. Timeouts
          are far below the defaults: 1 s for Gloo and for heartbeats.
torchrun  DDP over Gloo, with --nnodes 3:4 and a last call of 1 s. It saves a checkpoint every 4
          steps, to a file that all hosts share, and does not sync it. A host boots into torchrun.

The peers do not keep their place in the data, and go on with a smaller global batch.
"""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from bench import ROOT
from bench.harness.hosts import make_hosts
from bench.harness.jobs import env_flags
from bench.harness.options import positive
from bench.harness.peers import peer_program, peer_python, version_of
from bench.harness.processes import Command, MeasurementError
from bench.harness.rack import Rack
from bench.recovery.step_log import Step, kept_per_second, read_steps
from bench.results.rows import Row, at_least, times

JOB = "recovery.goodput_job"
VARIABLES = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "eth0", "PYTHONPATH": str(ROOT)}
PORT = 29400
WARM_UP_STEPS = 8  # with all hosts


def start_paceline(rack: Rack, programs: Path) -> None:
    folder = rack.hosts.folder
    variables = {**VARIABLES, "PYTHONPATH": f"{ROOT}:{programs.parent / 'python'}"}
    words = [programs / "paceline", "launch", "-n", 4, "--min-workers", 3, "--out", folder / "run"]
    words += [*rack.boot_with_sshd(), *env_flags(variables)]
    words += [*peer_program("torch", JOB), "paceline", folder]
    rack.start(1, Command(words), folder / "launcher.log")


def start_torchft(rack: Rack, _programs: Path) -> None:
    folder, address = rack.hosts.folder, f"{rack.hosts.address(1)}:{PORT}"
    words = [peer_python("torchft").with_name("torchft_lighthouse"), "--bind", address]
    words += ["--min_replicas", "3", "--heartbeat_timeout_ms", "1000"]
    rack.start(1, Command(words), folder / "lighthouse.log")
    worker = [*peer_program("torchft", JOB), "torchft", folder, f"http://{address}"]
    for host in rack.numbers:
        rack.services[host] = Command(worker, VARIABLES)
        rack.boot(host)


def start_torchrun(rack: Rack, _programs: Path) -> None:
    # With a store that outlasts a restart, workers can read the addresses of the dead ones.
    variables = {**VARIABLES, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    for host in rack.numbers:
        settings = f"is_host={int(host == 1)},last_call_timeout=1,keep_alive_interval=1"
        words = [peer_python("torch"), "-m", "torch.distributed.run", "--nnodes", "3:4"]
        words += ["--max-restarts", 1000, "--rdzv-backend", "c10d", "--rdzv-conf", settings]
        words += ["--rdzv-endpoint", f"{rack.hosts.address(1)}:{PORT}"]
        words += ["-m", f"bench.{JOB}", "torchrun", rack.hosts.folder]
        rack.services[host] = Command(words, variables)
        rack.boot(host)


SYSTEMS: dict[str, Callable[[Rack, Path], None]] = {
    "Paceline": start_paceline,
    "torchft": start_torchft,
    "torchrun": start_torchrun,
}


@dataclass(frozen=True)
class Speeds:
    undisturbed: float
    disturbed: float

    @property
    def percent_kept(self) -> float:
        return 100 * self.disturbed / self.undisturbed


def sleep_until(moment: float) -> None:
    time.sleep(max(0, moment - time.monotonic()))


def describe_period(steps: list[Step], victim: str, killed: float, options: Namespace) -> str:
    """Where the time went."""
    end, booted = killed + options.period, killed + options.down
    ends = [killed, *(step.end for step in steps if killed < step.end < end), end]
    waits = sorted(((after - before, before) for before, after in pairwise(ends)), reverse=True)
    longest = ", ".join(f"{wait:.2f} s from {since - killed:.1f}" for wait, since in waits[:3])
    back = [step.end - booted for step in steps if step.end > booted and victim in step.samples]
    used = f"used {back[0]:.1f} s after its boot" if back else "not used again"
    return f"  {victim}: {used}; longest steps {longest}"


def measure_system(name: str, programs: Path, options: Namespace) -> Speeds:
    with make_hosts(4) as hosts, Rack(hosts) as rack:
        (log := hosts.folder / "steps").touch()
        SYSTEMS[name](rack, programs)

        def steps() -> list[Step]:
            return read_steps(log, hosts.address(1))

        def is_warm() -> bool:
            return sum(len(step.samples) == hosts.count for step in steps()) >= WARM_UP_STEPS

        rack.wait_until(is_warm, f"{name} to train on all hosts")
        warm = steps()[-1].end
        sleep_until(first_kill := warm + options.undisturbed)
        kills = [(2 + n % 3, first_kill + n * options.period) for n in range(options.kills)]
        for victim, moment in kills:
            (rack.lose_power if options.power else rack.crash)(victim)
            sleep_until(moment + options.down)
            rack.boot(victim)
            sleep_until(moment + options.period)
        done = steps()
        # Samples are counted at the ends of steps, so the short span begins and ends at one.
        calm = [step for step in done if warm <= step.end < first_kill][:-1]
        if len(calm) < 2 or any(len(step.samples) != hosts.count for step in calm):
            raise rack.failure(f"{name} did not train steadily on all hosts while undisturbed")
        speeds = Speeds(
            kept_per_second(done, calm[0].end, calm[-1].end),
            kept_per_second(done, first_kill, first_kill + options.kills * options.period),
        )
        print(f"{name}: {speeds.undisturbed:.1f} samples/s, and then {speeds.disturbed:.1f}")
        for victim, moment in kills:
            print(describe_period(done, hosts.address(victim), moment, options))
        if done[-1].end < time.monotonic() - options.period:
            raise rack.failure(f"{name} stopped training")
        return speeds


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--kills", type=positive, default=3, help="one in each period (3)")
    for flag, default, about in (
        ("--period", 60, "from one kill to the next"),
        ("--down", 10, "from a kill to the host's boot"),
        ("--undisturbed", 15, "timed before the first kill"),
    ):
        about = f"seconds {about} ({default})"
        parser.add_argument(flag, type=positive, default=default, metavar="S", help=about)
    parser.add_argument("--power", action="store_true", help="cut the link too, so nobody is told")
    parser.add_argument("--without", action="append", default=[], choices=list(SYSTEMS)[1:])


def measure(programs: Path, options: Namespace) -> Iterator[Row]:
    if options.down >= options.period:
        raise MeasurementError("--down must be shorter than --period")
    names = [name for name in SYSTEMS if name not in options.without]
    speeds = {name: measure_system(name, programs, options) for name in names}
    ours = speeds.pop("Paceline")
    yield Row("speed kept", "%", [ours.percent_kept], target=at_least(90), paced=True)
    setups = {peer: version_of(peer) for peer in speeds}
    for case, unit, field, target in (
        ("speed kept", "%", "percent_kept", times(1)),
        ("with kills", "samples/s", "disturbed", times(1)),
        ("undisturbed", "samples/s", "undisturbed", None),
    ):
        for peer in list(SYSTEMS)[1:]:
            theirs = [getattr(speeds[peer], field)] if peer in speeds else []
            figures = [getattr(ours, field)]
            yield Row(case, unit, figures, peer, theirs, target, True, True, setups.get(peer, ""))
