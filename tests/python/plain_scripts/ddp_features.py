"""Trains with each feature of DistributedDataParallel in turn.

Arguments: a folder, and the features' names if not all are wanted.
"""

import contextlib
import copy
import gc
import io
import sys
import threading
import weakref

import torch
import torch.distributed as dist
from result import digest, tell
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

FEATURES = {}
STEPS = 5
SMALL_BUCKETS = {"bucket_cap_mb": 0.001}


def feature(function):
    FEATURES[function.__name__] = function
    return function


def network(width=24):
    return nn.Sequential(
        nn.Linear(6, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 3)
    )


def loss_of(model, dtype=torch.float32):
    return model(torch.randn(4, 6, dtype=dtype)).square().mean()


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def train(model, loss=loss_of, steps=STEPS, optimizer=None):
    optimizer = optimizer or sgd(model)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
    return model


@feature
def join_with_a_rank_that_has_no_inputs():
    model = DDP(network(), **SMALL_BUCKETS)
    with model.join(divide_by_initial_world_size=False):
        return train(model, steps=STEPS * RANK)


@feature
def join_with_buffers():
    model = DDP(nn.Sequential(network(), nn.BatchNorm1d(3)), **SMALL_BUCKETS)
    with Join([model]):
        return train(model, steps=STEPS - 2 * RANK)


@feature
def join_with_a_sharded_optimizer():
    model = DDP(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    with Join([model, optimizer]):
        return train(model, steps=STEPS - 2 * RANK, optimizer=optimizer)


@feature
def bucket_views():
    return train(DDP(network(), gradient_as_bucket_view=True, **SMALL_BUCKETS))


@feature
def static_graph():
    return train(DDP(network(), static_graph=True, **SMALL_BUCKETS))


@feature
def accumulation():
    def loss(model):
        with model.no_sync():
            loss_of(model).backward()
        loss_of(model).backward()
        return loss_of(model)

    return train(DDP(network(), **SMALL_BUCKETS), loss)


@feature
def unused_parameters():
    class Branches(nn.ModuleList):
        def forward(self, inputs):
            return self[int(torch.randint(2, ()))](inputs)

    model = Branches(network() for _ in range(3))
    return train(DDP(model, find_unused_parameters=True, **SMALL_BUCKETS))


@feature
def reentrant_checkpoint():
    class Checkpointed(nn.Sequential):
        def forward(self, inputs):
            return self[1](checkpoint(self[0], inputs.requires_grad_(), use_reentrant=True))

    return train(DDP(Checkpointed(network(), nn.Linear(3, 3)), **SMALL_BUCKETS))


@feature
def large_buckets():
    """The last is likely to be still on its way when the others are back."""
    layers = [nn.Linear(6, 1500), nn.Linear(1500, 1500), nn.Tanh(), nn.Linear(1500, 1500)]
    return train(DDP(nn.Sequential(*layers), bucket_cap_mb=8.6))


@feature
def batched_copies():
    newer = {"batched_grad_copy": True} if "batched_grad_copy" in DDP.__doc__ else {}
    return train(DDP(network(), **newer, **SMALL_BUCKETS))


@feature
def two_models_in_one_pass():
    models = nn.ModuleList(DDP(network(), **SMALL_BUCKETS) for _ in range(2))
    return train(models, lambda both: loss_of(both[0]) * loss_of(both[1]))


@feature
def two_optimizers():
    models = nn.ModuleList(DDP(network()) for _ in range(2))
    optimizers = [sgd(each) for each in models]
    for _ in range(STEPS):
        for model, optimizer in zip(models, optimizers, strict=True):
            train(model, steps=1, optimizer=optimizer)
    return models


@feature
def compiled():
    model = torch.compile(DDP(network(600), bucket_cap_mb=1), backend="aot_eager")
    optimizer = sgd(model)
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    train(model, steps=STEPS - 1, optimizer=optimizer)
    model(torch.zeros(4, 6)).sum().backward()
    sgd(model).step()
    return model


@feature
def scaler_with_an_overflow():
    model = DDP(network())
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu")
    for step in range(STEPS + 1):
        optimizer.zero_grad()
        scaler.scale(loss_of(model) * (torch.inf if (step, RANK) == (2, 1) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**15
    return model


@feature
def nan_reaches_all():
    model = train(DDP(network()))
    (loss_of(model) * (torch.nan if RANK else 1)).backward()
    assert all(each.grad.isnan().all() for each in model.parameters())
    return model


@feature
def copies_and_pickles():
    model = train(DDP(network()), steps=2)
    saved = io.BytesIO()
    torch.save(model, saved)
    assert b"paceline" not in saved.getvalue()
    dropped = weakref.ref(model.module[0].weight)
    model = copy.deepcopy(model)
    gc.collect()
    assert dropped() is None
    return train(model, steps=STEPS - 2)


@feature
def evaluation_on_one_rank():
    model, other = DDP(network()), DDP(network())
    if RANK == 0:
        loss_of(other)
        with torch.no_grad():
            loss_of(model.eval())
    return train(model.train())


@feature
def exceptions_that_the_script_survives():
    def fail(*_):
        raise ValueError("as expected")

    model = train(DDP(network()), steps=2)
    loss = loss_of(model)
    loss.register_hook(fail)
    with contextlib.suppress(ValueError):
        loss.backward()
    with contextlib.redirect_stderr(io.StringIO()):
        thread = threading.Thread(target=fail)
        thread.start()
        thread.join()
    return train(model, steps=STEPS - 2)


@feature
def loader_with_workers():
    batches = iter(torch.utils.data.DataLoader(torch.randn(4 * STEPS, 6), 4, num_workers=1))
    return train(DDP(network()), lambda model: model(next(batches)).square().mean())


class Tables(nn.Module):
    def __init__(self, has_head=True):
        super().__init__()
        self.users = nn.Embedding(9, 6, sparse=True)
        self.items = nn.EmbeddingBag(30, 6, sparse=True)
        self.biases = nn.Embedding(9, 1, sparse=True)
        self.heads = nn.ModuleList(network() for _ in range(2 * has_head))

    def forward(self, head=0, count=4):
        users, items = torch.randint(9, (count,)), torch.randint(30, (count, 3))
        hidden = self.users(users) * self.items(items) + self.biases(users)
        for each in self.heads if head is None else self.heads[head : head + 1]:
            hidden = hidden * each(hidden).sum(1, keepdim=True).cos()
        return hidden.square().sum() / 16


def train_tables(model, loss=lambda model: model(None), steps=STEPS):
    return train(model, loss, steps, torch.optim.Adagrad(model.parameters(), 0.1))


@feature
def sparse_gradients_alone():
    model = train_tables(DDP(Tables(has_head=False)), lambda model: model(count=4 * RANK))
    assert all(each.grad.is_sparse and each.grad.is_coalesced() for each in model.parameters())
    return model


@feature
def sparse_gradients_with_a_static_graph():
    return train_tables(DDP(Tables(), static_graph=True, **SMALL_BUCKETS))


@feature
def sparse_gradients_with_accumulation_and_unused_parameters():
    def loss(model):
        with model.no_sync():
            model(0).backward()
        return model(int(torch.randint(2, ())))

    return train_tables(DDP(Tables(), find_unused_parameters=True), loss)


@feature
def sparse_gradients_with_join():
    model = DDP(Tables())
    with model.join(divide_by_initial_world_size=False):
        return train_tables(model, steps=STEPS - 2 * RANK)


@feature
def hook_after_the_first_passes():
    model = train(DDP(network()), steps=3)
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return train(model, steps=STEPS - 3)


@feature
def own_hook():
    model = DDP(network())
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return train(model)


@feature
def own_builtin_hook():
    model = DDP(network())
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    return train(model)


@feature
def own_group():
    groups = [dist.new_group([rank]) for rank in range(dist.get_world_size())]
    return train(DDP(network(), process_group=groups[RANK]))


@feature
def own_float64():
    return train(DDP(network().double()), lambda model: loss_of(model, torch.float64))


@feature
def own_bfloat16():
    return train(DDP(network().bfloat16()), lambda model: loss_of(model, torch.bfloat16))


def count_exchanges():
    """Empty under torchrun."""
    exchanges = []
    if (module := sys.modules.get("paceline.torch._mean")) is not None:
        start = module.Mean.start
        module.Mean.start = lambda *a, **k: exchanges.append(start(*a, **k))
        buckets = sys.modules["paceline.torch._attach.sparse_buckets"].SparseBuckets
        start_rows = buckets.start
        buckets.start = lambda *a: exchanges.append(start_rows(*a))
    return exchanges


if not dist.is_initialized():
    dist.init_process_group("gloo")
RANK = dist.get_rank()
sgd(network())
exchanges = count_exchanges()
for name in sys.argv[2:] or FEATURES:
    torch.manual_seed(RANK)
    weights = digest(FEATURES[name]().state_dict().values())
    tell(name, weights=weights, steps=STEPS, exchanges=len(exchanges))
    exchanges.clear()
