"""Local workers in forked processes: when they are used, and that nothing tells them from working alone."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import fedsim
from fedsim.runtimes.worker import ClientWorker

from support import build, run, sites

pytestmark = pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="workers are threads here")


def dropping():
    return nn.Sequential(nn.Linear(5, 8), nn.Dropout(0.5), nn.ReLU(), nn.Linear(8, 3))


class Loop(fedsim.ModuleClient):
    def fit(self, module, loader, state, data):
        state["rounds"] = state.get("rounds", 0) + 1
        optimizer = torch.optim.SGD(module.parameters(), 0.1 / state["rounds"])
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(module(x), y).backward()
            optimizer.step()
        self.after(data)

    def after(self, data):
        pass


class PureLoop(Loop):
    has_pure_hooks = True


class Pure(fedsim.Client):
    has_pure_hooks = True


def scenario(workers, **more):
    runtime = {"workers": workers, "chunk": 2, "threads": 2}
    return sites(9, 4, 7, 5, 6, 3) | {"model": dropping, "rounds": 3, "runtime": runtime} | more


@pytest.fixture
def trainers(monkeypatch):
    """Gives the process of each chunk that has trained so far. A file reaches across processes."""
    run_chunk, path = ClientWorker.run_chunk, Path("processes").resolve()

    def noting(worker, request, *rest):
        with path.open("a") as file:
            file.write(f"{os.getpid()} " if request.op == "train" else "")
        return run_chunk(worker, request, *rest)

    monkeypatch.setattr(ClientWorker, "run_chunk", noting)
    # Another test may have used torch's lazy device, after which autograd refuses to run in a fork.
    if not (child := os.fork()):
        try:
            torch.ones(1, requires_grad=True).sum().backward()
            os._exit(0)
        finally:
            os._exit(1)
    if os.waitpid(child, 0)[1]:
        pytest.skip("autograd has started its threads in this process")
    return lambda: list(map(int, path.read_text().split()))


DP = {"level": "example", "noise": 0.5, "clip": 1.0, "accountant": "rdp"}


@pytest.mark.parametrize(
    "more",
    [
        {"strategy": "fedprox"},
        {"strategy": "median"},
        {"train.micro_batch": 2, "client": Pure},
        {"privacy": DP},
        {"client": PureLoop},
    ],
    ids=["batched", "read one by one", "sequential with dropout", "DP-SGD", "a loop with state"],
)
def test_processes_do_all_the_training_and_give_the_same_run(trainers, more):
    forked = run(**scenario(2, **more))
    processes = trainers()
    assert (len(processes), len(set(processes)), os.getpid() in processes) == (9, 2, False)
    assert not any(Path(f"/proc/{process}").exists() for process in processes)
    alone = run(**scenario(1, **more))
    assert (forked.model_sha256, forked.metrics) == (alone.model_sha256, alone.metrics)
    assert forked.history.drop(columns="seconds").equals(alone.history.drop(columns="seconds"))


def test_code_that_may_have_side_effects_stays_in_this_process():
    class Watching(fedsim.Client):
        def after_each_step(self, weights, instruction, state):
            pass

    class Penalised(fedsim.Client):
        def penalty(self, weights, instruction, state):
            pass

    class Scored(fedsim.Task):
        def loss(self, model, batch):
            return nn.functional.cross_entropy(model(batch[0]), batch[1])

    class Changed(PureLoop):
        def fit(self, module, loader):
            pass

    assert build(**scenario(2)).plan.may_fork
    for client in (Loop, Watching, Penalised, Changed):
        assert not build(**scenario(2, client=client)).plan.may_fork
    for own in ({"data.transform": lambda example: example}, {"data.task": Scored}, {"train.micro_batch": 2}):
        assert not build(**scenario(2) | own).plan.may_fork
        assert build(**scenario(2, client=Pure) | own).plan.may_fork


def test_what_a_loop_prints_comes_out_once_and_in_order(trainers, capsys):
    class Printing(PureLoop):
        def after(self, data):
            print(data.round, data.client)

    run(**scenario(1, client=Printing))
    alone = capsys.readouterr().out
    run(**scenario(2, client=Printing))
    assert len(alone.splitlines()) == 18
    assert capsys.readouterr().out == alone
    assert len(set(trainers())) == 3


@pytest.mark.parametrize("mishap", ["killed", "raises", "exits"])
def test_a_chunk_that_fails_only_in_a_process_is_done_again(trainers, mishap, caplog):
    parent = os.getpid()

    class Fragile(PureLoop):
        def after(self, data):
            if os.getpid() != parent and (data.round, data.client) == (2, "3"):
                if mishap == "killed":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise KeyboardInterrupt if mishap == "exits" else RuntimeError("not after a fork")

    forked = run(**scenario(2, client=Fragile))
    assert list(forked.history["clients"]) == [6, 6, 6]
    assert parent not in trainers()[:3]
    assert trainers()[-3:] == [parent] * 3
    assert forked.model_sha256 == run(**scenario(1, client=Fragile)).model_sha256
    assert "left out" not in caplog.text
    assert "a worker's process has failed" in caplog.text


def test_a_clients_own_error_leaves_it_out_and_keeps_the_processes(trainers, caplog):
    class Failing(PureLoop):
        def after(self, data):
            if (data.round, data.client) == (2, "3"):
                raise ValueError("no luck")

    assert list(run(**scenario(2, client=Failing)).history["clients"]) == [6, 5, 6]
    assert os.getpid() not in trainers()[-3:]
    assert caplog.text.count("no luck") == 1


def test_a_run_goes_on_where_no_process_can_start(monkeypatch):
    def refusing():
        raise BlockingIOError

    alone, open_files = run(**scenario(1)), len(os.listdir("/proc/self/fd"))
    monkeypatch.setattr(os, "fork", refusing)
    assert run(**scenario(2)).model_sha256 == alone.model_sha256
    assert len(os.listdir("/proc/self/fd")) <= open_files
