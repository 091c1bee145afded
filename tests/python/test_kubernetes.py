"""The manifests' command trains on two test hosts with a pod's variables and names, and no sshd."""

# ruff: noqa: F811 (arguments name the fixtures that are imported)

import json
import os
import re

import pytest
import yaml

from conftest import PROGRAMS, ROOT
from nodes import SECRET, hosts, nodes, on_host, wait_until  # noqa: F401

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples/kubernetes"
INDEX = "metadata.annotations['batch.kubernetes.io/job-completion-index']"


def manifest(kind):
    texts = (path.read_text() for path in EXAMPLE.glob("*.yaml"))
    (found,) = (each for text in texts for each in yaml.safe_load_all(text) if each["kind"] == kind)
    return found


def value_of(variable, index):
    if "value" in variable:
        return variable["value"]
    secret = {"secretKeyRef": {"name": manifest("Secret")["metadata"]["name"], "key": "secret"}}
    if variable["valueFrom"] == secret:
        return SECRET
    assert variable["valueFrom"] == {"fieldRef": {"fieldPath": INDEX}}
    return index


def pod_of_job(index):
    """Its host name and subdomain, command and variables."""
    job, service = manifest("Job"), manifest("Service")
    name, pod = job["metadata"]["name"], job["spec"]["template"]["spec"]
    assert job["spec"]["completions"] == job["spec"]["parallelism"] == 2
    assert service["spec"]["selector"] == {"batch.kubernetes.io/job-name": name}
    assert pod["subdomain"] == service["metadata"]["name"]
    (container,) = pod["containers"]
    env = {variable["name"]: value_of(variable, index) for variable in container["env"]}
    return f"{name}-{index}", pod["subdomain"], container["command"], env


def pod_of_trainjob(index):
    """The same, with what Kubeflow Trainer's plugin for PyTorch adds."""
    job = manifest("TrainJob")
    name, trainer = job["metadata"]["name"], job["spec"]["trainer"]
    env = {variable["name"]: value_of(variable, index) for variable in trainer["env"]}
    env |= {"PET_NNODES": trainer["numNodes"], "PET_NPROC_PER_NODE": "auto", "PET_NODE_RANK": index}
    env |= {"PET_MASTER_ADDR": f"{name}-node-0-0.{name}", "PET_MASTER_PORT": 29500}
    return f"{name}-node-0-{index}", name, trainer["command"], env


def test_no_secret_is_committed():
    assert not {"data", "stringData"} & set(manifest("Secret"))


@pytest.mark.parametrize("pod", [pod_of_job, pod_of_trainjob])
def test_the_pods_train_though_pod_0_comes_late(nodes, hosts, pod):
    source, target = re.findall(r"COPY (\S+) (/\S+)", (EXAMPLE / "Dockerfile").read_text())[-1]
    paths = {target: ROOT / source, "/runs": nodes.folder / "volume"}
    names = nodes.script("127.0.0.1 localhost\n", "hosts")
    jobs = []
    for index in (1, 0):
        name, subdomain, command, env = pod(index)
        env = {"PACELINE_SECRET": "", "PATH": f"{PROGRAMS}:{os.environ['PATH']}", **env}
        # With a GPU each, the pods have a worker each.
        env["CUDA_VISIBLE_DEVICES"] = "GPU-none"
        # A container's command is its first process.
        prefix = [*on_host(hosts, index + 1, name, names), "unshare", "--pid", "--fork"]
        words = [paths.get(word, word) for word in command]
        jobs.append(nodes.start(*prefix, "--mount-proc", *words, env=env))
        wait_until(lambda: len(nodes.processes()) == 2 or len(jobs) == 2, *jobs)
    with names.open("a") as known:
        known.write(f"{hosts.address(1)} {name}.{subdomain}\n")

    for job in jobs:
        assert job.status == 0, job.output
        first, *_, last = map(float, re.findall(r"step \d+: loss (\S+)", job.output))
        assert last < first / 2
    (run,) = paths["/runs"].iterdir()
    summary = json.loads((run / "summary.json").read_text())
    counts = [summary[name] for name in ("steps", "workers", "servers")]
    assert (summary["status"], counts, summary["observed"]) == ("ok", [100, 2, 2], None)
    assert (run / "model.safetensors").exists()
