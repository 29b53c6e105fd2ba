"""A client's hooks inside a step, and a trainer, a model and a task of the user's own."""

import pytest
import torch

import fedsim

from support import build, refusal, run, sites

ONE_STEP = {"rounds": 1, "train": {"batch_size": "full", "lr": 0.5}, "runtime.precision": "float64"}


def test_the_step_follows_the_adjusted_gradients(caplog):
    class Constant(fedsim.Client):
        def adjust_gradients(self, gradients, weights, batch, instruction, state):
            return {name: torch.full_like(gradient, len(batch)) for name, gradient in gradients.items()}

    scenario = sites(2, 6) | ONE_STEP | {"evaluate.divergence": "record"}
    start = build(**scenario).initial_weights()
    # The mean update is -0.5 (2 * 2 + 6 * 6) / 8.
    torch.testing.assert_close(run(**scenario, client=Constant).weights, {name: w - 2.5 for name, w in start.items()})
    assert "because Constant has its own `adjust_gradients`" in caplog.text


class Projected(fedsim.Client):
    def after_each_step(self, weights, instruction, state):
        state["steps"] = state.get("steps", 0) + 1
        for tensor in weights.values():
            tensor.clamp_(-0.01, 0.01)

    def measure(self, instruction, state, data):
        return {"steps": state["steps"]}


@pytest.mark.parametrize("privacy", [None, {"level": "example", "noise": 1, "accountant": "rdp"}], ids=str)
def test_a_hook_follows_each_step(privacy):
    finished = run(**sites(4, 4), client=Projected, rounds=1, train={"batch_size": 2, "epochs": 3}, privacy=privacy)
    assert finished.metrics["steps"] == 6
    assert max(tensor.abs().max() for tensor in finished.weights.values()) <= 0.0100001


def test_dp_sgd_refuses_a_hook_that_is_given_the_batch():
    adjusting = type("Adjusting", (fedsim.Client,), {"adjust_gradients": lambda self, gradients, *rest: gradients})
    assert "has its own `adjust_gradients`" in refusal(client=adjusting, privacy={"level": "example", "noise": 1})


@pytest.mark.parametrize("vectorize", [True, False])
def test_a_client_chooses_its_number_of_steps(vectorize):
    brief = type("Brief", (fedsim.Client,), {"local_steps": lambda self, instruction, data: 2})
    runtime = {"runtime.vectorize": vectorize}
    assert run(client=brief, **runtime).model_sha256 == run(**runtime, **{"train.steps": 2}).model_sha256


def test_features_are_the_inputs_of_the_last_layer():
    model = build(**sites(3), model={"name": "mlp", "hidden": [4]}).client.model
    weights, x = model.initial_weights(), torch.randn(2, 5)
    outputs, features = model.features(weights, x)
    assert features.shape == (2, 4)
    torch.testing.assert_close(outputs, features @ weights["head.weight"].T + weights["head.bias"])


class Zeroing(fedsim.Trainer):
    def train(self, client, jobs):
        for job in jobs:
            yield fedsim.Trained({name: 0 * tensor for name, tensor in job.start.items()}, 1, 0.0, 0.25, job.data)


class OwnTrainer(fedsim.Client):
    local_trainer = Zeroing()


def test_a_client_brings_its_own_trainer():
    finished = run(client=OwnTrainer, rounds=1)
    assert finished.history["train_loss"].tolist() == [0.25]
    assert max(tensor.abs().max() for tensor in finished.weights.values()) < 1e-7


def test_dp_sgd_refuses_another_trainer():
    assert "has its own `local_trainer`" in refusal(client=OwnTrainer, privacy={"level": "example", "noise": 1})


class Linear(fedsim.Model):
    output = "matrices"

    def __init__(self, inputs: int, outputs: int):
        self.shape = outputs, inputs

    def init(self):
        return {"matrix": torch.zeros(self.shape)}

    def apply(self, weights, x):
        return x @ weights["matrix"].T

    def save(self, weights, folder):
        folder.mkdir(parents=True)
        (folder / "matrix.txt").write_text(str(weights["matrix"].shape))


def pooled_step(federation, loss):
    rows, matrix = federation.partition.dataset.train, torch.zeros(3, 5, dtype=torch.float64, requires_grad=True)
    return -0.5 * torch.autograd.grad(loss(rows.x @ matrix.T, rows.y).mean(), matrix)[0]


@pytest.mark.parametrize("vectorize", [True, False])
def test_a_model_without_a_module_trains_by_gradient_descent_and_saves_itself(vectorize, caplog):
    scenario = sites(2, 6) | ONE_STEP | {"model": Linear, "runtime.vectorize": vectorize}
    finished = run(**scenario)
    expected = pooled_step(build(**scenario), torch.nn.functional.cross_entropy)
    torch.testing.assert_close(finished.weights["matrix"], expected)
    assert (finished.path / "matrices/global/matrix.txt").read_text() == "torch.Size([3, 5])"
    assert not caplog.messages


class FirstOutput(fedsim.SummedTask):
    outputs, main_metric = 3, "loss"

    def criterion(self, outputs, targets):
        return (outputs[:, 0] - targets).square()

    def loss(self, model, batch):
        return 2 * super().loss(model, batch)

    def no_statistics(self):
        return {"sums": torch.zeros(2, dtype=torch.float64)}

    def count(self, outputs, targets, statistics):
        statistics["sums"] += torch.tensor([len(targets), self.criterion(outputs, targets).sum()])

    def metrics_from(self, statistics):
        rows, total = statistics["sums"].tolist()
        return {"loss": total / rows} if rows else {}

    def misfit(self, outputs, x):
        return None

    def predictions(self, outputs):
        return {"first": outputs[:, 0].numpy()}


class Tasked(Linear):
    def apply(self, weights, x):
        return torch.nn.functional.linear(x, weights["matrix"])  # which a batched run records, and could replay

    def make_task(self):
        return FirstOutput()


@pytest.mark.parametrize("vectorize", [True, False])
def test_a_models_own_task_gives_the_loss_on_every_path(vectorize):
    scenario = sites(2, 6) | ONE_STEP | {"model": Tasked, "runtime.vectorize": vectorize}
    expected = pooled_step(build(**scenario), lambda outputs, y: 2 * (outputs[:, 0] - y).square())
    torch.testing.assert_close(run(**scenario).weights["matrix"], expected)


def test_a_model_that_lacks_a_hook_is_told_which():
    assert "a fedsim.Model needs `init`" in refusal(model=type("Empty", (fedsim.Model,), {}))
