"""torch's `lazy` device stands in for a GPU: it computes on the CPU, but refuses to mix its tensors with the CPU's."""

import pytest
import torch
from torch import nn

import fedsim
from fedsim import Model, Rows
from fedsim.core.replies import PartialAggregate
from fedsim.models import accelerator
from fedsim.runtimes.local import LocalRuntime
from fedsim.runtimes.worker import ClientWorker
from fedsim.scenario.schema import RuntimeSettings
from fedsim.store.checkpoint import ClientStates
from fedsim.store.codec import Snapshot

from support import build, refusal, run, sites

RAGGED = (1, 3, 7, 6)


@pytest.fixture(scope="module")
def lazy_backend():
    pytest.importorskip("torch._lazy.ts_backend").init()


@pytest.fixture
def on_device(lazy_backend, monkeypatch):
    monkeypatch.setattr(
        "fedsim.models.build.choose_device", lambda runtime: "cpu" if runtime.device == "cpu" else "lazy"
    )


class Fixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.head = nn.Linear(5, 4).requires_grad_(False), nn.Linear(4, 3)
        self.register_buffer("gain", torch.ones(4) * 2, persistent=False)

    def forward(self, x):
        return self.head(self.frozen(x) * self.gain)


@pytest.mark.parametrize(
    "overrides",
    [
        {"model": {"name": "mlp", "hidden": [40, 40]}},
        {"model": "linear", "strategy": "scaffold", "runtime.vectorize": False},
        {"model": Fixed, "runtime.vectorize": False},
    ],
    ids=["low rank", "state", "frozen"],
)
def test_a_device_gives_the_cpus_model(on_device, overrides, caplog):
    scenario = sites(*RAGGED) | {"rounds": 2, "train": {"batch_size": 4}, "data.test": 0} | overrides
    assert build(**scenario).settings.runtime.device == "lazy"
    here, there = run(**scenario, **{"runtime.device": "cpu"}), run(**scenario)
    torch.testing.assert_close(there.weights, here.weights)
    assert not caplog.messages


@pytest.mark.parametrize(
    "vectorize", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["batched", "one at a time"]
)
@pytest.mark.parametrize(
    "strategy",
    [
        *("feddyn", "moon", "fedrep", "ditto", "ifca", "heterofl", "gradient-tracking", "fed-xai"),
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("apfl", "fedala", "fedbabu", "fedrod", "fedlc", "fedsam", "mime")
        ),
    ],
)
def test_a_baselines_client_uses_the_device(on_device, strategy, vectorize, caplog):
    scenario = sites(4, 4, 4) | {"rounds": 2, "strategy": strategy, "runtime.vectorize": vectorize}
    scenario |= {"model": "linear" if strategy == "fed-xai" else {"name": "mlp", "hidden": [4]}}
    assert build(**scenario).settings.runtime.device == "lazy"
    here, there = run(**scenario, **{"runtime.device": "cpu"}), run(**scenario)
    torch.testing.assert_close(there.weights, here.weights)
    assert there.history["train_loss"].tolist() == pytest.approx(here.history["train_loss"].tolist(), abs=1e-5)
    assert not caplog.messages


def test_training_that_stays_on_the_cpu_says_so(on_device, caplog):
    build(**sites(*RAGGED), privacy={"level": "example", "noise": 1.0, "clip": 1.0}, runtime={"vectorize": False})
    assert "Training on the CPU and only evaluating on lazy, because DP-SGD" in caplog.text


@pytest.mark.parametrize(
    "overrides",
    [
        {"model": {"name": "mlp", "hidden": [40, 40]}, "train.momentum": 0.9, "train.clip_norm": 0.5},
        # Only padded batches, since the lazy device's own BatchNorm leaves the statistics as they were.
        {"model": {"name": "mlp", "norm": "batch"}, "strategy": "fedprox", "train.batch_size": 8},
        {"model": "mlp", "train.optimizer": "adam", "data.augment": True},
        {"model": "mlp", "privacy": {"level": "example", "noise": 1.0, "clip": 1.0, "accountant": "rdp"}},
        {"model": lambda: nn.Sequential(nn.Flatten(), nn.Linear(16, 4), nn.Dropout(), nn.Linear(4, 3))},
    ],
    ids=["momentum", "batch norm", "adam", "dp-sgd", "dropout"],
)
def test_the_recipes_give_the_cpus_model_on_a_device(on_device, overrides, caplog):
    scenario = sites(4, 7, shape=(1, 4, 4)) | {"rounds": 1, "train": {"batch_size": 4}, "data.test": 0} | overrides
    torch.testing.assert_close(run(**scenario).weights, run(**scenario, **{"runtime.device": "cpu"}).weights)
    assert not caplog.messages


@pytest.mark.parametrize("vectorize", [True, False])
@pytest.mark.parametrize("room", [1e9, 0])
def test_the_rows_go_to_the_device_once_if_they_fit(on_device, vectorize, room, monkeypatch):
    sizes, converted = [], Rows.converted
    monkeypatch.setattr(
        Rows, "converted", lambda rows, how: sizes.append(rows.y.is_cpu and len(rows)) or converted(rows, how)
    )
    monkeypatch.setattr(accelerator, "free_bytes", lambda device: room)
    finished = run(**sites(5, 6), **{"data.test": 0, "runtime.vectorize": vectorize}, rounds=3)
    crossed = list(filter(None, sizes))
    assert crossed == [finished.clients["train_rows"].sum()] if room else len(crossed) >= 3


class Counting(fedsim.Client):
    def reply(self, trained, instruction, state):
        state["total"] = state.get("total", 0) + trained.weights["head.bias"]
        return {"weights": trained.weights}


class AtHome(Counting):
    def reply(self, trained, instruction, state):
        return super().reply(trained, instruction, state) | {
            "weights": trained.weights | {"head.bias": trained.weights["head.bias"] + torch.ones(3)}
        }


class Shrinking(fedsim.Client):
    """Its steps write into the state, both in place and by assignment."""

    is_portable = True

    def after_each_step(self, weights, instruction, state):
        state["steps"] = state.get("steps", 0) + 1
        state.setdefault("total", torch.zeros_like(weights["head.bias"])).add_(weights["head.bias"])
        weights["head.bias"].sub_(state["total"] / (10 * state["steps"]))


ALONE = {"runtime.vectorize": False}
KEPT_MOMENTUM = ALONE | {"train.keep_optimizer": True, "train.momentum": 0.9}


@pytest.mark.parametrize(
    ("overrides", "device"),
    [
        ({"strategy": "scaffold"}, "lazy"),
        ({"strategy": "ditto"}, "lazy"),
        ({"client": Counting}, "lazy"),
        ({"client": AtHome}, "cpu"),
        ({"client": AtHome} | ALONE, "cpu"),
        ({"client": Shrinking} | ALONE, "lazy"),
        ({"client": Shrinking} | KEPT_MOMENTUM | {"compression": "top-k"}, "cpu"),
        (KEPT_MOMENTUM, "lazy"),
    ],
    ids=range(8),
)
def test_states_stay_on_the_device_and_are_stored_from_there(on_device, overrides, device, monkeypatch, caplog):
    def watch(self, states):
        found.update(tensor.device.type for state in states.values() for tensor in state.tensors)
        propose(self, states)

    scenario = sites(4, 4, 4) | {"rounds": 3, "model": "linear"} | overrides
    expected, found, propose = run(**scenario, **{"runtime.device": "cpu"}), set(), ClientStates.propose
    monkeypatch.setattr(ClientStates, "propose", watch)
    for memory in (500, 0):  # without any, each state goes through the checkpoint
        torch.testing.assert_close(run(**scenario, **{"runtime.state_memory_mb": memory}).weights, expected.weights)
    assert found == {device}
    assert not caplog.messages


def test_states_that_do_not_fit_the_device_go_to_the_cpu(on_device, monkeypatch):
    def watch(self, states):
        found.extend(state.tensors[0].device.type for state in states.values())
        propose(self, states)

    scenario = sites(4, 4, 4) | ALONE | {"rounds": 2, "model": "linear", "client": Counting}
    expected, found, propose = run(**scenario, **{"runtime.device": "cpu"}), [], ClientStates.propose
    monkeypatch.setattr(ClientStates, "propose", watch)
    monkeypatch.setattr(accelerator, "free_bytes", lambda device: 4 * Snapshot.of({"total": torch.ones(3)}).nbytes)
    torch.testing.assert_close(run(**scenario).weights, expected.weights)
    assert found == ["lazy", "cpu", "cpu"] * 2


def test_a_kept_adam_goes_on_where_it_was_on_a_device(on_device):
    scenario = sites(4, 4) | ALONE | {"rounds": 3, "strategy": "fedrep"}
    scenario |= {"model": {"name": "mlp", "hidden": [4]}, "train": {"optimizer": "adam", "keep_optimizer": True}}
    torch.testing.assert_close(run(**scenario).weights, run(**scenario, **{"runtime.device": "cpu"}).weights)


@pytest.mark.parametrize("vectorize", [True, False])
def test_only_the_sum_over_all_the_chunks_leaves_the_device(on_device, vectorize, monkeypatch):
    added, leaving, add, on_cpu = set(), [], PartialAggregate.add, PartialAggregate.on_cpu

    def devices(replies):
        return {tensor.device.type for tensor in replies.sums.get("weights", {}).values()}

    monkeypatch.setattr(PartialAggregate, "add", lambda total, more: added.update(devices(more)) or add(total, more))
    monkeypatch.setattr(PartialAggregate, "on_cpu", lambda total: leaving.extend(devices(total)) or on_cpu(total))
    scenario = sites(*RAGGED) | {"rounds": 2, "model": "linear", "runtime.chunk": 2, "runtime.vectorize": vectorize}
    weights = run(**scenario).weights
    assert (added, leaving) == ({"lazy"}, ["lazy"] * 2)
    torch.testing.assert_close(weights, run(**scenario, **{"runtime.device": "cpu"}).weights)


@pytest.mark.parametrize("overrides", [{"strategy": "cyclic"}, {"strategy": "median"}], ids=["relay", "each"])
def test_whatever_reads_the_chunks_gets_them_on_the_cpu(on_device, overrides):
    scenario = sites(4, 4, 4, 4) | ALONE | {"rounds": 1, "model": "linear"} | overrides
    torch.testing.assert_close(run(**scenario).weights, run(**scenario, **{"runtime.device": "cpu"}).weights)


def test_auto_gives_each_gpu_a_worker(on_device, monkeypatch):
    """The lazy device has only one index, so each worker's name for it is noted and dropped."""
    given = []
    for module in ("plan", "local"):
        monkeypatch.setattr(
            f"fedsim.runtimes.{module}.devices_of", lambda name: ["0", "1", "2"] if name == "lazy" else [name]
        )
    monkeypatch.setattr(Model, "move_to", lambda model, device: given.append(device))
    scenario = sites(*[4] * 7) | {"rounds": 1}
    plan = build(**scenario).plan
    assert (plan.chunk, plan.workers) == (3, 3)
    assert build(**scenario, **{"runtime.device": "cuda"}).plan.workers == 1
    monkeypatch.setattr(LocalRuntime, "_side_by_side", lambda *given: iter(()))  # the lazy device is not thread-safe
    run(**scenario)
    assert given == ["0", "1", "2"]


def test_a_gpu_is_named_by_its_number(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert accelerator.choose_device(RuntimeSettings(device="cuda:1")) == "cuda:1"
    assert accelerator.devices_of("cuda") == ["cuda:0", "cuda:1"] and accelerator.devices_of("cuda:1") == ["cuda:1"]
    with pytest.raises(fedsim.InputError, match="finds only cuda:0, cuda:1 here"):
        accelerator.choose_device(RuntimeSettings(device="cuda:2"))
    with pytest.raises(fedsim.InputError, match="Ray gives each worker a GPU"):
        accelerator.choose_device(RuntimeSettings(device="cuda:1", name="ray"))


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "cpu:0"])
def test_another_name_is_refused_with_the_choices(name):
    assert f"runtime.device: '{name}' is no device. Use auto, cpu" in refusal(**{"runtime.device": name})


def test_nothing_is_said_of_devices_on_a_machine_with_none(monkeypatch, caplog):
    monkeypatch.setattr("fedsim.models.build.choose_device", lambda runtime: "cpu")
    build(**sites(*RAGGED), client=type("Fixed", (fedsim.Client,), {"is_portable": False}))
    assert not caplog.messages


def test_auto_keeps_code_that_may_not_travel_on_the_cpu(on_device, caplog):
    class Constant(nn.Linear):
        def forward(self, x):
            return super().forward(x) + torch.ones(3)

    class OwnLoss(fedsim.Client):
        def loss(self, weights, batch, instruction, state):
            return super().loss(weights, batch, instruction, state)

    assert build(**sites(*RAGGED), client=OwnLoss).settings.runtime.device == "cpu"
    assert "Using the CPU and not lazy, because OwnLoss has its own `loss` and is not marked" in caplog.text
    assert build(**sites(*RAGGED), model=lambda: Constant(5, 3)).settings.runtime.device == "cpu"
    assert "Using the CPU, because" in caplog.text
    assert "cannot use cuda" in refusal(**sites(*RAGGED), model=lambda: Constant(5, 3), **{"runtime.device": "cuda"})


@pytest.mark.parametrize(
    ("cuda", "mps", "precision", "chosen"),
    [(1, 1, "float32", "cuda"), (0, 1, "float32", "mps"), (0, 1, "float64", "cpu"), (0, 0, "float32", "cpu")],
)
def test_auto_takes_what_is_present(monkeypatch, cuda, mps, precision, chosen):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cuda))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: bool(mps))
    assert accelerator.choose_device(RuntimeSettings(precision=precision)) == chosen


def test_a_device_that_is_absent_is_refused(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert "finds no MPS device" in refusal(**{"runtime.device": "mps"})


@pytest.mark.parametrize("overrides", [{"model": "mlp"}, {"model": Fixed}, {"runtime.vectorize": False}], ids=range(3))
def test_bfloat16_rounds_the_products_and_keeps_the_weights(overrides, caplog):
    scenario = sites(*RAGGED) | {"rounds": 2, "train": {"batch_size": 4}} | overrides
    exact, rounded = run(**scenario), run(**scenario, **{"runtime.autocast": "bfloat16"})
    assert exact.model_sha256 != rounded.model_sha256
    torch.testing.assert_close(rounded.weights, exact.weights, rtol=0, atol=0.01)
    assert not caplog.messages


def test_chunks_are_halved_until_they_fit(monkeypatch, caplog):
    scenario = sites(*[4] * 7) | {"rounds": 2, "runtime.precision": "float64"}
    whole, tried, train_chunk = run(**scenario), [], ClientWorker._train_together

    def at_most_two(worker, request, views, *rest):
        tried.append(len(views))
        if len(views) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return train_chunk(worker, request, views, *rest)

    monkeypatch.setattr(ClientWorker, "_train_together", at_most_two)
    torch.testing.assert_close(run(**scenario).weights, whole.weights, rtol=0, atol=1e-12)
    assert tried == [7, 4, 2, 2, 2, 1, 2, 2, 2, 1]
    assert ["ran out of memory" in message for message in caplog.messages] == [True, True]
