"""Checks that local steps, with no streaming and no coding, give the weights of torchft's DiLoCo.

Three workers train a small transformer for four periods of five steps, with SGD and with AdamW.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from bench import ROOT
from bench.harness.jobs import launcher
from bench.harness.peers import lighthouse, peer_python
from bench.harness.processes import Command, run, run_together

WORKER = Path(__file__).resolve().with_name("diloco_worker.py")
WORKERS = 3
ALLOWED = 1e-5


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    build = parser.parse_args().build.resolve()
    variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    variables["PYTHONPATH"] = f"{ROOT}:{build / 'python'}"
    passed = True
    for rule in ("SGD", "AdamW"):
        with tempfile.TemporaryDirectory() as folder:
            script = [WORKER, folder, rule, WORKERS]
            with lighthouse([], "127.0.0.1", WORKERS) as address:
                peer = [peer_python("torchft"), *script, address]
                run_together([Command([*peer, rank], variables) for rank in range(WORKERS)])
            launch = [*launcher(build / "bin", WORKERS), "--out", Path(folder, "run")]
            found = run(*launch, peer_python("torch"), *script, **variables).json()
        passed &= (is_close := found["gap"] <= ALLOWED)
        print(
            f"{rule}: training moves the weights by up to {found['moved']:.2g}, and they end "
            f"within {found['gap']:.1e} of torchft's" + ("" if is_close else ": too far")
        )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
