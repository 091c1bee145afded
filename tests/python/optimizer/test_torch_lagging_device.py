"""A GPU runs behind its script, on several streams and threads. Here a CPU stands in for it."""

from unittest import mock

import pytest
import torch

import lagging_device
from conftest import Launcher
from gpu_kit.torch_scenarios.catalog import SCENARIOS
from gpu_kit.torch_scenarios.modes import MODES
from gpu_kit.torch_scenarios.pieces import error, perceptron, sgd
from paceline import kvstore
from paceline.torch import DistributedOptimizer, _waiting
from paceline.torch._servers import pushes
from paceline.torch._servers.commit import Commit

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")


@pytest.fixture
def store():
    with kvstore.create("local") as store:
        yield store


@pytest.fixture
def events(monkeypatch):
    """All that have been made."""
    made = []
    monkeypatch.setattr(torch.cpu, "Event", lambda: made.append(lagging_device.Event()) or made[-1])
    return made


def served(store, steps):
    model = perceptron(CPU)
    options = MODES["overlap_forward"]
    optimizer = DistributedOptimizer(sgd(model.parameters()), model, store=store, **options)
    for _ in range(steps):
        error(model(torch.ones(5, 4))).backward()
        optimizer.step()
    return model, optimizer


@pytest.mark.parametrize("before_step", [False, True])
def test_metrics_are_read_a_step_late_and_none_is_lost(store, events, monkeypatch, before_step):
    reports = []
    monkeypatch.setattr(store, "report_step", lambda step, **fields: reports.append(fields))
    model, rate, metric = perceptron(CPU), torch.tensor(1.0), torch.zeros(1, dtype=torch.float64)
    optimizer = DistributedOptimizer(torch.optim.SGD(model.parameters(), rate), model, store=store)
    for step in range(6):
        earlier = len(events)
        error(model(torch.ones(4, 4))).backward()
        metric.fill_(step + 0.1)
        rate.fill_(2.0**-step)
        if before_step:
            optimizer.record(loss=metric)
        optimizer.step()
        if not before_step:
            optimizer.record(loss=metric)
        assert [event.reached for event in events] == [True] * earlier + [False] * 2
        if step == 2:
            optimizer.end_epoch()
            assert len(reports) == 3
    store.close()
    assert [(each["epoch"], each["learning_rate"], each["metrics"]) for each in reports] == [
        (step // 3, 2.0**-step, {"loss": 4 * (step + 0.1)}) for step in range(6)
    ]


@pytest.mark.parametrize("catches_up", [False, True])
def test_backward_is_queued_whole_before_it_waits_for_a_comparison(
    store, events, monkeypatch, catches_up
):
    model, optimizer = served(store, 3)
    optimizer.synchronize()  # now the script could change any weight unnoticed
    exchange, pushed, seen = store.exchange, [], []
    monkeypatch.setattr(pushes, "_BUCKET_BYTES", 1)
    monkeypatch.setattr(
        store, "exchange", lambda calls: pushed.extend(c.key for c in calls) or exchange(calls)
    )
    events.clear()

    def after_gradient(_):
        seen.append(len(pushed))
        for event in events[-1:]:  # that of the gradient before
            assert not event.reached
            event.reached = catches_up

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(after_gradient)
    error(model(torch.ones(5, 4))).backward()
    assert seen == ([0, 0, 1, 2] if catches_up else [0, 0, 0, 0])
    assert pushed == ["2.bias", "2.weight", "0.bias", "0.weight"]


@lagging_device.needs_overlap
def test_new_weights_are_copied_on_the_stream_of_the_step_which_others_join(store):
    main, first, second = (lagging_device.Stream() for _ in range(3))
    with torch.cpu.stream(main):
        model, _ = served(store, 1)
    copied_on = []

    def note_copy(function, _):
        if function is torch.ops.aten.copy_.default:
            copied_on.append(torch.cpu.current_stream())

    with lagging_device.Operations(note_copy):
        for stream in (first, second, main):
            with torch.cpu.stream(stream):
                model[0](torch.ones(4))
    assert copied_on == [main, main]
    assert set(first.waited_for) == set(second.waited_for) == {main}
    assert not main.waited_for

    waits = len(first.waited_for)
    with torch.cpu.stream(first):
        model[0](torch.ones(4))
    assert len(first.waited_for) == waits, "a stream joins once for each step"


def test_the_time_until_a_gpu_has_caught_up_is_no_wait_for_the_store(events):
    calls = []

    class Ticket:
        def done(self, timeout=0):
            calls.append(timeout)  # which the store would enter as a wait
            if len(calls) == 3:
                events[0].reached = True
            return False

        def wait(self):
            calls.append("wait")

    _waiting.wait(Ticket(), CPU)
    assert calls == [0, 0, 0, "wait"]


def test_nor_is_that_time_a_wait_for_a_steps_norm(events):
    def done():
        for event in events:
            event.reached = True
        return False

    store, waits = mock.Mock(), []
    ticket = store.commit.return_value
    ticket.done = done
    ticket.wait = ticket.overflowed = lambda: waits.append([each.reached for each in events])
    commit = Commit(store, 1, scaled=False)
    commit.step = mock.Mock(norm=3.0)
    commit.make(0.0)
    assert commit.norm(CPU) == 3
    assert waits == [[True]]


CHANGES = [name for name in SCENARIOS if "change weights" in name or "masks its weights" in name]


@pytest.mark.parametrize("name", CHANGES + [n for n, each in SCENARIOS.items() if each.needs_gpu])
def test_scenarios_hold_with_stand_ins_for_cuda(store, events, monkeypatch, name):
    for attribute, stand_in in {
        "Event": lagging_device.Event,
        "Stream": lagging_device.Stream,
        "current_stream": torch.cpu.current_stream,
        "stream": torch.cpu.stream,
        "memory_snapshot": list,
        "set_sync_debug_mode": lambda mode: None,
        "_sleep": lambda cycles: None,
    }.items():
        monkeypatch.setattr(torch.cuda, attribute, stand_in)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    for mode in SCENARIOS[name].modes:
        assert SCENARIOS[name].check(store, mode, CPU).mismatch is None


TWO_WORKERS = """
    import os, signal, threading, time
    from unittest import mock
    import pytest, torch
    from torch import nn

    import lagging_device
    from gpu_kit.torch_scenarios.modes import MODES
    from gpu_kit.torch_scenarios.pieces import error, perceptron, sgd
    from paceline.torch import DistributedOptimizer

    has_device = lagging_device.add_device_with_thread()

    def build(options):
        model = nn.Sequential(perceptron("cpu"), nn.BatchNorm1d(3))
        return model, DistributedOptimizer(sgd(model.parameters()), model, **options)

    for mode, options in MODES.items():
        model, optimizer = build(options)
        optimizer.param_groups[0]["lr"] = torch.tensor(0.1) if mode == "workers" else 0.1
        alias = model[1].weight.detach()  # so that its values are compared in every step

        def closure():
            optimizer.zero_grad()
            loss = error(model(torch.randn(5, 4)))
            loss.backward()
            optimizer.record(loss=loss)
            return loss

        readers = []
        for step in range(4):
            with lagging_device.reads_of_values() as files:
                optimizer.step(closure)
            readers.append(set(files))
        # These read only what lies on the host, and Readback waits for an event first.
        allowed = {"_buffers.py", "bucket.py", "_readback.py"}
        assert "_readback.py" in readers[2] and readers[2] | readers[3] <= allowed, readers
        assert mode != "servers" or "parameter.py" in readers[1], "the audit is noticed"
        optimizer.close()

    # Only float32 gradients on a CPU can lie in the store's memory.
    model = perceptron("cpu").bfloat16()
    with mock.patch.object(optimizer.store, "allocate", side_effect=AssertionError):
        DistributedOptimizer(sgd(model.parameters()), model).close()

    if not has_device:
        raise SystemExit
    threads = []
    lagging_device.one_from_device(lambda: threads.append(threading.current_thread())).backward()
    assert threads != [threading.main_thread()], "without an optimizer, autograd uses its own"

    def press_ctrl_c_soon():
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        time.sleep(0.1)  # the other thread, if any, is done by then

    for mode in ("workers", "local_gradients"):
        model, optimizer = build(MODES[mode])
        error(model(torch.randn(5, 4))).backward()
        optimizer.step()
        if optimizer.store.rank == 1:
            batch = torch.randn(5, 4) * lagging_device.one_from_device(press_ctrl_c_soon)
            with pytest.raises(KeyboardInterrupt):
                error(model(batch)).backward()
        optimizer.store.barrier()
        if optimizer.store.rank == 0:
            error(model(torch.randn(5, 4))).backward()
        optimizer.close()
"""


def test_a_step_reads_no_values_and_backward_answers_ctrl_c(launch: Launcher) -> None:
    launch(TWO_WORKERS)
