"""Jobs that the servers clip and update."""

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


def test_an_async_script_that_ends_between_backward_and_step_skips_that_step(launch):
    script = """
        import torch
        from paceline.torch import DistributedOptimizer

        model = torch.nn.Linear(4, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        own = torch.optim.SGD(model.parameters(), 1)
        optimizer = DistributedOptimizer(own, model, store="dist_async", max_grad_norm=1)
        model.weight.sum().backward()
        optimizer.step()
        model.weight.sum().backward()
        optimizer.store.close()
        torch.testing.assert_close(model.weight.detach(), torch.full((1, 4), -0.5))
    """
    launch(script, workers=1)
