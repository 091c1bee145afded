"""One model with a table for each optimizer, built from Paceline's modules or from PyTorch's."""

import functools

import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR

import paceline.torch

BATCH, STEPS, EPOCHS = 12, 25, 4
SAMPLES = (STEPS - 1) * BATCH + 1  # so one worker alone has a share of the last batch
ROWS, WIDTH, PADDING = 40, 4, 3
SETTINGS = {
    "sgd": {"lr": 0.2},
    "adagrad": {"lr": 0.03, "lr_decay": 0.01, "initial_accumulator_value": 0.01},
    "rowwise_adagrad": {"lr": 0.03, "eps": 1e-4},
    "sparse_adam": {"lr": 0.004, "betas": (0.8, 0.99), "eps": 1e-4},
}


class RowwiseAdagrad(torch.optim.Optimizer):
    def __init__(self, parameters, lr, eps):
        super().__init__(parameters, {"lr": lr, "eps": eps})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight.grad is not None:
                gradient = weight.grad.to_dense()
                total = self.state[weight].setdefault("sum", torch.zeros(len(weight), 1))
                total += gradient.square().mean(1, keepdim=True)
                weight -= group["lr"] * gradient / (total.sqrt() + group["eps"])


OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "rowwise_adagrad": RowwiseAdagrad,
    "sparse_adam": torch.optim.SparseAdam,
}


def samples(count=SAMPLES):
    """Ids repeat. In every fifth batch all bags are empty."""
    generator = torch.Generator().manual_seed(1)

    def ids(number):
        return (torch.rand(number, generator=generator) ** 3 * ROWS).long()

    return [(n, ids(2), ids(0 if n // BATCH % 5 == 2 else n % 4)) for n in range(count)]


def collate(listed):
    numbers, pairs, bags = zip(*listed, strict=True)
    offsets = torch.tensor([0, *map(len, bags[:-1])]).cumsum(0)
    return torch.tensor(numbers), torch.stack(pairs), torch.cat(bags), offsets


class Model(nn.Module):
    def __init__(self, plain=False):
        super().__init__()
        kinds = nn if plain else paceline.torch

        def options(name):
            return {"sparse": True, **({} if plain else {"optimizer": name, **SETTINGS[name]})}

        self.singles = nn.ModuleDict(
            {name: kinds.Embedding(ROWS, WIDTH, PADDING, **options(name)) for name in SETTINGS}
        )
        self.bags = nn.ModuleDict(
            {
                name: kinds.EmbeddingBag(
                    ROWS if plain else None, WIDTH, mode="sum", **options(name)
                )
                for name in SETTINGS
            }
        )
        self.head = nn.Linear(WIDTH, 1)
        generator = torch.Generator().manual_seed(2)
        shapes = {
            f"{kind}.{n}.weight": (ROWS, WIDTH) for kind in ("singles", "bags") for n in SETTINGS
        }
        shapes |= {"head.weight": (1, WIDTH), "head.bias": (1,)}
        self.load_state_dict(
            {n: torch.randn(s, generator=generator) / 8 for n, s in shapes.items()}
        )

    def look_ups(self, batch):
        _, pairs, bags, _ = batch
        singles = dict.fromkeys(self.singles.values(), pairs.unbind(1))
        return singles | dict.fromkeys(self.bags.values(), bags)

    def forward(self, batch):
        """The loss. Every seventh batch leaves the single ids out."""
        numbers, pairs, bags, offsets = batch
        features = sum(table(bags, offsets) for table in self.bags.values())
        for table in self.singles.values() if numbers[0] // BATCH % 7 != 4 else ():
            features = features + table(pairs[:, 0]) - table(pairs[:, 1]) / 2
        return (self.head(features).squeeze(1) - pairs[:, 0].sin()).square().mean()


def make_optimizer(parameters):
    return torch.optim.SGD(parameters, 0.05)


def make_scheduler(optimizer):
    return StepLR(optimizer, 30, 0.5)


def batches(count=SAMPLES, rank=0, workers=1):
    listed = samples(count)
    return [collate(listed[at : at + BATCH][rank::workers]) for at in range(0, count, BATCH)]


@functools.cache
def train_in_pytorch(count=SAMPLES):
    model = Model(plain=True)
    optimizers = [make_optimizer(model.head.parameters())] + [
        OPTIMIZERS[name](table.parameters(), **SETTINGS[name])
        for name, table in (*model.singles.items(), *model.bags.items())
    ]
    schedulers = list(map(make_scheduler, optimizers))
    for batch in batches(count) * EPOCHS:
        model.zero_grad()
        model(batch).backward()
        for each in (*optimizers, *schedulers):
            each.step()
    return dict(model.state_dict())


def as_plain(state):
    """The `state_dict` of tables that grow, and have all ids, as that of PyTorch's modules."""
    plain = {name: value for name, value in state.items() if not name.endswith(".ids")}
    for name in state.keys() - plain.keys():
        ids, order = state[name].sort()
        assert ids.tolist() == list(range(ROWS))
        plain[name.replace(".ids", ".weight")] = state[name.replace(".ids", ".weight")][order]
    return plain


def assert_close(state, expected):
    torch.testing.assert_close(as_plain(state), expected, rtol=0, atol=1e-6)
