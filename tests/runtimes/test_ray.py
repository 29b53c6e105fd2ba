"""The `ray` runtime on a pretended cluster. test_ray_processes.py has the real one."""

import importlib
import socket
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fedsim
from fedsim import Callback, Client, InputError, Round, RunError
from fedsim.core.round import Op, Request
from fedsim.runtimes import arrays
from fedsim.runtimes.division import Division
from fedsim.runtimes.ray import user_modules
from fedsim.runtimes.ray.actor_pool import count_workers
from fedsim.runtimes.ray.cluster import Demand
from fedsim.scenario.user_code import load_file
from fedsim.strategies import REGISTRY

from pretend_ray import Stored, cluster  # noqa: F401
from support import RECIPE, compare, refusal, run, write
from tiny_models import conformance_overrides, lora_scenario

pytestmark = pytest.mark.usefixtures("cluster")
SKEWED = {"partition": {"name": "dirichlet", "clients": 9}, "clients_per_round": 7, "rounds": 2, "runtime.chunk": 2}


@pytest.fixture
def pretended(request):
    return request.getfixturevalue("cluster")


def with_dropout(inputs, outputs):
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.3), nn.Linear(inputs, outputs))


def assert_same(one, other):
    assert (one.model_sha256, one.metrics) == (other.model_sha256, other.metrics)
    assert one.history.drop(columns="seconds").equals(other.history.drop(columns="seconds"))


VARIANTS = {
    "cnn": {"model": "cnn"},
    "state": {"strategy": "scaffold", "model": "mlp"},
    "rows set aside": {
        "strategy": {"name": "feddf", "batches": 2},
        "data.server": 0.1,
        "evaluate.unseen": 0.2,
        "train": RECIPE,
    },
    "personal": {"strategy": "fedper", "model": "mlp"},
    "each": {"strategy": "median"},
    "dropout": {"model": with_dropout},
    "plain": {"runtime.vectorize": False},
    "queries": {"selection": "power-of-choice"},
    "compression": {"compression": "top-k"},
    "secure sum": {"privacy": {"secure_sum": True}},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_ray_gives_the_local_result(variant, pretended):
    scenario = SKEWED | VARIANTS[variant]
    assert_same(run(**scenario, runtime="ray"), run(**scenario))
    assert len({call.actor for call in pretended.work()}) == 3


@pytest.mark.parametrize("variant", ["state", "secure sum"])
def test_the_chunks_of_a_dead_worker_are_done_again(variant, pretended, caplog):
    pretended.kills = lambda call: call in pretended.work()[2::7]
    scenario = SKEWED | VARIANTS[variant]
    assert_same(run(**scenario, runtime="ray"), run(**scenario))
    assert len(pretended.started) > 4
    assert "A Ray worker is lost" in caplog.text


def test_a_chunk_that_kills_every_worker_ends_the_run_which_then_resumes_here(pretended):
    pretended.kills = lambda call: call.method == "work" and call.arguments[0].get().blank.round.number == 2
    with pytest.raises(RunError, match=r"round 2: the chunk with client .* 3 Ray workers in turn died on it"):
        run("out", strategy="scaffold", runtime="ray")
    assert (len(pretended.started), fedsim.load("out").rounds) == (4, 1)
    assert set(pretended.dead) == set(pretended.started)
    assert_same(run("out", resume=True, strategy="scaffold"), run(strategy="scaffold"))


def test_the_idle_workers_of_a_lost_node_use_up_no_attempts(pretended):
    pretended.resources = [{"CPU": 5}]
    pretended.kills = lambda call: call in pretended.work()[1:2] and not pretended.dead.extend(pretended.started)
    assert_same(run(runtime={"name": "ray", "workers": 5}), run())


def test_a_worker_that_cannot_start_is_given_up(pretended):
    pretended.kills = lambda call: call.method == "start"
    with pytest.raises(RunError, match="could not start in 3 attempts"):
        run(runtime="ray")


def test_the_wait_for_a_worker_ends(pretended):
    pretended.first_of = lambda calls, seconds: None
    with pytest.raises(RunError, match=r"no Ray worker with 1 CPU was ready within runtime\.timeout, 5 s"):
        run(runtime={"name": "ray", "timeout": 5})


def test_a_local_run_resumes_on_ray_with_the_clusters_workers(pretended):
    run("out", **SKEWED, strategy="scaffold")
    longer = SKEWED | {"strategy": "scaffold", "rounds": 3}
    with pytest.raises(InputError, match=r"runtime\.chunk was 2 and is now 3"):
        run("out", resume=True, **longer, runtime={"name": "ray", "chunk": 3})
    with pytest.raises(InputError, match=r"runtime\.name was 'local' and is now 'flower'"):
        run("out", resume=True, **longer, runtime="flower")
    assert_same(run("out", resume=True, **longer, runtime="ray"), run(**longer))
    assert len(pretended.started) == 3


def test_the_rows_travel_once_and_the_weights_once_a_round(pretended):
    weights = 4 * (64 * 256 + 256 + 256 * 10 + 10)
    run(**SKEWED, model={"name": "mlp", "hidden": [256]}, runtime="ray")
    rows, rest, _, *exchanges = map(len, pretended.puts[:5])
    assert rows > 1797 * 64 * 4 > 2 * rest
    assert [stored.get().blank.round.number for stored in pretended.puts[3:5]] == [1, 2]
    assert all(weights < size < 1.1 * weights for size in exchanges)
    assert max(sum(map(len, call.arguments[1:])) for call in pretended.work()) < 1000


@pytest.mark.parametrize("order", "CF")
def test_mapped_rows_travel_once_as_the_file_has_them(order, pretended, monkeypatch):
    monkeypatch.setattr("fedsim.data.mapping.LARGE", 800)
    np.save("x.npy", np.random.default_rng(0).integers(256, size=(200, 1, 30, 30), dtype=np.uint8).copy(order))
    np.save("y.npy", np.arange(200) % 3)
    assert_same(run(data="x.npy", rounds=1, runtime="ray"), run(data="x.npy", rounds=1))
    rows, rest = map(len, pretended.puts[:2])
    assert (rows // 10_000, rest < 100_000) == (18, True)


def test_what_clients_share_is_shared_again_at_the_worker():
    shared, own, weights = torch.ones(9), torch.zeros(9), {"w": torch.ones(3)}
    pair = {"shared": shared, "own": own}
    instructions = {"a": {"x": pair, "weights": weights}, "b": {"x": pair}, "c": {"x": {"shared": shared}, "n": [1]}}
    division = Division(Request(Op.TRAIN, Round(1, weights, "abc", 3), instructions, {}), ["ab", "c"])
    assert [id(value) for value in division.common.values] == [id(weights), id(weights["w"]), id(shared)]
    common = Stored.of(division.common).get()
    first, second = (common.request_with(Stored.of(division.instructions_of(c)).get()) for c in ("ab", "c"))
    assert first.instructions["a"]["x"] is first.instructions["b"]["x"]
    assert first.instructions["a"]["weights"] is first.round.weights
    assert first.instructions["a"]["x"]["shared"] is second.instructions["c"]["x"]["shared"]
    torch.testing.assert_close(first.instructions | second.instructions, instructions)


@given(
    st.lists(st.integers(0, 3), max_size=4).flatmap(lambda s: st.tuples(st.just(s), st.permutations(range(len(s))))),
    st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool]),
)
def test_a_tensor_arrives_with_its_values_and_strides(shape_and_order, dtype):
    shape, order = shape_and_order
    tensor = torch.arange(2 * int(np.prod(shape))).reshape(2, *shape).to(dtype)[1].permute(order)
    for arrived in (Stored.of(tensor).get(), arrays.opened(arrays.layout_of(tensor), is_shared=True)):
        torch.testing.assert_close(arrived, tensor, rtol=0, atol=0, check_stride=True)


def test_a_view_travels_without_its_storage_and_all_can_be_written_to():
    stack = torch.arange(100_000.0).view(1000, 100)
    sent = Stored.of([stack[7], stack[:9, 3], np.arange(5000), nn.Parameter(torch.ones(2))])
    row, column, array, parameter = sent.get()
    array += 1
    assert len(sent) < 43_000
    assert (row[0], column[2], array[-1], parameter.requires_grad) == (700, 203, 5000, True)


@pytest.mark.parametrize(
    ("demand", "wanted", "useful", "count"),
    [
        (Demand(1, False), "auto", 99, 11),
        (Demand(2, False), "auto", 99, 5),  # 8 // 2 + 3 // 2
        (Demand(2, False), "auto", 3, 3),
        (Demand(2, True), "auto", 99, 2),  # one GPU on the first node; CPUs for one on the second
        (Demand(2, False), 20, 3, 20),
    ],
)
def test_auto_workers_fit_the_nodes(demand, wanted, useful, count, pretended):
    pretended.resources = [{"CPU": 8, "GPU": 1}, {"CPU": 3, "GPU": 4}, {}]
    assert count_workers(pretended, demand, wanted, useful) == count


def test_a_worker_that_fits_no_node_is_refused():
    with pytest.raises(RunError, match=r"has 3 CPUs for a worker\. Lower runtime\.threads"):
        run(runtime={"name": "ray", "threads": 3})


def test_bad_settings_are_refused_before_there_is_a_folder(monkeypatch):
    assert "local joins no cluster" in refusal(runtime={"address": "head:6379"})
    for address in ("ray://head:10001", "head", "head:99999", ""):
        assert "Write HOST:PORT" in refusal(runtime={"name": "ray", "address": address})
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        runtime = {"name": "ray", "address": f"127.0.0.1:{silent.getsockname()[1]}"}
        with pytest.raises(InputError, match=r"runtime\.address: nothing answers at 127"):
            run("out", runtime=runtime)
        with pytest.raises(InputError, match="nothing answers"):
            compare({"fedavg": {}}, overrides={"runtime": runtime})
    assert not Path("out").exists()
    assert fedsim.run({"data": "wine", "rounds": 1, "runtime": runtime}, overrides=["runtime=local"]).rounds == 1
    monkeypatch.setattr("fedsim.runtimes.ray.cluster.find_spec", lambda name: None)
    assert "pip install '.[ray]'" in refusal(runtime="ray")


def test_a_client_that_cannot_travel_is_named():
    class Locked(Client):
        def setup(self):
            self.lock = threading.Lock()

    with pytest.raises(RunError, match=r"cannot be sent to Ray's workers: TypeError: .*lock"):
        run(client=Locked, runtime="ray")


@pytest.mark.slow
def test_the_users_files_are_imported_where_there_is_no_copy(monkeypatch, tmp_path):
    monkeypatch.undo()
    folder = tmp_path
    for name in ("path", "meta_path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    write(folder / "wave.py", "raise SystemExit")
    write(folder / "own_tools/deep.py", "from .deeper import VALUE")
    write(folder / "own_tools/deeper.py", "VALUE = 7")
    main = write(folder / "main.py", "def late():\n import wave, own_tools.deep\n return own_tools.deep.VALUE")
    name = load_file(main).__name__
    modules = {key: sent for key, sent in user_modules.gather().items() if sent[0].startswith(str(folder))}
    assert modules.keys() == {name, "own_tools.deep", "own_tools.deeper"}
    del sys.modules[name]
    sys.path.remove(str(folder))
    user_modules.install(modules)
    assert importlib.import_module(name).late() == 7


ARMS = {"fedavg": {}, "scaffold": {"strategy": "scaffold"}}


def hashes(folder):
    return {path.parent.relative_to(folder): fedsim.load(path.parent).model_sha256 for path in summaries(folder)}


def summaries(folder):
    return sorted(Path(folder).rglob("summary.json"))


def test_cells_run_whole_on_the_workers(pretended):
    heard = []

    class Listener(Callback):
        def round_ended(self, record):
            heard.append(record["round"])

        def ended(self, status, metrics):
            heard.append(status)

    pretended.kills = lambda call: call is pretended.work()[1] if len(pretended.work()) > 1 else False
    scenario = {"rounds": 2, "data": "wine", "compare": {"arms": ARMS, "seeds": [0, 1]}}
    assert not fedsim.compare(scenario, "ray", overrides=["runtime=ray"], callbacks=[Listener()]).failures
    fedsim.compare(scenario, "local")
    assert hashes("ray") == hashes("local")
    assert (len(hashes("ray")), len(pretended.work()), len(pretended.started)) == (4, 5, 4)
    assert len(pretended.puts) == 1 + 2 + 4  # the code, each seed's rows, each cell
    assert heard == [1, 2, "finished"] * 4


@pytest.mark.slow
def test_a_search_prunes_and_chooses_as_it_does_locally():
    search = {"budget": 5, "space": {"train.lr": {"low": 0.001, "high": 1, "log": True}}}
    ray, local = (
        compare(ARMS, name, seeds=[0], search=search, overrides={"runtime": name, "rounds": 4}).search
        for name in ("ray", "local")
    )
    assert ray.equals(local) and "pruned" in set(ray["status"])


def test_interrupted_cells_come_home_and_resume(pretended):
    first_of = pretended.first_of

    def interrupting(calls, seconds):
        if [call.method for call in calls] == ["work"] * 2 and seconds is None:
            raise KeyboardInterrupt
        return first_of(calls, seconds)

    pretended.first_of, pretended.resources = interrupting, [{"CPU": 2}]
    with pytest.raises(KeyboardInterrupt):
        compare(ARMS, seeds=[0], overrides={"runtime": "ray"})
    stopped = [fedsim.load(path.parent) for path in summaries("out")]
    assert [(cell.status, cell.rounds) for cell in stopped] == [("interrupted", 1)] * 2
    pretended.first_of = first_of
    compare(ARMS, seeds=[0], overrides={"runtime": "ray"}, resume=True)
    compare(ARMS, "local", seeds=[0])
    assert hashes("out") == hashes("local")


def test_a_failed_cell_is_named_and_the_others_go_on(pretended):
    pretended.kills = lambda call: call.method == "work" and "deadly" in call.arguments[2].get()
    arms = {"good": {}, "deadly": {}, "diverging": {"train.lr": 1e39}, "here": {"runtime": "local"}}
    deadly, diverging = sorted(compare(arms, seeds=[0], overrides={"runtime": "ray"}).failures.values())
    assert "3 Ray workers in turn died" in deadly
    assert "every reply is bad" in diverging
    assert [fedsim.load(path.parent).status for path in summaries("out")] == ["failed", "finished", "finished"]


@pytest.mark.slow
@pytest.mark.parametrize("name", REGISTRY)
def test_every_strategy_gives_the_local_result_by_chunks_and_as_a_cell(name):
    scenario = {"rounds": 2, "data": "wine", "partition": {"clients": 8}, "strategy": name, "runtime": {"chunk": 3}}
    overrides = conformance_overrides(name)
    local = fedsim.run(scenario, overrides=overrides)
    assert_same(fedsim.run(scenario, overrides=overrides | {"runtime.name": "ray"}), local)
    fedsim.compare(scenario, "cells", overrides=overrides | {"runtime.name": "ray", "compare.seeds": [0, 1]})
    assert_same(fedsim.load(summaries("cells")[0].parent), local)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"privacy": {"level": "example", "noise": 1.0, "clip": 1.0}},
        {"privacy": {"level": "client", "noise": 1.0, "clip": 1.0, "secure_sum": True}, "clients_per_round": 9},
        {"attack": {"name": "label-flip", "share": 0.3}},
        {"strategy": "fedbuff"},
        {"strategy": "centralized"},
    ],
)
def test_the_options_give_the_local_result(options):
    scenario = SKEWED | options
    assert_same(run(**scenario, runtime="ray"), run(**scenario))


@pytest.mark.slow
def test_a_pretrained_model_gives_the_local_result():
    scenario = lora_scenario(strategy="fedavg-lora", runtime={"chunk": 1})
    assert_same(fedsim.run(scenario, overrides=["runtime=ray"]), fedsim.run(scenario))
