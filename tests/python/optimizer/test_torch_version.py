"""What the package assumes of the installed PyTorch."""

import ast
import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join

import paceline.torch
from conftest import ROOT
from paceline.torch import _backward, _private

PACKAGE = Path(paceline.torch.__file__).parent


@pytest.mark.parametrize("version", ["1.13.1", "2.3.1+cu121"])
def test_an_older_pytorch_is_refused_with_the_version_to_install(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(ImportError, match=rf"PyTorch 2\.4 or later.* has {version[:5]}"):
        runpy.run_path(paceline.torch.__file__)
    assert '"torch>=2.4"' in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize("version", ["2.4.0a0+f70bd71.nv24.06", "2.10.0", "3.0.0.dev1"])
def test_later_releases_and_their_previews_are_accepted(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    assert "DistributedOptimizer" in runpy.run_path(paceline.torch.__file__)


def private_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "os"):
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            yield from (*node.module.split("."), *(alias.name for alias in node.names))


def test_private_names_are_used_in_one_file():
    found = {
        (path.name, name)
        for path in PACKAGE.rglob("*.py")
        for name in private_names(path)
        if name.startswith("_") and not name.endswith("__")
    }
    assert {file for file, _ in found} == {"_private.py"}, found


def test_writes_and_aliases_are_noticed():
    tensor = torch.ones(3)
    marks = [_private.write_mark(tensor) for _ in range(2)]
    _private.copy_many([tensor], [torch.zeros(3)])
    assert marks[0] == marks[1] != _private.write_mark(tensor) and not tensor.any()
    assert _private.may_have_alias(tensor) == (not hasattr(torch._C, "_storage_Use_Count"))
    alias = tensor.detach()
    assert _private.may_have_alias(tensor) and _private.may_have_alias(alias)


def test_a_sparse_tensor_shows_its_entries_and_its_writes():
    tensor = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], check_invariants=True)
    indices, values = _private.entries_of(tensor)
    assert (indices.tolist(), values.tolist()) == ([[1, 1]], [2, 3])
    mark = _private.write_mark(tensor)
    assert mark == _private.write_mark(tensor) != _private.write_mark(tensor.mul_(2))


def test_callbacks_follow_the_hooks_of_a_node_and_the_outermost_pass():
    weight, calls = nn.Parameter(torch.ones(1)), []

    after_hooks = _backward.AfterHooks(lambda: calls.append("node"))

    def on_gradient(_):
        _backward.after_backward(lambda: calls.append("end"))
        after_hooks.request()

    _backward.on_gradient(weight, on_gradient)
    weight.register_post_accumulate_grad_hook(lambda _: calls.append("later hook"))
    outer = torch.ones(1, requires_grad=True)
    outer.register_hook(lambda _: calls.append("outer pass"))
    torch.utils.checkpoint.checkpoint(weight.mul, outer, use_reentrant=True).backward()
    if "node" not in calls and torch.__version__ < "2.11":
        after_hooks.catch_up()
        assert calls == ["later hook", "outer pass", "end", "node"]
    else:
        assert calls == ["later hook", "node", "outer pass", "end"]


def test_a_tensor_can_be_without_values_and_a_subclass_can_be_bypassed():
    class Refusing(torch.Tensor):
        __torch_function__ = _private.no_torch_function

        @classmethod
        def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
            raise LookupError(len(_private.leaves_of(arguments)))

    class Announcing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *arguments, **keywords):
            return None

    empty = _private.tensor_without_values(Refusing, torch.ones(2, 3).T)
    assert empty.stride() == (1, 3)
    with pytest.raises(LookupError, match="2"):
        torch.cat([empty, empty])
    announcing = torch.ones(1).as_subclass(Announcing)
    assert announcing.sum() is None
    with _private.without_subclass_functions():
        assert announcing.sum() == 1


@pytest.mark.filterwarnings("error::UserWarning")
def test_modules_loaders_and_optimizers_show_their_insides():
    module = nn.Linear(1, 1, bias=False)
    module.register_buffer("kept", None)
    module.register_buffer("transient", torch.ones(1), persistent=False)
    assert dict(_private.own_parameters(module)) == {"weight": module.weight, "bias": None}
    persistent = {n: _private.is_persistent(module, n) for n in _private.buffer_names(module)}
    assert persistent == {"kept": True, "transient": False}
    assert _private.uncompiled(torch.compile(module, backend="eager")) is module
    assert isinstance(iter(torch.utils.data.DataLoader([1])), _private.LoaderIterator)

    optimizer, calls = torch.optim.SGD(module.parameters()), []
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
    assert _private.step_in_place_of(optimizer, lambda: calls.append("step") or 7) == 7
    scheduler.step()
    assert calls == ["step", "hook"]


def test_ddp_shows_its_hook_and_its_join(monkeypatch):
    def hook(state, bucket):
        raise AssertionError

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapper = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
        wrapper.register_comm_hook(None, hook)
        assert _private.communication_hooks(wrapper) == [hook]
        assert not _private.exchanges_under_no_sync(wrapper)
        assert not _private.is_within_join(wrapper)
        Join([wrapper])
        assert _private.is_within_join(wrapper)
    finally:
        dist.destroy_process_group()
