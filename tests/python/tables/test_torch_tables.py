"""paceline.torch.Embedding and EmbeddingBag in a single process, beside PyTorch's modules."""

import copy
import gc
import io
import pickle
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import table_twins as twins
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

from paceline import UsageError, kvstore
from paceline.torch import DataLoader, DistributedOptimizer, Embedding, EmbeddingBag, prefetch
from paceline.torch._tables.table import dense_only

IDS = torch.tensor([1, 4, 1, 0])


def ones(rows=5, **options):
    """Each of its steps subtracts the gradient."""
    options = {"optimizer": "sgd", "lr": 1, **options}
    return Embedding.from_pretrained(torch.ones(rows, 2), freeze=False, **options)


def column(table):
    return table.state_dict()["weight"][:, 0].tolist()


def sgd(module, **options):
    return torch.optim.SGD(module.parameters(), **{"lr": 0.1, **options})


def train(table, optimizer, ids=IDS):
    table(ids).sum().backward()
    optimizer.step()


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture(autouse=True)
def few_objects():
    """A plain optimizer's tables look for their model among all objects."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def store():
    with kvstore.create("local") as store:
        yield store


@pytest.fixture
def look_ups():
    """The calls of the store, as (the number of look-ups, whether they were made ahead)."""
    calls, plain = [], kvstore.KVStore.look_up

    def look_up(self, requests, **options):
        calls.append((len(requests), options.get("ahead", False)))
        return plain(self, requests, **options)

    with mock.patch.object(kvstore.KVStore, "look_up", look_up):
        yield calls


@pytest.mark.parametrize("way", ["plain", "ahead", "loader", "servers"])
def test_each_optimizer_matches_pytorchs_over_100_steps(store, way):
    model, batches = twins.Model(), twins.batches()
    optimizer = twins.make_optimizer(model.parameters())
    if way in ("loader", "servers"):
        update = "servers" if way == "servers" else "workers"
        optimizer = DistributedOptimizer(optimizer, model, store=store, update=update)
        options = {"collate_fn": twins.collate, "prefetch_rows": model.look_ups}
        batches = DataLoader(twins.samples(), twins.BATCH, **options)
    scheduler = twins.make_scheduler(optimizer)
    for _ in range(twins.EPOCHS):
        for number, batch in enumerate(batches):
            optimizer.zero_grad()
            model(batch).backward()
            if way == "ahead":
                prefetch(model.look_ups(batches[(number + 1) % twins.STEPS]))
            optimizer.step()
            scheduler.step()
    twins.assert_close(model.state_dict(), twins.train_in_pytorch())


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("padding", [None, -2])
def test_bags_give_pytorchs_outputs_and_gradients(mode, padding):
    generator = torch.Generator().manual_seed(0)
    for case in range(36):
        options = {"mode": mode, "padding_idx": padding, "include_last_offset": case % 2 == 1}
        weight = torch.randn(6, 3, generator=generator)
        plain = nn.EmbeddingBag.from_pretrained(weight.clone(), freeze=False, **options)
        ours = EmbeddingBag.from_pretrained(weight, False, optimizer="sgd", lr=0.1, **options)
        kind = torch.int32 if case % 3 == 0 else torch.int64
        shape = (3, 1 + case % 5) if case % 4 == 2 else (case - case % 2,)
        ids = torch.randint(6, shape, generator=generator, dtype=kind)
        bounds = [0, 0, len(ids) // 2, len(ids)]
        offsets = None if ids.dim() == 2 else torch.tensor(bounds, dtype=kind)
        factors, results = torch.rand(shape, generator=generator), []
        for module in (ours, plain):
            own = factors.clone().requires_grad_() if mode == "sum" and case > 17 else None
            optimizer = sgd(module)
            (output := module(ids, offsets, own)).square().sum().backward()
            optimizer.step()
            results.append([output, module.state_dict(), *([] if own is None else [own.grad])])
        torch.testing.assert_close(*results)


@pytest.mark.parametrize("count", [2**16, 2**16 + 1])
def test_each_of_very_many_distinct_rows_gets_its_own_gradient(count):
    table, ids = ones(count), torch.cat([torch.randperm(count), torch.tensor([0, count - 1])])
    optimizer = sgd(table)
    table(ids).mul_(ids[:, None]).sum().backward()
    optimizer.step()
    assert column(table) == [*range(1, 2 - count, -1), 3 - 2 * count]


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (2, 3, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_ids_may_have_any_shape_and_rows_any_type(shape, dtype):
    weight, ids = torch.arange(10.0).view(5, 2), torch.randint(5, shape)
    table = Embedding.from_pretrained(weight, freeze=False, optimizer="sgd", lr=1)
    optimizer = sgd(table)
    train(table, optimizer, ids[:0] if shape else ids.view(1)[:0])
    with torch.autocast("cpu"):
        same(output := table.to(dtype)(ids), weight.to(dtype)[ids])
    output.sum().backward()
    optimizer.step()
    same(table.state_dict()["weight"], weight - ids.flatten().bincount(minlength=5)[:, None])


def test_first_values_follow_pytorchs_generator_and_are_the_same_before_the_first_step():
    def first(seed, **options):
        torch.manual_seed(seed)
        table = Embedding(2000, 8, -1, **options)
        before, optimizer = table.state_dict()["weight"], sgd(table)
        optimizer.step()
        same(table.state_dict()["weight"], before)
        assert not before[-1].any()
        return before[:-1]

    same(first(1), first(1))
    assert not torch.equal(first(1), first(2)) and first(1).std() == pytest.approx(1, abs=0.03)
    assert first(1, init="uniform", init_scale=0.1).abs().max() == pytest.approx(0.1, abs=1e-3)
    assert not first(1, init="zeros").any()


def test_only_steps_make_rows_and_evaluation_reads_unknown_ids_as_zeros():
    table = Embedding(None, 2, padding_idx=-1, admit_after=2)
    optimizer, ids = sgd(table), torch.tensor([2**63 - 1, -(2**63), -1])
    for _ in range(2):
        assert len(table.state_dict()["ids"]) == 0
        for context in (torch.no_grad, torch.inference_mode):
            with context():
                assert not table(ids).any()
        assert not table.eval()(ids).any()
        train(table.train(), optimizer, ids)
    state = table.state_dict()
    assert state["ids"].tolist() == [-(2**63), 2**63 - 1]
    same(table(ids), torch.cat([state["weight"].flip(0), torch.zeros(1, 2)]))


def test_gradients_add_up_until_a_step_or_zero_grad_takes_them():
    model = nn.Sequential(table := ones())
    optimizer = sgd(model)
    for clear in (
        optimizer.zero_grad,
        model.zero_grad,
        lambda: optimizer.zero_grad(set_to_none=False),
        lambda: setattr(next(model.parameters()), "grad", None),
    ):
        table(IDS).sum().backward()
        clear()
        optimizer.step()
    assert column(table) == [1] * 5
    (table(IDS).sum() + table(IDS[:1]).sum()).backward(inputs=list(model.parameters()))
    nn.Linear(1, 1).zero_grad()
    train(table, optimizer)
    optimizer.step()
    assert column(table) == [-1, -4, 1, 1, -1]


def test_autograd_grad_leaves_no_gradient_and_cannot_give_one():
    table = ones()
    optimizer = sgd(table)
    output = table(IDS)
    (slope,) = torch.autograd.grad(output.square().sum() / 2, output, create_graph=True)
    (empty,) = torch.autograd.grad(output.sum(), table.handle, retain_graph=True)
    with pytest.raises(UsageError, match=r"cannot come from torch\.autograd\.grad"):
        table.handle.grad = empty
    slope.sum().backward()
    optimizer.step()
    assert column(table) == [0, -1, 1, 1, 0]


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpoints_see_the_rows_of_a_training_pass(reentrant):
    results = []
    for wrap in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=reentrant)):
        torch.manual_seed(0)
        table, factor = Embedding(None, 2), torch.ones(2, requires_grad=True)
        optimizer = sgd(table)
        output = wrap(lambda x, table=table: table(IDS) * x, factor) + table(IDS)
        output.square().sum().backward()
        optimizer.step()
        results.append((output, factor.grad, table.state_dict()))
    torch.testing.assert_close(*results)


@pytest.mark.slow
def test_a_compiled_step_trains_the_table():
    model = nn.Sequential(table := ones(), nn.Flatten())
    optimizer = sgd(model)

    @torch.compile(backend="aot_eager")
    def step():
        model.zero_grad()
        (2 * model(IDS)).sum().backward()
        optimizer.step()

    step()
    step()
    assert column(table) == [-3, -7, 1, 1, -3]


def test_a_frozen_table_stays_and_one_that_nobody_steps_is_refused(store):
    model = nn.ModuleDict({"words": ones(), "head": nn.Linear(2, 1)})
    optimizer = sgd(model.head)
    with pytest.raises(UsageError, match="table 'words' has got a gradient, but no optimizer"):
        model.words(IDS).sum().backward()
    model.words.requires_grad_(False)
    optimizer = DistributedOptimizer(optimizer, model, store=store)
    for trains, expected in ((False, [1] * 5), (True, [0, -1, 1, 1, 0])):
        model.words.requires_grad_(trains)
        (model.words(IDS).sum() + model.head.bias.sum()).backward()
        optimizer.step()
        assert column(model.words) == expected


def test_a_table_whose_optimizer_was_dropped_is_not_left_untrained_for_long():
    table = ones()
    train(table, sgd(table))
    with pytest.raises(UsageError, match="no optimizer steps it"):
        for _ in range(1000):
            table(IDS).sum().backward()
            table.zero_grad()


def test_a_table_whose_optimizer_was_dropped_is_adopted_from_the_first_step(store):
    model = nn.ModuleDict({"words": ones(), "head": nn.Linear(2, 1)})
    optimizer = sgd(model)
    gc.collect()  # it grows old, and is then seldom looked at
    optimizer = DistributedOptimizer(sgd(model.head), model, store=store)
    train(model.words, optimizer)
    assert column(model.words) == [0, -1, 1, 1, 0]


def test_each_optimizer_steps_its_own_tables_once_also_with_a_closure():
    class Nested(torch.optim.SGD):
        def step(self, closure=None):
            return torch.optim.SGD(self.param_groups[0]["params"]).step(closure)

    first, second = ones(optimizer="sparse_adam"), ones()
    optimizers = Nested(first.parameters()), sgd(second)

    def closure():
        (loss := first(IDS).sum() + second(IDS).sum()).backward()
        return loss

    assert optimizers[0].step(closure) == 16
    assert column(first) == pytest.approx([0, 0, 1, 1, 0], abs=1e-5) and column(second) == [1] * 5
    optimizers[1].step(closure=closure)
    assert column(second) == [-1, -3, 1, 1, -1]
    assert optimizers[0].state_dict()["tables"][0]["step"] == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (lambda o: lr_scheduler.StepLR(o, 2, 0.5), [2, 2, 1, 1]),
        (lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 2), [0, 1, 2, 3]),
        (lambda o: lr_scheduler.ReduceLROnPlateau(o, factor=0.5, patience=0), [2, 2, 1, 0.5]),
        (lambda o: lr_scheduler.OneCycleLR(o, 7, 4, pct_start=0.5, div_factor=4), [0.5, 2, 1, 0]),
    ],
)
def test_a_scheduler_scales_the_tables_own_rate(schedule, rates):
    table = ones()
    table.lr, optimizer, seen = 2, torch.optim.Adam(table.parameters()), []
    scheduler = schedule(optimizer)
    for _ in rates:
        before = column(table)[0]
        train(table, optimizer)
        scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
        seen.append(before - column(table)[0])
    assert seen == pytest.approx(rates, abs=1e-3)


def test_a_group_with_a_rate_of_zero_does_not_train_its_table_at_the_full_rate():
    table = ones()
    with pytest.raises(UsageError, match=r"(?s)made with a rate of 0.*requires_grad_\(False\)"):
        train(table, optimizer := sgd(table, lr=0))
    optimizer.zero_grad()
    table.requires_grad_(False)
    optimizer.step()
    assert column(table) == [1] * 5


@pytest.mark.parametrize("way", ["plain", "fused", "workers", "servers"])
@pytest.mark.parametrize("has_dense", [False, True])
def test_a_scaler_unscales_rows_and_any_overflow_skips_everything(store, way, has_dense):
    model = nn.ParameterDict({"bias": torch.zeros(()).requires_grad_()} if has_dense else {})
    model.table = table = ones()
    optimizer = sgd(model, lr=1, fused=way == "fused")
    if way in ("workers", "servers"):
        optimizer = DistributedOptimizer(optimizer, model, store=store, update=way)
    scaler = torch.amp.GradScaler("cpu", 64)
    for of_rows, of_bias in ((torch.inf, 1), (1, 1), *[(1, torch.inf)] * has_dense, (1, 1)):
        optimizer.zero_grad()
        loss = table(IDS).sum() * of_rows + (model["bias"] * of_bias if has_dense else 0)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert column(table) == [-1, -3, 1, 1, -1] and scaler.get_scale() == (16 if has_dense else 32)
    assert not has_dense or model["bias"] == -2


def test_an_overflow_in_a_table_also_skips_sparse_weights_on_the_servers(store):
    sparse = nn.Embedding.from_pretrained(torch.ones(5, 2), freeze=False, sparse=True)
    model = nn.ModuleList([table := ones(), sparse])
    optimizer = DistributedOptimizer(sgd(model, lr=1), model, store=store, update="servers")
    scaler = torch.amp.GradScaler("cpu", 64)
    for factor in (torch.inf, 1):
        optimizer.zero_grad()
        scaler.scale(table(IDS).sum() * factor + sparse(IDS).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert column(table) == column(sparse) == [0, -1, 1, 1, 0]


def test_clipping_leaves_tables_out():
    model = nn.Sequential(table := ones(), nn.Linear(2, 1, bias=False))
    nn.init.ones_(model[1].weight)
    optimizer = sgd(model)
    model(IDS).sum().backward()
    assert nn.utils.clip_grad_norm_(model.parameters(), 1e-3, torch.inf) == 4
    optimizer.step()
    assert column(table) == [0, -1, 1, 1, 0]


@pytest.mark.parametrize("with_closure", [False, True])
def test_a_wrong_id_or_a_nan_names_the_table_and_changes_nothing(with_closure):
    model = nn.Sequential(nn.ModuleDict({"a": ones(), "b": ones()}), nn.Linear(2, 1))
    optimizer, before = sgd(model), copy.deepcopy(model.state_dict())
    for context in (torch.no_grad, torch.enable_grad):
        for wrong in (5, -1):
            with context(), pytest.raises(UsageError, match=rf"'0\.b'.* {wrong}|{wrong}.*'0\.b'"):
                model[0].b(torch.tensor([0, wrong]))
    with pytest.raises(TypeError, match=r"'0\.b' takes .* not torch\.float32"):
        model[0].b(torch.ones(1))

    def backward():
        (model[1](model[0].a(IDS)).sum() + model[0].b(IDS).sum() * torch.nan).backward()

    with pytest.raises(UsageError, match=r"'0\.b'"):
        optimizer.step(backward if with_closure else backward())
    same(model.state_dict(), before)
    optimizer.zero_grad()
    train(model[0].b, optimizer)
    assert column(model[0].a) == [1] * 5 and column(model[0].b) == [0, -1, 1, 1, 0]


@pytest.mark.parametrize("pattern", ["together", "before forward", "before step", "after step"])
def test_prefetch_makes_one_call_for_each_step_and_knows_whether_it_is_ahead(look_ups, pattern):
    tables = nn.ModuleList(ones(20) for _ in range(3))
    optimizer = sgd(tables)

    def fetch(moment, step):
        if pattern == moment:
            prefetch({table: [IDS + step, IDS.int() + step + 9] for table in tables})

    for step in range(6):
        if step == 3:
            look_ups.clear()
        fetch("together", step)
        fetch("before forward", step + 1)
        fetch("before forward", step) if step > 1 else None  # which is under way already
        sum(t(IDS + step).sum() + t((IDS + step + 9).view(2, 2)).sum() for t in tables).backward()
        fetch("before step", step + 1)
        optimizer.step()
        fetch("after step", step + 1)
    assert look_ups == [(6, pattern.startswith("before"))] * 3


def test_no_order_of_prefetches_changes_a_result():
    draw = random.Random(0)
    choices = [
        torch.tensor([draw.randrange(9) for _ in range(draw.randrange(4))]).long() for _ in range(5)
    ]
    tables = []
    for _ in range(2):
        torch.manual_seed(0)
        tables.append(Embedding(None, 2, admit_after=2, optimizer="sgd", lr=0.1))
    optimizer, saved = torch.optim.SGD(nn.ModuleList(tables).parameters()), tables[0].state_dict()
    for _ in range(600):
        ids, action = draw.choice(choices), draw.random()
        with torch.set_grad_enabled(draw.random() < 0.8):
            if action < 0.4:
                prefetch({tables[0]: (reused := ids.clone())})
                reused += 1
            elif action < 0.75:
                same(*(outputs := [table(ids) for table in tables]))
                if torch.is_grad_enabled():
                    sum(outputs).sin().sum().backward()
            elif action < 0.97:
                optimizer.step()
            else:
                for table in tables:
                    table.load_state_dict(saved)


def test_prefetches_that_nobody_takes_are_dropped(look_ups):
    table = ones(200)
    train(table, optimizer := sgd(table))
    for number in range(100):
        prefetch({table: IDS + number})
    look_ups.clear()
    table(IDS + 99), table(IDS + 50)
    assert len(look_ups) == 1
    for _ in range(4):
        optimizer.step()
    table(IDS + 98)
    assert len(look_ups) == 2


def test_a_loader_fetches_one_batch_ahead_and_draws_no_random_numbers(store, look_ups):
    class Noisy:
        def __len__(self):
            return 8

        def __getitem__(self, _):
            return torch.randint(1000, ())

    table = ones(1000)
    optimizer = DistributedOptimizer(sgd(table), table, store=store)
    state, seen = torch.get_rng_state(), []
    for ids in DataLoader(Noisy(), 2, prefetch_rows=lambda ids: {table: ids}):
        train(table, optimizer, ids)
        seen += ids.tolist()
    assert look_ups == [(1, False), (1, True), (1, True), (1, True)]
    assert len(set(seen)) > 6 and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("rows", [5, None])
@pytest.mark.parametrize("name", [*twins.SETTINGS, "momentum"])
@pytest.mark.parametrize("moment", ["new", "trained", "optimizer first", "back to the start"])
def test_a_script_that_saves_its_own_state_goes_on_exactly(rows, name, moment):
    def make():
        torch.manual_seed(0)
        options = (
            {"optimizer": "sgd", "momentum": 0.9} if name == "momentum" else {"optimizer": name}
        )
        table = Embedding(rows, 2, **options)
        return table, sgd(table)

    table, optimizer = make()
    for _ in range(0 if moment == "back to the start" else 2):
        train(table, optimizer)
        table.lr /= 2
    torch.save([table.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    train(table, optimizer, IDS[1:] % 3)
    other = make()
    if moment != "new":
        train(*other, torch.tensor([2, 4]))
    file.seek(0)
    pairs = list(zip(other, torch.load(file), strict=True))
    for part, state in reversed(pairs) if moment == "optimizer first" else pairs:
        part.load_state_dict(state)
    train(*other, IDS[1:] % 3)
    same(other[0].state_dict(), table.state_dict())


@pytest.mark.parametrize("has_trained", [False, True])
def test_load_state_dict_takes_pytorchs_and_refuses_what_does_not_fit(has_trained):
    model = nn.ModuleDict({"fixed": Embedding(3, 2), "growing": Embedding(None, 2)})
    if has_trained:
        train(model.growing, sgd(model))
    plain = nn.ModuleDict({name: nn.Embedding(3, 2) for name in model}).state_dict()
    model.load_state_dict(plain)
    for wrong, message in (
        ({"fixed.weight": torch.ones(4, 2)}, r"'fixed' must have the shape \(3, 2\), not \(4, 2\)"),
        ({"growing.weight": torch.ones(3, 1)}, r"shape \(any, 2\)"),
        ({"growing.weight": torch.full((3, 2), torch.nan)}, "'growing' has a NaN"),
        ({"growing.ids": torch.tensor([7, 8, 7])}, "name a row twice"),
        ({"fixed.ids": torch.arange(3)}, "takes no `ids`"),
        ({"fixed.handle": torch.ones(0, 2)}, "Unexpected key"),
    ):
        with pytest.raises(RuntimeError, match=message):
            model.load_state_dict(plain | wrong)
    assert model.load_state_dict({}, strict=False).missing_keys == list(plain)
    same(dict(model.state_dict()), {**plain, "growing.ids": torch.arange(3)})


def test_a_table_is_never_lost_in_silence():
    model = nn.Sequential(Embedding(10**13, 64))
    with pytest.raises(UsageError, match=r"state_dict\(\) needs 2,560,000.0 GB .* table '0'"):
        model.state_dict()
    for duplicate in (copy.deepcopy, pickle.dumps):
        for thing in (model, sgd(model)):
            with pytest.raises(TypeError, match=r"table '0' .* cannot be copied or pickled"):
                duplicate(thing)
    with pytest.raises(AttributeError, match="init= and init_scale="):
        nn.init.normal_(model[0].weight)
    for weight in (torch.ones(3, 64), nn.Parameter(torch.ones(3, 64))):
        with pytest.raises(AttributeError, match="set them with load_state_dict"):
            model[0].weight = weight
    with pytest.raises(UsageError, match="memory_limit must be a whole number above 0, not '2GB'"):
        Embedding(None, 4, memory_limit="2GB")
    with pytest.raises(UsageError, match=r"local steps .* table '0'"):
        DistributedOptimizer(sgd(model), model, local_steps=30)


def test_another_thread_gets_the_rows_while_a_checkpoint_leaves_them_out():
    table = ones()
    with ThreadPoolExecutor() as pool:
        pool.submit(int).result()
        with dense_only():
            assert not table.state_dict() and pool.submit(column, table).result() == [1] * 5


def test_the_rows_of_a_model_that_is_dropped_are_freed():
    table = ones()
    train(table, sgd(table))
    store = weakref.ref(table.handle.table.home.store)
    del table
    gc.collect()
    assert store() is None


def test_a_table_may_be_built_on_the_meta_device():
    with torch.device("meta"):
        table = Embedding(5, 2, init="zeros", optimizer="sgd", lr=1)
    train(table.to_empty(device="cpu"), sgd(table))
    assert column(table) == [-1, -2, 0, 0, -1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_norm": 1.0}, "cannot have max_norm"),
        ({"scale_grad_by_freq": True}, "cannot have scale_grad_by_freq"),
        ({"optimizer": "adam"}, "one of .*sparse_adam.*, not 'adam'"),
        ({"optimizer": "sgd", "betas": (0.9, 0.99)}, "no argument 'betas'"),
        ({"optimizer": "sparse_adam", "betas": (1, 0.9)}, "betas must be at least 0 and below 1"),
        ({"lr": -1}, "lr must be at least 0"),
        ({"admit_after": 2}, "for a table that grows"),
        ({"padding_idx": 5}, "padding_idx must be an id"),
        ({"init": "xavier"}, "init must be"),
        ({"mode": "median"}, "mode must be"),
    ],
)
def test_what_cannot_work_is_refused_by_name(options, message):
    with pytest.raises((UsageError, TypeError), match=message):
        EmbeddingBag(5, 2, **options)
