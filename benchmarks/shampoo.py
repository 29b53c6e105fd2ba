"""Shampoo's rate where the constants are known, a problem with the structure that it assumes, and a step's cost.

python benchmarks/shampoo.py

The claim is an upper bound with one constant for all shapes and sides. Each of three sides runs on each of SHAPES, for
each of HORIZONS, at three seeds, with the settings that the horizon calls for, so nothing is tuned. The measure is the
mean nuclear norm as a share of sqrt(m + n) C / K^(1/4). The claim is shown if every share's 95% interval lies under
1.5, and every interval of the slope in K under -1/4. It is refuted if a share's lies over 1.5, and else not settled.
"""

import os
import tempfile
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

import fedsim
from fedsim.clients.optimization.shampoo import Shampoo
from fedsim.comparison.intervals import mean_and_margin
from fedsim.models.networks import mlp

SHAPES = (4, 4), (16, 16), (64, 64), (16, 4), (128, 4)
HORIZONS = 256, 4096
CONSTANT = 1.5
RATES = 0.03, 0.1, 0.3, 1, 3, 10, 30
OPTIMIZERS = {
    "shampoo": Shampoo,
    "shampoo, left": partial(Shampoo, side="left"),
    "shampoo, right": partial(Shampoo, side="right"),
    "adamw": partial(torch.optim.AdamW, weight_decay=0),
    "sgd": partial(torch.optim.SGD, momentum=0.9, dampening=0.9),
}


def rate(optimizer: object, seed: int, shape: tuple[int, int] = (16, 8)) -> tuple[list[float], float]:
    """The mean nuclear norm as a share of the bound at each horizon, and its slope in a log-log plot."""
    metrics = []
    for steps in HORIZONS:
        overrides = {"seed": seed, "train.optimizer": optimizer, "data.options.steps": steps}
        overrides |= {"data.options.entries": shape[0] * shape[1], "model.rows": shape[0]}
        with tempfile.TemporaryDirectory() as folder:
            metrics.append(fedsim.run("papers/shampoo-rate", folder, overrides=overrides).metrics)
    slope = np.polyfit(np.log(HORIZONS), np.log([each["mean_nuclear_norm"] for each in metrics]), 1)[0]
    return [each["share_of_bound"] for each in metrics], slope


def final_loss(make: Callable[..., torch.optim.Optimizer], lr: float, seed: int, steps: int = 300) -> float:
    """Of <X - T, A (X - T) B> / 2, where A and B have eigenvalues from 0.01 to 1."""
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    bases = (torch.linalg.qr(normal(size, size))[0] for size in (16, 8))
    left, right = (basis * torch.logspace(-2, 0, len(basis)) @ basis.T for basis in bases)
    error = -normal(16, 8)
    optimizer = make([error], lr)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = lr * (1 - step / steps)
        error.grad = left @ error @ right + 1e-4 * normal(16, 8)
        optimizer.step()
    return (error * (left @ error @ right)).sum().nan_to_num(torch.inf).item() / 2


def best_loss(name: str, seed: int) -> tuple[float, float]:
    return min((final_loss(OPTIMIZERS[name], lr, seed), lr) for lr in RATES)


def step_milliseconds(make: Callable[..., torch.optim.Optimizer], steps: int = 20) -> float:
    """The CPU time of a whole step of `papers/shampoo-mnist`, on random images."""
    model, x, y = mlp(784, 10), torch.rand(500, 784), torch.randint(10, (500,))
    optimizer, started = make(model.parameters(), 0.01), time.process_time()
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return 1000 * (time.process_time() - started) / steps


def time_steps() -> None:
    torch.set_num_threads(1)
    step_milliseconds(OPTIMIZERS["adamw"])  # the first steps load code
    print("\n| Optimiser | CPU milliseconds a step |\n|---|---|")
    for name, make in (OPTIMIZERS | {"shampoo, interval 10": partial(Shampoo, interval=10)}).items():
        print(f"| {name} | {step_milliseconds(make):.1f} |", flush=True)


def sweep_shapes() -> None:
    print(
        "| Shape | Optimiser | " + " | ".join(f"K = {steps}" for steps in HORIZONS) + " | Slope |\n" + "|---" * 5 + "|"
    )
    is_shown, is_refuted = True, False
    for shape in SHAPES:
        for side in ("both", "left", "right", None):
            optimizer = {"name": "shampoo", "side": side} if side else "sgd"
            shares, slopes = zip(*(rate(optimizer, seed, shape) for seed in range(3)), strict=True)
            found = [mean_and_margin(values) for values in (*zip(*shares, strict=True), slopes)]
            cells = " | ".join(f"{mean:.2f} ± {margin:.2f}" for mean, margin in found)
            print(f"| {shape[0]} x {shape[1]} | {side or 'SGD'} | {cells} |", flush=True)
            if side:
                is_shown &= all(sum(each) < CONSTANT for each in found[:-1]) and sum(found[-1]) < -0.25
                is_refuted |= any(mean - margin > CONSTANT for mean, margin in found[:-1])
    print("Verdict:", "shown" if is_shown else "refuted at this size" if is_refuted else "not settled")


def main() -> None:
    os.environ["FEDSIM_REPORT"] = "0"
    sweep_shapes()
    print("\nThe next problem favours Shampoo by design.\n\n| Optimiser | Final loss | Best rates |\n|---|---|---|")
    for name in OPTIMIZERS:
        losses, rates = zip(*(best_loss(name, seed) for seed in range(4)), strict=True)
        print(f"| {name} | {', '.join(f'{loss:.1e}' for loss in losses)} | {rates} |", flush=True)
    time_steps()


if __name__ == "__main__":
    main()
