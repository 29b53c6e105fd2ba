"""The figures of docs/fedit.md: python benchmarks/fedit.py [commands] [growth] [power] [level] [wine] [sachs]

`sachs` and the last line of `commands` need FEDSIM_DATA to hold sachs/sachs.csv and sachs/edges.csv.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.datasets import load_wine

import fedsim
from fedsim.clients.independence.baselines import kernel_products
from fedsim.clients.independence.sample import Floats, Sample, Variable
from fedsim.strategies.fedit import independence_test
from fedsim.strategies.fedit.baselines import gamma_test

Sites = list[tuple[Floats, Floats]]
Maker = Callable[[np.random.Generator], Sites]
Method = Callable[[Sites, int], float]
SACHS = Path(os.environ.get("FEDSIM_DATA", "."), "sachs").resolve()


def linear(rng: np.random.Generator) -> Sites:
    xs = [rng.normal(size=n) for n in (100, 100, 200)]
    return [(x, slope * x + rng.normal(size=len(x))) for x, slope in zip(xs, (0.5, -0.5, 0.02), strict=True)]


def frequency(rng: np.random.Generator) -> Sites:
    sites = []
    for omega in (2, 3, 4):
        x, y = rng.uniform(-np.pi, np.pi, (2, 1200))
        kept = np.flatnonzero(rng.uniform(0, 2, 1200) < 1 + np.sin(omega * x) * np.sin(omega * y))[:300]
        sites.append((x[kept], y[kept]))
    return sites


def functional(rng: np.random.Generator) -> Sites:
    xs = [rng.random(n) for n in (400, 200, 100)]
    return [(x, form(x) + rng.normal(size=len(x))) for x, form in zip(xs, (np.sin, np.cos, np.square), strict=True)]


def shifted(rng: np.random.Generator, rhos=(0, 0, 0, 0), bend=0.0, sizes=(100, 100, 100, 100)) -> Sites:
    """Four sites whose means and spreads all differ."""
    sites = []
    for k, (rho, n) in enumerate(zip(rhos, sizes, strict=True)):
        x, noise = rng.normal(size=(2, n))
        y = rho * x + (-1) ** k * bend * x**2 + np.sqrt(1 - rho**2) * noise
        sites.append((2 * k + (1 + k) * x, 2 * k + (1 + k / 2) * y))
    return sites


def binary(rng: np.random.Generator) -> Sites:
    """Independent within each site, and sorted, so that ties broken by row order would be found out."""
    sites = []
    for n, share in ((100, 0.3), (130, 0.5), (170, 0.7)):
        x, y = (rng.random((2, n)) < share).astype(float)
        order = np.lexsort((y, x))
        sites.append((x[order], y[order]))
    return sites


NULLS: dict[str, Maker] = {"shifted": partial(shifted, sizes=(100, 100, 120, 150)), "binary": binary}


def fedit(sites: Sites, seed: int, **options) -> float:
    return independence_test(sites, permutations=99, seed=seed, **options).pvalue


def fuit(sites: Sites, seed: int, features: int = 20) -> float:
    samples = [Sample(Variable(x[:, None], [0]), Variable(y[:, None], [0]), np.zeros(len(x), int)) for x, y in sites]
    return gamma_test(sum(kernel_products(s, features, seed, key) for key, s in enumerate(samples)), features)[1]


def fisher(sites: Sites, seed: int) -> float:
    return stats.combine_pvalues([fedit({k: site}, seed) for k, site in enumerate(sites)]).pvalue


def pooled(sites: Sites, seed: int) -> float:
    return stats.spearmanr(*map(np.concatenate, zip(*sites, strict=True))).pvalue


METHODS: dict[str, Method] = {variant: partial(fedit, variant=variant) for variant in ("S", "M", "ML")}
METHODS |= {"FUIT": fuit, "Fisher": fisher, "pooled": pooled}


def rejections(make: Maker, method: Method, runs: int) -> int:
    """At 0.05. Every method sees the same data sets."""
    return sum(method(make(np.random.default_rng(run)), run) <= 0.05 for run in range(runs))


def show(cases: dict[str, Maker], methods: dict[str, Method], runs: int) -> None:
    print(f"\n{f'Rejected, of {runs}':24}", *(f"{name:>9}" for name in methods))
    for case, make in cases.items():
        print(f"{case:24}", *(f"{rejections(make, method, runs):9}" for method in methods.values()), flush=True)


def power() -> None:
    methods = METHODS | {"FUIT": partial(fuit, features=10), "S, cosine": partial(fedit, basis="cosine")}
    del methods["pooled"]
    show({make.__name__: make for make in (linear, frequency, functional)}, methods, 200)
    cases = {
        "alternating signs": partial(shifted, rhos=(0.25, -0.25, 0.25, -0.25)),
        "alternating parabolas": partial(shifted, bend=0.25),
        "one shared trend": partial(shifted, rhos=(0.25,) * 4),
        "one site only": partial(shifted, rhos=(0.6, 0, 0, 0)),
    }
    show(cases, methods | {"FUIT": fuit}, 200)


def level() -> None:
    show(NULLS, METHODS, 400)


def wine() -> None:
    data = load_wine(as_frame=True).frame
    cultivars = [rows for _, rows in data.groupby("target")]
    for x, y in (("color_intensity", "flavanoids"), ("alcohol", "proline")):
        sites = [(rows[x].values, rows[y].values) for rows in cultivars]
        values = [independence_test(sites, seed=seed).pvalue for seed in range(30)]
        print(f"{x}, {y}: least, median and largest p of 30 seeds {np.quantile(values, [0, 0.5, 1])}")
    null = {"alcohol shuffled": lambda rng: [(rng.permutation(x), y) for x, y in sites]}
    show(null, {name: METHODS[name] for name in ("S", "FUIT", "Fisher", "pooled")}, 200)


def sachs() -> None:
    edges = {frozenset(edge) for edge in pd.read_csv(SACHS / "edges.csv").values.tolist()}
    for strategy in ("fedit", "fuit", "fisher", "pooled-spearman"):
        scenario = {"data": str(SACHS / "sachs.csv"), "partition": {"name": "site", "column": "condition"}}
        with tempfile.TemporaryDirectory() as folder:
            pairs = pd.read_csv(fedsim.run(scenario | {"strategy": strategy}, folder, report=False).path / "pairs.csv")
        found = {frozenset(pair) for pair in pairs[pairs["dependent"] == "yes"][["x", "y"]].values.tolist()}
        print(f"{strategy}: {len(found)} of {len(pairs)} pairs, with {len(found & edges)} of {len(edges)} edges")
        if strategy == "fedit":
            for title, some in {"edges missed": edges - found, "no edges": found - edges}.items():
                print(f"  {title}:", *sorted("-".join(sorted(pair)) for pair in some))


def timed(folder: str, *arguments: str) -> None:
    started = time.perf_counter()
    command = [sys.executable, "-m", "fedsim", "run", *arguments]
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    spent = f"{time.perf_counter() - started:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU"
    print(f"{spent}, {usage.ru_maxrss / 1e6:.2f} GB: fedsim run {' '.join(arguments)}", flush=True)


def commands() -> None:
    """Run first: a child's peak memory is never below that of its parent."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        timed(folder, "papers/fedit")
        table = pd.DataFrame(rng.normal(size=(1_001_000, 2)), columns=["a", "b"]).round(6)
        table.assign(site=np.where(table.index < 1_000_000, "large", "small")).to_csv(f"{folder}/rows.csv", index=False)
        timed(folder, "papers/fedit", "data=rows.csv", "partition.column=site", "strategy={x: a, y: b}")
        if SACHS.is_dir():
            timed(
                folder, "papers/fedit", f"data={SACHS}/sachs.csv", "partition.column=condition", "strategy.columns=[]"
            )


def growth() -> None:
    rng, before = np.random.default_rng(0), None
    for rows, repeats in ((1000, 20), (10_000, 10), (100_000, 2), (1_000_000, 2)):
        site, seconds = tuple(rng.normal(size=(2, rows))), []
        for _ in range(repeats):
            started = time.process_time()
            independence_test([site])
            seconds.append(time.process_time() - started)
        ratio, before = f", {min(seconds) / before:.1f} times the last" if before else "", min(seconds)
        print(f"{rows:>9,} rows: {before:.3f} s of CPU{ratio}", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (commands, growth, power, level, wine, sachs)}
    for name in sys.argv[1:] or [name for name in parts if name != "sachs" or SACHS.is_dir()]:
        parts[name]()
