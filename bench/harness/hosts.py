"""Test hosts on this machine: network namespaces on a private bridge. Needs root and iproute2."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench.harness.processes import MeasurementError, Words, run

ENTER_HOST = Path(__file__).resolve().with_name("enter_host.sh")
DELAY_LINE = ENTER_HOST.with_name("delay_line.py")
NETWORK = "10.77.0.0/24"


def _run(line: str) -> str:
    try:
        return run(*line.split()).output
    except MeasurementError as error:
        raise MeasurementError(f"test hosts need root and iproute2: {error}") from error


@dataclass(frozen=True)
class Hosts:
    """Host i, counted from 1, is the namespace PREFIXi, with the address 10.77.0.i on eth0."""

    prefix: str
    count: int
    folder: Path  # lasts as long as the hosts

    def address(self, host: int) -> str:
        return f"10.77.0.{host}"

    def on(self, host: int) -> Words:
        """Goes before a command, and runs it on that host."""
        return ["ip", "netns", "exec", f"{self.prefix}{host}"]

    def shape(self, host: int, mbits: float) -> None:
        """Limits the host's link, in both directions."""
        shaper = f"root tbf rate {mbits}mbit burst 256k latency 20ms"
        _run(f"tc -n {self.prefix}{host} qdisc replace dev eth0 {shaper}")
        _run(f"tc -n {self.prefix}sw qdisc replace dev port{host} {shaper}")

    def unshape(self, host: int) -> None:
        _run(f"tc -n {self.prefix}{host} qdisc replace dev eth0 root noqueue")
        _run(f"tc -n {self.prefix}sw qdisc replace dev port{host} root noqueue")

    def lose(self, percent: float, in_bursts: bool = False) -> None:
        """From now on, each host drops so many of the packets that reach it. Needs nftables.

        `in_bursts` drops all that the sender's kernel handed over at once, up to 64 KiB.
        """
        rules = "flush ruleset; add table ip loss; "
        rules += "add chain ip loss in { type filter hook input priority 0; }; "
        rules += f"add rule ip loss in iif eth0 numgen random mod 10000 < {100 * percent:.0f} drop"
        segments = 65535 if in_bursts else 1
        for host in range(1, self.count + 1):
            _run(f"ip -n {self.prefix}{host} link set eth0 gso_max_segs {segments}")
            run(*self.on(host), "nft", rules)

    def use_congestion_control(self, algorithm: str) -> None:
        """For new connections, in place of the machine's default."""
        for host in range(1, self.count + 1):
            _run(f"ip -n {self.prefix}{host} route change {NETWORK} dev eth0 congctl {algorithm}")

    def cut(self, host: int) -> None:
        """Its packets vanish at the switch, so no host is told."""
        _run(f"ip -n {self.prefix}sw link set port{host} nomaster")

    def mend(self, host: int) -> None:
        _run(f"ip -n {self.prefix}sw link set port{host} master br0")

    def processes(self, host: int) -> list[int]:
        return [int(pid) for pid in _run(f"ip netns pids {self.prefix}{host}").split()]

    def bytes_sent(self) -> int:
        """By all hosts, as their links count them."""
        shown = [f"ip -n {self.prefix}{i + 1} -s -j link show eth0" for i in range(self.count)]
        return sum(json.loads(_run(line))[0]["stats64"]["tx"]["bytes"] for line in shown)

    def launch_flags(self, hosts: list[int] | None = None) -> Words:
        """For a `paceline launch` that runs on one of the hosts. The default is all of them."""
        chosen = hosts or list(range(1, self.count + 1))
        host_file = self.folder / f"hosts-{'-'.join(map(str, chosen))}"
        host_file.write_text("".join(f"{self.address(host)}\n" for host in chosen))
        return ["-H", host_file, "--ssh-command", f"'{ENTER_HOST}' {self.prefix}"]


@contextmanager
def _delay_line(switch: str, port: str, milliseconds: float) -> Iterator[str]:
    """Gives the interface that leads to `port` after the delay."""
    _run(f"ip -n {switch} link add {port}a up type veth peer name {port}b")
    _run(f"ip -n {switch} link set {port}b up")
    words = ["ip", "netns", "exec", switch, sys.executable, str(DELAY_LINE)]
    words += [port, f"{port}a", str(milliseconds)]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as line:
        if line.stdout is None or not line.stdout.readline():
            raise MeasurementError("the delay line did not start")
        yield f"{port}b"


@contextmanager
def make_hosts(
    count: int, mbits: float | None = None, round_trip_ms: float = 0, only_first_far: bool = False
) -> Iterator[Hosts]:
    """No packet can leave them: the bridge has a namespace of its own.

    The round trip is between any two hosts, or only between host 1 and the others.
    """
    # Between two far hosts, a packet passes the delay lines of both.
    far_hosts, delay_ms = (1, round_trip_ms / 2) if only_first_far else (count, round_trip_ms / 4)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        hosts = Hosts(f"bench{os.getpid()}{folder.name[-3:]}h", count, folder)
        switch = f"{hosts.prefix}sw"
        _run(f"ip netns add {switch}")
        stack.callback(_run, f"ip netns del {switch}")
        _run(f"ip -n {switch} link add br0 up type bridge")
        for host in range(1, count + 1):
            name = f"{hosts.prefix}{host}"
            _run(f"ip netns add {name}")
            stack.callback(_run, f"ip netns del {name}")
            _run(f"ip -n {switch} link add port{host} type veth peer name eth0 netns {name}")
            port = f"port{host}"
            _run(f"ip -n {switch} link set {port} up")
            if host <= far_hosts and delay_ms > 0:
                port = stack.enter_context(_delay_line(switch, port, delay_ms))
            _run(f"ip -n {switch} link set {port} master br0")
            _run(f"ip -n {name} addr add {hosts.address(host)}/24 dev eth0")
            _run(f"ip -n {name} link set eth0 up")
            _run(f"ip -n {name} link set lo up")
            if mbits is not None:
                hosts.shape(host, mbits)
        yield hosts
