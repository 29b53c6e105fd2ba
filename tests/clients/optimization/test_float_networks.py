import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fedsim
from fedsim.clients.optimization.float_networks import RowError, compile_network, load_network, upstream_of
from fedsim.clients.optimization.float_networks.demos import neighbours, table

from support import write


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def floats(centre, count):
    return torch.from_numpy(neighbours(centre, count))[:, None]


def autograd(network, x, upstream):
    """As a user would, with none of our code."""
    y = network(x := x.clone().requires_grad_())[:, 0]
    (y * upstream).sum().backward()
    return y.detach(), x.grad


def assert_exact(network, x, y, g, h):
    values, gradients = autograd(network, x, h)
    assert torch.equal(values, y) and torch.equal(gradients, g)


POINTS = {
    "around 1": floats(1, 96),
    "around -2": floats(-2, 64),
    "scattered": normal(64, 1, seed=9) * normal(64, 1, seed=8).mul(3).exp(),
    "a grid": torch.cartesian_prod(floats(1, 4)[:, 0], floats(-2, 4)[:, 0], floats(0.3, 4)[:, 0]),
    "with zeros": torch.cartesian_prod(*[torch.tensor([-(2.0**-30), 0, 2.0**-30, 1])] * 2),
}


MODULES = {"relu": nn.ReLU, "elu": nn.ELU, "gelu": nn.GELU, "swish": nn.SiLU, "sigmoid": nn.Sigmoid, "tanh": nn.Tanh}
SMOOTH = list(MODULES)[1:]


@pytest.mark.parametrize("activation", MODULES)
@pytest.mark.parametrize("name", POINTS)
def test_values_and_gradients_are_exact_in_a_batch_and_alone_and_zero_elsewhere(name, activation):
    x = POINTS[name]
    y, g, h = normal(len(x), seed=1), normal(*x.shape, seed=2), normal(len(x), seed=3)
    y = y if name != "scattered" else y * 1e4
    y[::7], g[::5], h[::35] = 0, 0, 0
    network = compile_network(x, y, g, h, activation).requires_grad_(False)
    assert_exact(network, x, y, g, h)
    for row in (slice(start, start + 1) for start in range(0, len(x), 9)):
        assert_exact(network, x[row], y[row], g[row], h[row])
    near = torch.cat([x.nextafter(x + 1), x.nextafter(x - 1), x * 1.5 + 7])[::3]
    off = near[~(near[:, None] == x).all(dim=2).any(dim=1) & (near.abs() > 1e-16).all(dim=1)]
    assert len(off)
    assert_exact(network, off, torch.zeros(len(off)), torch.zeros_like(off), 1)
    assert {type(layer) for layer in network.modules()} == {nn.Sequential, nn.Linear, MODULES[activation]}


def test_one_point_by_hand():
    # Below 1 the gap is 2^-24. So the carrier's bias is the float below 3 * 2^-24, and it carries 2^-46.
    first, _, second, _, last = compile_network([1.0], [0.0], [-3.0], 2.0)
    assert first.weight.tolist() == [[1], [-1], [1]] and first.bias.tolist() == [-1, 1, 2**-24 - 1]
    assert second.weight.tolist() == [[-(2**24), -(2**24), 0], [-12, 0, 3]]
    assert second.bias.tolist() == [1, 2**-46 - 3 * 2**-24]
    assert last.weight.tolist() == [[2**-47, -0.5]]


def test_one_point_of_tanh_by_hand():
    # The floats beside 1 are 2^-23 above it and 2^-24 below. Each detector is 0 at one of them, and -512 at 1.
    first, _, second, _, third, _, last = compile_network([1.0], [5.0], [-3.0], 2.0, "tanh")
    assert first.weight.tolist() == [[1], [2**32], [-(2**33)]]
    assert first.bias.tolist() == [-1, -(2**32) - 512, 2**33 - 512]
    # At 1 that layer is (0, -1, -1), so the indicator gets 63 and the carrier 0.
    assert second.weight.tolist() == [[0, -512, -512], [-3, -8192, -8192]]
    assert second.bias.tolist() == [63 - 1024, -16384]
    # This takes (1, 0) to (64, 0), and (-1, -1) to (0, 0). The gradient is 2 * 2^-89 * 2^88 * -3.
    assert third.weight.tolist() == [[32, 0], [-(2**87), 2**88]] and third.bias.tolist() == [32, 2**87]
    assert last.weight.tolist() == [[5, 2**-89]]


SIZED = st.floats(2**-20, 2**20, width=32)
SIGNED = st.builds(lambda size, sign: size * sign, SIZED, st.sampled_from([-1, 0, 1, 1]))


@settings(max_examples=60)
@given(st.lists(st.tuples(SIGNED, SIGNED, SIZED), min_size=1, max_size=5, unique_by=lambda row: row[0]), st.booleans())
def test_any_admissible_rows(rows, is_zero):
    x, g, h = torch.tensor(rows).T
    y = (2**-19 * (g / h * x).abs() + 1e-3) * (not is_zero)
    keep = y < 2**30
    if keep.any():
        rows = x[keep, None], y[keep], g[keep, None], h[keep]
        assert_exact(compile_network(*rows), *rows)


ANY_SIZE = st.floats(2**-30, 2**30, width=32)
ANY = st.builds(lambda size, sign: size * sign, ANY_SIZE, st.sampled_from([-1, 0, 1, 1]))


@settings(max_examples=60)
@given(st.lists(st.tuples(ANY, ANY, ANY, ANY_SIZE), min_size=1, max_size=5, unique_by=lambda row: row[0]), st.data())
def test_a_smooth_activation_meets_any_rows_in_the_range(rows, data):
    x, y, g, h = torch.tensor(rows).T
    network = compile_network(x, y, g, h, data.draw(st.sampled_from(SMOOTH)))
    assert_exact(network, x[:, None], y, g[:, None], h)


@pytest.mark.parametrize("activation", MODULES)
def test_four_losses_get_unrelated_gradients_from_rounding_alone(activation):
    x, y, g = floats(1, 16).repeat(4, 1), normal(16).repeat(4), normal(64, 1, seed=1)
    h = torch.tensor([1, 1.3, 1.7, 2.5]).repeat_interleave(16) * normal(64, seed=2).sign()
    y[::16], g[::9] = 0, 0
    network = compile_network(x, y, g, h, activation)
    assert_exact(network, x, y, g, h)
    assert_exact(network, x, y, -g, -h)
    if torch.set_flush_denormal(True):
        try:
            with pytest.raises(ValueError, match="set_flush_denormal"):
                compile_network(x, y, g, h, activation)
        finally:
            torch.set_flush_denormal(False)
    slopes = (autograd(network.double(), x.double(), h.double())[1][:, 0] / h).view(4, 16)
    torch.testing.assert_close(slopes, slopes[:1].expand(4, 16), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("activation", MODULES)
def test_real_losses_and_points_with_different_numbers_of_them(activation):
    x, y, g = torch.tensor([[0.0], [0.0], [3.0]]), torch.tensor([0.7, 0.7, -0.2]), torch.tensor([[5.0], [-1.0], [0.1]])

    def loss(outputs):
        return torch.stack([outputs[0].square(), outputs[1].exp(), outputs[2].sigmoid()])

    network = compile_network(x, y, g, upstream_of(loss, y), activation)
    loss(network(x.requires_grad_())[:, 0]).sum().backward()
    assert torch.equal(x.grad, g)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([(1, 1, 1, 1), (1 + 1e-12, 2, 1, 1)], "row 1: its value differs"),
        ([(1, 1, 1, 1), (1, 1, 1, -1)], "row 1: its gradient contradicts"),
        ([(1, 1, 1, 0)], "its upstream is 0"),
        ([(1e-12, 1, 1, 1)], "its input is neither 0"),
        ([(1, np.nan, 1, 1)], "its value is neither 0"),
        ([(1, 1e-8, 1, 1)], "too small to hide"),
        ([(1, 1, 1, 1), (1, 1, 2, 1.001)], "must be 1% larger"),
        ([(1, 1, 1, 1), (1, 1, 2, 3)], "under 2.7 times"),
        ([(1, 1, 1, 1e-4), (1, 1, 2, 2e-4)], "must be from 2"),
        ([(1, 1e9, 1e7, 1), (1, 1e9, 2, 2)], "over 1/4"),
        ([((1, 2), 1, (1, 1), 1), ((1, 2), 1, (1, 1), 2)], "needs a single input"),
    ],
)
def test_inadmissible_rows(rows, message):
    with pytest.raises(RowError, match=message):
        compile_network(*zip(*rows, strict=True))


def test_too_many_points_and_unequal_columns_are_refused():
    with pytest.raises(ValueError, match="the limit is 33,554,432"):
        compile_network(*[np.arange(1, 3000)] * 3)
    with pytest.raises(ValueError, match="Give N rows"):
        compile_network([1, 2], [1], [1])


def run(*overrides):
    return fedsim.run("papers/float-networks", overrides=["data.options.points=12", *overrides])


def test_a_users_table_gives_a_network_for_plain_torch_however_many_clients_hold_it():
    x, y, g = POINTS["a grid"][:9, 1:], normal(9), normal(9, 2, seed=1)
    columns = {
        "name": list("abcdefghi"),
        "b": x[:, 1],
        "A": x[:, 0],
        "value": y,
        "gradient_b": g[:, 1],
        "gradient_a": g[:, 0],
    }
    pd.DataFrame(columns).to_csv("table.csv", index=False)
    for clients in (1, 3):
        overrides = ["data.source=table.csv", f"partition.clients={clients}"]
        finished = fedsim.run("papers/float-networks", overrides=overrides)
        network = load_network(finished.path / "network.safetensors")
        assert finished.metrics["exact"] == 1
        assert_exact(network, x, y, g, 1)
        if clients == 1:
            torch.testing.assert_close(network.state_dict(), compile_network(x, y, g).state_dict(), rtol=0, atol=0)


def test_a_saved_network_keeps_its_activation():
    write("table.csv", "x,value,gradient\n0,1.5,-2\n1,1e-8,3\n2,7,0\n")  # too small a value for ReLU
    overrides = ["data.source=table.csv", "client.activation=gelu", "partition.clients=3"]
    network = load_network(fedsim.run("papers/float-networks", overrides=overrides).path / "network.safetensors")
    assert isinstance(network[1], nn.GELU)
    x, y, g = torch.tensor([[0, 1.5, -2], [1, 1e-8, 3], [2, 7, 0]]).T
    assert_exact(network, x[:, None], y, g[:, None], 1)


def test_clients_that_each_hold_one_loss_share_a_network():
    by_loss = ["data.options.kind=losses", "partition={name: site, column: upstream}"]
    with pytest.raises(fedsim.InputError, match=r"both hold the input \[0.99.*Set strategy.merge to pool"):
        run(*by_loss)
    assert run(*by_loss, "strategy.merge=pool").clients["exact"].tolist() == [1] * 4


def test_the_baselines_are_not_exact():
    assert run("partition.clients=3", "strategy.merge=average").metrics["exact"] == 0
    assert run("data.options.kind=losses", "runtime.precision=float64").metrics["exact_gradients"] < 0.1
    fitting = ["strategy=fedavg", "client=float-fitting", "train={optimizer: adam, lr: 0.01, steps: 15}", "rounds=2"]
    trained = run(*fitting, "train.batch_size=full")
    assert trained.metrics["exact"] == 0 and trained.history["train_loss"].diff().iloc[-1] < 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,value,gradient\n1,1,1\n2,1,\n", "table.csv, line 3, column 'gradient': empty is neither 0"),
        ("x,value,gradient\n1,1,1\n1,2,1\n", "line 3, column 'value': '2' differs"),
        ("x,value,gradient\n1,1,1\n2,two,1\n", "line 3, column 'value': 'two' is not a finite number"),
        ("u,value,gradient_v\n1,1,1\n", "there is no column 'v'"),
        ("x,value\n1,1\n", "there is no column 'gradient'"),
    ],
)
def test_a_bad_table_is_refused_at_its_cell(text, message):
    with pytest.raises(fedsim.InputError, match=message):
        fedsim.run("papers/float-networks", overrides={"data.source": write("table.csv", text)})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "activation"), list(itertools.product(["random", "identity", "sine", "losses"], MODULES))
)
def test_the_shipped_tables_are_exact_on_512_neighbouring_floats(kind, activation):
    x, y, g, h = torch.tensor(pd.DataFrame(table(kind, run_seed=1)).to_numpy(np.float32)).T
    assert_exact(compile_network(x, y, g, h, activation).requires_grad_(False), x[:, None], y, g[:, None], h)
