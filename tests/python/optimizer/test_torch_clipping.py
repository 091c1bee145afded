"""A transformer that the servers clip and update follows DDP with `clip_grad_norm_`."""

import json

import pytest

from conftest import ROOT

pytestmark = pytest.mark.slow


def test_a_clipped_transformer_has_ddps_losses_and_norms(launch, tmp_path):
    result = tmp_path / "result.json"
    script = ROOT / "bench/training/clipping_job.py"
    launch(script, result, 16, 3, "ddp:25", "servers", env={"GLOO_SOCKET_IFNAME": "lo"})
    found = json.loads(result.read_text())
    ours, theirs = found["servers"], found["ddp:25"]
    assert ours["losses"] == pytest.approx(theirs["losses"], abs=1e-5)
    assert ours["norms"] == pytest.approx(theirs["norms"], rel=1e-4)
    assert min(ours["norms"]) > found["max_norm"]
    assert ours["losses"][-1] < ours["losses"][0] - 0.01
