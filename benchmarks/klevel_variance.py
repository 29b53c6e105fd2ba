"""Whether variance reduction helps K-level optimization under noise: the table in docs/klevel.md.

python benchmarks/klevel_variance.py

Problem: the quadratic chain on a ring of 8, at K = 2, 3 and 4. Each level is a regression on rows that are drawn afresh
    in each round. `sampled` noise has both the rows' inputs and their targets, and `additive` only the targets'.
Arms: each variant with 2,000 gradient evaluations a node, and `vr` also with as many rounds as the others.
Tuning: each arm, K and noise takes the best of the same 256 settings, on seeds 0 to 3.
Measure: on seeds 100 to 119, the relative error of x over the last tenth of a run. The arms of a seed share its problem
    and its rows, and their ratio is a geometric mean with Student's 95% interval.
Verdict, under sampled noise at equal evaluations: shown if at every K `vr` is ahead of every baseline by its interval,
    refuted if at every K it is behind one, and else not settled.

These are some 30,000 runs, so they are stepped side by side in numpy. `check` first holds that to fedsim's own run.
"""

import tempfile
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy.stats import qmc

import fedsim
from fedsim.clients.klevel.problems.quadratic import Quadratic
from fedsim.comparison.intervals import mean_and_margin
from fedsim.toolkit.randomness import stream

NODES, SIZE, BATCH, TARGET_NOISE, ROUNDS = 8, 5, 4, 1.0, 2000
RING = sum(np.roll(np.eye(NODES), shift, axis=0) for shift in (-1, 0, 1)) / 3
ARMS = {"vr": ROUNDS // 2, "gt": ROUNDS, "momentum": ROUNDS, "dsgd": ROUNDS, "vr, equal rounds": ROUNDS}
RANGES = {"lr": (0.001, 0.3), "lr_y and lr_z": (0.01, 1), "a": (0.001, 1), "decay": (1, 10_000)}
TUNING, FRESH = range(4), range(100, 120)


class Regressions(Quadratic):
    """The chain with each level's loss as mean (u'r + e)^2 / 2 over rows u and errors e, where r is its residual."""

    def __init__(self, levels: int, is_sampled: bool) -> None:
        super().__init__(levels)
        self.count, self.is_sampled = levels, is_sampled

    @cached_property
    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Each batch's means of uu' and of ue, by level, round and node."""
        rng = stream(self.seed, "rows")
        u = rng.normal(size=(self.count, ROUNDS, NODES, BATCH, SIZE))
        gram, errors = u.swapaxes(-1, -2) @ u / BATCH, rng.normal(0, TARGET_NOISE, (*u.shape[:-1], 1))
        return gram if self.is_sampled else np.zeros_like(gram) + np.eye(SIZE), (u * errors).mean(axis=-2)

    def sample(self, level: Any, data: fedsim.ClientData, size: Any, rng: Any) -> dict[str, torch.Tensor]:
        index = self._names.index(level.name), data.round - 1, int(data.client)
        return {name: torch.tensor(each[index]) for name, each in zip(("gram", "shift"), self.moments, strict=True)}

    def _upper(self, v: Any, batch: Any) -> torch.Tensor:
        r = getattr(v, self._names[-1]) - self.t[batch.node]
        return r @ (batch.gram @ r / 2 + batch.shift) + v.x @ v.x / 4

    def _lower(self, k: int, v: Any, batch: Any) -> torch.Tensor:
        a, b, c = (each[k][batch.node] for each in (self.a, self.b, self.c))
        r = (a * getattr(v, self._names[k + 1]) - b @ getattr(v, self._names[k]) - c) / a.sqrt()
        return r @ (batch.gram @ r / 2 + batch.shift)


class Chain:
    """One seed's problem, with each round's directions written out as D(s) = s M + offset."""

    def __init__(self, levels: int, is_sampled: bool, seed: int) -> None:
        problem = Regressions(levels, is_sampled)
        vars(problem).update(nodes=range(NODES), seed=seed, dtype=torch.float64)
        problem.levels()
        self.optimum, (grams, shifts), lower = problem.optimum().numpy(), problem.moments, levels - 1
        blocks = [slice(start, start + SIZE) for start in range(0, (1 + 2 * lower) * SIZE, SIZE)]
        y, z = blocks[:levels], [blocks[0], *blocks[levels:]]  # x stands at the head of both
        offset = self.offset = np.zeros((ROUNDS, NODES, blocks[-1].stop))
        matrix = np.zeros((*offset.shape, blocks[-1].stop))
        matrix[..., y[0], y[0]], matrix[..., z[-1], y[-1]] = np.eye(SIZE) / 2, -grams[0]
        offset[..., z[-1]] = np.einsum("rnij,nj->rni", grams[0], problem.t.numpy()) - shifts[0]
        for k, (a, b, c) in enumerate(zip(problem.a.numpy(), problem.b.numpy(), problem.c.numpy(), strict=True), 1):
            scaled = np.sqrt(a)[:, :, None] * grams[k] / np.sqrt(a)[:, None]
            matrix[..., y[k], y[k]] = matrix[..., z[k], z[k]] = scaled * a[:, None]
            matrix[..., y[k], y[k - 1]] = -(cross := scaled @ b)
            matrix[..., z[k - 1], z[k]] = cross.swapaxes(-1, -2) * (1 if k == 1 else -1)
            offset[..., y[k]] = np.sqrt(a) * shifts[k] - np.einsum("rnij,nj->rni", scaled, c)
        self.matrix = matrix.swapaxes(-1, -2)

    def direction(self, s: np.ndarray, round: int) -> np.ndarray:
        return s @ self.matrix[round] + self.offset[round, :, None]

    def errors(self, variant: str, rounds: int, settings: np.ndarray) -> np.ndarray:
        """By round and setting. A state's axes are node, setting and entry."""

        def mixed(state: np.ndarray) -> np.ndarray:
            return (RING @ state.reshape(NODES, -1)).reshape(state.shape)

        lr, lower_lr, first_a, decay = settings.T[:, :, None]
        s = np.zeros((NODES, len(settings), self.offset.shape[-1]))
        rates, means = np.where(np.arange(s.shape[-1]) < SIZE, lr, lower_lr), []
        m = p = self.direction(s, 0)
        for round in range(1, rounds + 1):
            s, before = mixed(s - rates * (1 + (round - 1) / decay) ** (-1 / 3) * p), s
            means.append(s[..., :SIZE].mean(axis=0))
            if round == rounds:
                break
            new, a = self.direction(s, round), first_a * (1 + round / decay) ** (-2 / 3)
            if variant == "vr":
                new += (1 - a) * (m - self.direction(before, round))
            if variant == "momentum":
                new += (1 - a) * (m - new)
            m, p = new, new if variant == "dsgd" else mixed(p) + new - m
        return np.linalg.norm(means - self.optimum, axis=-1) / np.linalg.norm(self.optimum)

    def log_errors(self, arm: str, settings: np.ndarray) -> np.ndarray:
        """A run that diverges counts as an error of 1, which is that of its start."""
        with np.errstate(all="ignore"):
            errors = self.errors(arm.split(",")[0], ARMS[arm], settings)
            return np.log(np.fmin(errors[-ARMS[arm] // 10 :].mean(axis=0), 1))


def check(levels: int, is_sampled: bool) -> None:
    chain, problem = Chain(levels, is_sampled, 0), {"name": Regressions, "levels": levels, "is_sampled": is_sampled}
    for variant in ("vr", "gt", "momentum", "dsgd"):
        strategy = {"problem": problem, "variant": variant, "lr_y": 0.2, "lr_z": 0.2, "a": 0.3, "decay": 5}
        overrides = {"rounds": 15, "train.lr": 0.1} | {f"strategy.{name}": value for name, value in strategy.items()}
        with tempfile.TemporaryDirectory() as folder:
            found = fedsim.run("papers/klevel-quadratic", folder, overrides=overrides, report=False).history
        stepped = chain.errors(variant, 15, np.array([[0.1, 0.2, 0.3, 5]]))
        np.testing.assert_allclose(stepped[:, 0], found["relative_error"], rtol=1e-9)


def compare(levels: int, is_sampled: bool) -> None:
    grid = np.exp(qmc.scale(qmc.Sobol(len(RANGES), seed=0).random(256), *np.log(list(RANGES.values())).T))
    grid[:, -1] = grid[:, -1].round()
    tried, found = dict.fromkeys(ARMS, 0), {arm: [] for arm in ARMS}
    for seed in TUNING:
        chain = Chain(levels, is_sampled, seed)
        tried = {arm: total + chain.log_errors(arm, grid) for arm, total in tried.items()}
    best = {arm: grid[[np.argmin(totals)]] for arm, totals in tried.items()}
    for seed in FRESH:
        chain = Chain(levels, is_sampled, seed)
        for arm in ARMS:
            found[arm].extend(chain.log_errors(arm, best[arm]))
    print(f"\nK = {levels}, {'sampled' if is_sampled else 'additive'} noise")
    print("| arm | error | diverged | vr / arm | vr at equal rounds / arm |", " | ".join(RANGES), "|")
    for arm, logs in found.items():
        ratios = (ratio(np.subtract(found[own], logs)) for own in ("vr", "vr, equal rounds"))
        cells = arm, f"{np.exp(np.mean(logs)):.4f}", logs.count(0), *ratios, *(f"{value:.3g}" for value in best[arm][0])
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def ratio(logs: np.ndarray) -> str:
    mean, margin = mean_and_margin(logs)
    return "{:.2f} ({:.2f} to {:.2f})".format(*np.exp([mean, mean - margin, mean + margin]))


if __name__ == "__main__":
    for is_sampled in (True, False):
        for levels in (2, 3, 4):
            check(levels, is_sampled)
            compare(levels, is_sampled)
