"""Has a real kube-apiserver, on loopback, accept examples/kubernetes. It runs no pod.

scripts/peers.sh kubernetes
.peers/kubernetes/bin/python tests/kubernetes/check_manifests.py
"""

import argparse
import base64
import importlib.metadata
import json
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from kubeflow_trainer_api.models import TrainerV1alpha1TrainJob

EXAMPLE = Path(__file__).absolute().parents[2] / "examples/kubernetes"
PROGRAMS = Path(sys.executable).parent


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def structural(schema, definitions):
    """Pydantic's JSON schema, in the part of OpenAPI that a CRD may use."""
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        if name.endswith(("Quantity", "IntOrString")):
            return {"x-kubernetes-int-or-string": True}
        if name.endswith("ObjectMeta"):
            return {"type": "object"}
        return structural(definitions[name], definitions)
    if "anyOf" in schema:
        return structural(schema["anyOf"][0], definitions)
    result = {key: schema[key] for key in ("type", "required") if key in schema}
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            result[key] = structural(schema[key], definitions)
    if "properties" in schema:
        fields = schema["properties"].items()
        result["properties"] = {name: structural(field, definitions) for name, field in fields}
    return result


def definition_from_models():
    schema = TrainerV1alpha1TrainJob.model_json_schema()
    version = {"name": "v1alpha1", "served": True, "storage": True}
    version["schema"] = {"openAPIV3Schema": structural(schema, schema["$defs"])}
    spec = {"group": "trainer.kubeflow.org", "scope": "Namespaced", "versions": [version]}
    spec["names"] = {"kind": "TrainJob", "plural": "trainjobs"}
    head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    return json.dumps({**head, "metadata": {"name": "trainjobs." + spec["group"]}, "spec": spec})


class Cluster:
    def __init__(self, stack):
        self.stack = stack
        self.folder = folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.env = {**os.environ, "HOME": str(folder), "KUBECONFIG": str(folder / "config")}
        self.env |= {"PATH": f"{PROGRAMS}:{os.environ['PATH']}", "NO_PROXY": "127.0.0.1"}
        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        port, token, key = free_port(), secrets.token_hex(), folder / "key"
        (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
        subprocess.run(["openssl", "genrsa", "-out", key], check=True, capture_output=True)
        self.start(
            "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
        )
        self.start(
            "kube-apiserver",
            f"--etcd-servers={clients}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={port}",
            f"--cert-dir={folder}",
            f"--token-auth-file={folder}/tokens",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--service-account-issuer=paceline",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
        )
        server = {"server": f"https://127.0.0.1:{port}"}
        server["certificate-authority"] = str(folder / "apiserver.crt")
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "config").write_text(json.dumps(config))
        end = time.monotonic() + 180
        while self.kubectl("get", "namespace", "default", check=False).returncode != 0:
            if time.monotonic() > end:
                sys.exit(f"kube-apiserver did not start:\n{(folder / 'log').read_text()[-3000:]}")
            time.sleep(1)

    def start(self, *command):
        with (self.folder / "log").open("a") as log:
            process = subprocess.Popen(command, env=self.env, stdout=log, stderr=log)
        self.stack.callback(process.wait)
        self.stack.callback(process.kill)

    def run(self, command, text=None, check=True):
        options = {"env": self.env, "cwd": EXAMPLE.parents[1], "input": text, "text": True}
        result = subprocess.run(command, capture_output=True, **options)
        if check and (result.returncode != 0 or "Warning" in result.stderr):
            sys.exit(f"{command} failed:\n{result.stderr}")
        return result

    def kubectl(self, *words, **options):
        return self.run(["kubectl", *words], **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--crd", type=Path, help="Kubeflow's trainer.kubeflow.org_trainjobs.yaml")
    crd = parser.parse_args().crd
    with ExitStack() as stack:
        cluster = Cluster(stack)
        print(cluster.kubectl("version").stdout.splitlines()[-1])
        models = "kubeflow-trainer-api " + importlib.metadata.version("kubeflow-trainer-api")
        print(f"TrainJob is defined by {crd or models}")
        cluster.kubectl("create", "-f-", text=crd.read_text() if crd else definition_from_models())
        cluster.kubectl("wait", "--for=condition=Established", "crd/trainjobs.trainer.kubeflow.org")

        # The README's own commands. kubectl validates strictly by default.
        blocks = re.findall(r"```sh\n(kubectl .*?)```", (EXAMPLE / "README.md").read_text(), re.S)
        assert all(path.name in "".join(blocks) for path in EXAMPLE.glob("*.yaml"))
        for block in blocks:
            print(cluster.run(["bash", "-ec", block]).stdout, end="")
        cluster.kubectl("apply", "-f", EXAMPLE / "shared.yaml")
        secret = cluster.kubectl("get", "secret/paceline", "-o=jsonpath={.data.secret}").stdout
        assert len(base64.b64decode(secret)) == 44, "the secret must outlast another apply"

        for name, right, wrong in (
            ("job.yaml", "restartPolicy: Never", "restartPolicy: Always"),
            ("trainjob.yaml", "numNodes: 2", "numNodes: two"),
            ("trainjob.yaml", "claimName", "claimsName"),
        ):
            text = (EXAMPLE / name).read_text().replace("name: train\n", "name: other\n")
            create = ["create", "--dry-run=server", "-f-"]
            cluster.kubectl(*create, text=text)
            if (
                cluster.kubectl(*create, text=text.replace(right, wrong), check=False).returncode
                == 0
            ):
                sys.exit(f"the server also takes {name} with {wrong}, so it proves nothing")
        print("Accepted, and three wrong copies were refused. No pod was run.")


if __name__ == "__main__":
    main()
