import copy
import math
import runpy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fedsim
from fedsim.clients.optimization.shampoo import Constants, Shampoo

from support import ROOT, build, refusal, run, tensor, write

SIDES = pytest.mark.parametrize("side", ["both", "left", "right", 0.1])


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def directions(gradients, **options):
    """U of each step."""
    weights, found = torch.zeros_like(gradients[0]), []
    optimizer = Shampoo([weights], lr=1, **options)
    for weights.grad in gradients:
        optimizer.step()
        found.append(-weights.clone())
        weights.zero_()
    return torch.stack(found)


def assert_close(first, second):
    torch.testing.assert_close(first, second, rtol=1e-8, atol=1e-10)


@SIDES
def test_without_memory_the_step_is_the_polar_factor(side):
    gradient = 3 * torch.eye(5) + normal(5, 5) / 2
    left, values, right = torch.linalg.svd(gradient)
    (step,) = directions([gradient], side=side, momentum=0, beta_2=0, eps=0)
    assert_close(step, left @ right)
    assert_close((gradient * step).sum(), values.sum())


@SIDES
def test_one_number_by_hand(side):
    # M = 2, then 1 - 0.5; L = 4, then 3 + 0.25
    steps = directions(tensor(4, -1).view(2, 1, 1), side=side, momentum=0.5, beta_2=0.75, eps=5)
    assert_close(steps.flatten(), tensor(2 / 3, 0.5 / math.sqrt(8.25)))


def test_two_steps_of_a_matrix_against_scipy():
    from scipy.linalg import fractional_matrix_power as power

    first, second = gradients = normal(2, 4, 3)
    left, right = 0.16 * first @ first.T + 0.2 * second @ second.T, 0.16 * first.T @ first + 0.2 * second.T @ second
    roots = [
        torch.from_numpy(power(each + 0.01 * torch.eye(len(each)).double(), -a))
        for each, a in ((left, 0.1), (right, 0.4))
    ]
    assert_close(
        directions(gradients, side=0.1, beta_2=0.8, eps=0.01)[1], roots[0] @ (0.09 * first + 0.1 * second) @ roots[1]
    )


@settings(max_examples=20)
@given(st.integers(0, 99), st.floats(0, 0.5), st.integers(1, 6), st.integers(1, 6), st.sampled_from([0.85, 0.9, 0.94]))
def test_steps_and_weights_stay_bounded(seed, side, rows, columns, beta):
    gradients = (normal(30, rows, columns, seed=seed) + seed % 3) * (normal(30, 1, 1, seed=seed + 1)).exp()
    limit = 0.1 / math.sqrt((1 - beta) * (1 - 0.81 / beta))
    assert torch.linalg.matrix_norm(directions(gradients, side=side, beta_2=beta, eps=1e-6), 2).max() <= limit * (
        1 + 1e-8
    )
    weights = torch.zeros_like(gradients[0])
    optimizer = Shampoo([weights], lr=0.4, weight_decay=2, side=side, beta_2=beta, eps=1e-6)
    for weights.grad in gradients:
        optimizer.step()
        assert torch.linalg.matrix_norm(weights, 2) <= limit / 2 * (1 + 1e-8)


@pytest.mark.parametrize("side", [0, 0.1, 0.25, 0.5])
def test_rotating_or_transposing_the_gradients_does_so_to_the_steps(side):
    gradients, (left, right) = normal(6, 5, 3), (torch.linalg.qr(normal(size, size, seed=1))[0] for size in (5, 3))
    steps = directions(gradients, side=side, eps=1e-4)
    assert_close(directions(left @ gradients @ right.T, side=side, eps=1e-4), left @ steps @ right.T)
    assert_close(directions(gradients.mT, side=0.5 - side, eps=1e-4), steps.mT)


@pytest.mark.parametrize("eps", [0, 1e-12])
def test_without_gradients_only_the_decay_acts(eps):
    weights = normal(3, 2)
    optimizer, weights.grad, start = Shampoo([weights], 0.25, 2, eps=eps), torch.zeros_like(weights), weights.clone()
    optimizer.step(), optimizer.step()
    assert torch.equal(weights, start / 4)


@pytest.mark.parametrize("interval", [1, 3])
def test_a_saved_state_goes_on_bit_for_bit_in_float32(interval):
    gradients, weights = normal(7, 4, 3).float(), torch.zeros(4, 3)
    optimizer = Shampoo([weights], interval=interval)
    for weights.grad in gradients[:4]:
        optimizer.step()
    resumed = Shampoo([copied := weights.clone()])
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for weights.grad, copied.grad in zip(gradients[4:], gradients[4:], strict=True):
        optimizer.step(), resumed.step()
    assert torch.equal(weights, copied)
    assert torch.equal(optimizer.state[weights]["left 0"], resumed.state[copied]["left 0"])


def test_old_eigenvectors_get_new_eigenvalues():
    gradients = torch.diag_embed(tensor(2, 0, 1, 3, 0, 1).view(3, 2))  # the second direction is new in step 2
    assert_close(directions(gradients, interval=5), directions(gradients))


def test_a_gradient_that_is_not_finite_is_passed_on():
    assert directions(torch.full((1, 2, 2), math.inf)).isnan().all()


def test_vectors_kernels_and_long_sides():
    gradients = normal(3, 4, 6)
    assert_close(directions(gradients.view(3, 4, 2, 3)).view(3, 4, 6), directions(gradients))
    assert_close(directions(gradients[:1, 0], eps=0)[0], 0.1**0.5 * gradients[0, 0] / gradients[0, 0].norm())
    assert_close(directions(gradients, side="right", max_side=5), directions(gradients, side="left"))
    assert_close(directions(gradients.mT, max_side=5), directions(gradients.mT, side="right"))
    halves = [directions(half, side="left") for half in gradients.split(2, dim=1)]
    assert_close(directions(gradients, max_side=2), torch.cat(halves, dim=1))
    weights = gradients[0]
    optimizer, weights.grad = Shampoo([weights], side="left"), gradients[1]
    optimizer.step()
    assert optimizer.state[weights].keys() == {"step", "mean", "left 0"}


@pytest.mark.parametrize(
    "option", [{"side": "up"}, {"side": 0.6}, {"momentum": 1}, {"lr": -1}, {"interval": 0}], ids=str
)
def test_bad_arguments(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} is"):
        Shampoo([torch.zeros(1)], **option)


def test_the_bound_and_its_settings_by_hand():
    constants = Constants(rows=12, columns=4, smoothness=2, variance=4, gap=2)
    assert constants.bound(256) == pytest.approx(4 * 2 / 4)
    assert constants.tuned_for(100) == pytest.approx(
        {"lr": (0.25 * 2 / 3200) ** 0.5, "momentum": 0.9, "beta_2": 0.9, "eps": 0.25, "weight_decay": 0}
    )


WINE = {"data": "wine", "model": {"name": "mlp", "hidden": [4]}, "runtime": {"precision": "float64"}}
SHAMPOO = {"name": "shampoo", "eps": 1e-4}
AT_THE_SERVER = {"train": {"lr": 1.0, "batch_size": "full"}, "server": SHAMPOO | {"lr": 0.05}}
AT_THE_CLIENT = {"train": {"optimizer": SHAMPOO, "lr": 0.05, "batch_size": "full", "keep_optimizer": True}}


@pytest.mark.parametrize(("mode", "clients"), [(AT_THE_CLIENT, 1), (AT_THE_SERVER, 1), (AT_THE_SERVER, 3)])
def test_a_resumed_federation_equals_centralized_shampoo(mode, clients):
    scenario = WINE | mode | {"partition": {"clients": clients, "size_skew": 1.0}, "client": "shampoo"}
    run("out", **scenario, rounds=2)
    finished, federation = (
        fedsim.run("out/scenario.yaml", "out", resume=True, overrides=["rounds=4"]),
        build(**scenario),
    )
    module, rows, norms = federation.client.model.module, federation.partition.dataset.train, []
    optimizer = Shampoo(module.parameters(), 0.05, eps=1e-4)
    for _ in range(4):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(rows.x), rows.y).backward()
        norms += [torch.linalg.svdvals(torch.atleast_2d(each.grad)).sum().item() for each in module.parameters()]
        optimizer.step()
    assert_close(finished.weights, dict(module.state_dict()))
    assert clients > 1 or finished.metrics["mean_nuclear_norm"] == pytest.approx(sum(norms) / 4)


def test_the_shipped_scenario_federates_and_draws_its_rate():
    finished = fedsim.run("papers/shampoo", overrides=["partition.clients=3", "rounds=11", "model.hidden=[16]"])
    assert finished.metrics["accuracy"] > 0.3 and 0 < finished.metrics["share_of_bound"] < 1.5
    assert finished.details["exhibits"][0]["columns"]["steps"] == [1, 6, 11]


def test_the_rate_at_a_short_horizon():
    metrics = fedsim.run("papers/shampoo-rate", overrides=["data.options.steps=256"]).metrics
    assert metrics["bound"] == pytest.approx(24**0.5 * (0.98 / 256) ** 0.25, rel=0.01)
    assert 0.7 < metrics["share_of_bound"] < 1.5


def test_the_bound_follows_the_shape_of_the_matrix():
    overrides = ["data.options.steps=16", "data.options.entries=180", "model.rows=6"]
    finished = fedsim.run("papers/shampoo-rate", overrides=overrides)
    assert finished.weights["matrix"].shape == (6, 30)
    assert finished.metrics["bound"] == pytest.approx(6 * (0.98 / 16) ** 0.25, rel=0.01)


def test_any_torch_optimizer_serves_at_the_client_and_at_the_server():
    named = run(**WINE, train={"optimizer": {"name": "torch.optim:AdamW", "betas": [0.9, 0.999]}, "weight_decay": 0.01})
    assert_close(named.weights, run(**WINE, train={"optimizer": "adamw"}).weights)
    write("own.py", "import torch\ndef heavy(params, lr=0.5, drag=0.0):\n    return torch.optim.SGD(params, lr, drag)")
    own = run(**WINE, server={"name": "./own.py:heavy", "drag": 0.9})
    assert_close(own.weights, run(**WINE, server={"name": "momentum", "lr": 0.5}).weights)


def test_options_lapse_with_their_optimizer_and_it_brings_its_own_rate():
    scenario = {"data": "wine", "train": {"optimizer": {"name": "shampoo", "side": "left"}}, "rounds": 1}
    assert fedsim.run(scenario).settings["train"]["lr"] == 0.01
    train = fedsim.run(scenario, overrides=["train.optimizer=adamw"]).settings["train"]
    assert (train["optimizer"], train["lr"], train["weight_decay"]) == ("adamw", 0.001, 0.01)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.optimizer": "shampo"}, "Did you mean 'shampoo'"),
        (
            {"train.optimizer": {"name": "shampoo", "sides": "left"}},
            "train.optimizer.sides: shampoo has no such option",
        ),
        ({"train.optimizer": {"name": "shampoo", "side": 2}}, "train.optimizer.side: it is 2"),
        ({"train.optimizer": {"name": "adam", "side": "left"}}, "adam has no such option"),
        ({"train.optimizer": "torch.nn:Linear"}, "is no optimiser"),
        ({"train.optimizer": {"name": "torch.optim:RMSprop", "alpha": -1.0}}, "Invalid alpha"),
        ({"train": {"optimizer": "shampoo", "momentum": 0.5}}, "go under train.optimizer"),
        ({"server": "yogy"}, "Did you mean 'yogi'"),
        ({"server": {"name": "shampoo", "tau": 0.1}}, "server.tau: shampoo has no such option"),
        ({"server": {"name": "adam", "beta2": 0.1}}, "Did you mean 'beta_2'"),
    ],
)
def test_refusals(overrides, message):
    assert message in refusal(**overrides, data="wine")


@pytest.mark.slow
def test_the_rate_holds_and_shampoo_wins_where_it_should():
    benchmark = runpy.run_path(str(ROOT / "benchmarks/shampoo.py"))
    for side in ("both", "left", "right"):
        shares, slope = benchmark["rate"]({"name": "shampoo", "side": side}, seed=0)
        assert max(shares) <= 1.5 and slope <= -0.25
    shampoo, *others = (benchmark["best_loss"](name, seed=0)[0] for name in ("shampoo", "adamw", "sgd"))
    assert 3 * shampoo <= min(others)
