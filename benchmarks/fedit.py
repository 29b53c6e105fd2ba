"""The results of docs/fedit.md: python benchmarks/fedit.py [PART ...]

The parts are commands, growth, level, trends, power, seeds, coverage, wine and sachs. `sachs` and the last line of
`commands` need FEDSIM_DATA to hold sachs/sachs.csv and sachs/edges.csv.

Data set i has the seed FIRST_SEED + i, and every method sees the same ones. The combined test was designed on seeds
below FIRST_SEED. The paper's claim counts as shown if S holds its level, and if on each of the authors' three
benchmarks the 95% interval of S's power less FUIT's is above zero.
"""

import os
import subprocess
import sys
import tempfile
import time
import warnings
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
FIRST_SEED = 700_000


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
    """Sites whose means and variances all differ."""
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


def waves(rng: np.random.Generator) -> Sites:
    """Neither a trend nor a single bend."""
    xs = rng.uniform(-1, 1, (4, 100))
    return [(x, (-1) ** k * 0.7 * (5 * x**3 - 3 * x) / 2 + rng.normal(size=100)) for k, x in enumerate(xs)]


def many(rng: np.random.Generator, rhos: tuple[float, ...], rows: int) -> Sites:
    return shifted(rng, rhos, sizes=(rows,) * len(rhos))


def small_binary(rng: np.random.Generator, odds: float = 1.0, sites: int = 60, shares=(0.3, 0.7)) -> Sites:
    """Sites of 8 to 30 rows. Where x is 1, the odds of y are `odds` times as high."""
    made = []
    for n, share in zip(rng.integers(8, 31, sites), rng.uniform(*shares, sites), strict=True):
        x = rng.random(n) < share
        own = share / (1 - share) * odds**x
        made.append((x.astype(float), (rng.random(n) < own / (1 + own)).astype(float)))
    return made


NULLS: dict[str, Maker] = {"shifted": partial(shifted, sizes=(100, 100, 120, 150)), "binary": binary}
MANY_NULLS: dict[str, Maker] = {
    "40 sites": partial(many, rhos=(0,) * 40, rows=20),
    "40 small binary sites": partial(small_binary, sites=40),
}
ALTERNATING, PARABOLAS = partial(shifted, rhos=(0.25, -0.25, 0.25, -0.25)), partial(shifted, bend=0.25)


def default(sites: Sites, seed: int, **options) -> float:
    return independence_test(sites, seed=seed, **options).pvalue


fedit = partial(default, permutations=99)


def spearman_within(sites: Sites, seed: int) -> float:
    """Each site's own correlation from scipy, weighted by its rows."""
    freedoms = np.array([len(x) - 1 for x, _ in sites])
    z = freedoms @ [stats.spearmanr(x, y).statistic for x, y in sites] / np.sqrt(freedoms.sum())
    return 2 * stats.norm.sf(abs(z))


def fuit(sites: Sites, seed: int, features: int = 20, redraw: bool = False) -> float:
    """A run has one fixed draw of the features. With `redraw` each data set has its own, as the authors' has."""
    samples = [Sample(Variable(x[:, None], [0]), Variable(y[:, None], [0]), np.zeros(len(x), int)) for x, y in sites]
    return gamma_test(sum(kernel_products(s, features, seed if redraw else 0) for s in samples), features)[1]


def fisher(sites: Sites, seed: int) -> float:
    return stats.combine_pvalues([fedit({k: site}, seed, variant="S") for k, site in enumerate(sites)]).pvalue


def pooled(sites: Sites, seed: int) -> float:
    return stats.spearmanr(*map(np.concatenate, zip(*sites, strict=True))).pvalue


METHODS: dict[str, Method] = {variant: partial(fedit, variant=variant) for variant in ("combined", "S", "M", "ML")}
METHODS |= {"FUIT": fuit, "Fisher": fisher, "pooled": pooled}


def verdicts(make: Maker, method: Method, runs: int, first: int = FIRST_SEED) -> np.ndarray:
    """Whether it rejects at 0.05, for each data set."""
    seeds = range(first, first + runs)
    return np.array([method(make(np.random.default_rng(seed)), seed) <= 0.05 for seed in seeds], int)


def rejections(make: Maker, method: Method, runs: int) -> int:
    """For the tests, which keep to their own data sets."""
    return verdicts(make, method, runs, first=0).sum()


def show(cases: dict[str, Maker], methods: dict[str, Method], runs: int, gap: tuple[str, ...] = ()) -> None:
    """`gap` names two methods, whose paired difference in power is given with its 95% interval."""
    print(f"\n{f'Rejected, of {runs}':28}", *(f"{name:>9}" for name in methods), " less ".join(gap))
    for case, make in cases.items():
        found = {name: verdicts(make, method, runs) for name, method in methods.items()}
        cells = [f"{each.sum():9}" for each in found.values()]
        if gap:
            gaps = found[gap[0]] - found[gap[1]]
            mean, margin = gaps.mean(), stats.t.ppf(0.975, runs - 1) * stats.sem(gaps)
            cells.append(f"{mean:.2f} ({mean - margin:.2f} to {mean + margin:.2f})")
        print(f"{case:28}", *cells, flush=True)


def level() -> None:
    show(NULLS, METHODS | {"combined": default}, 400)
    show(MANY_NULLS, {"combined": default}, 400)


def trends() -> None:
    """The default, with all its options as they come, on trends that sites share and on opposite ones."""
    shared = {f"{rho} at 20 sites of 40": partial(many, rhos=(rho,) * 20, rows=40) for rho in (0.11, 0.075)}
    show(shared, {"default": default, "S": METHODS["S"], "Spearman": spearman_within}, 200)
    opposite = {"linear": linear, "alternating signs": ALTERNATING, "alternating parabolas": PARABOLAS}
    opposite["alternating waves"] = waves
    opposite["±0.25 at 20 sites of 40"] = partial(many, rhos=(0.25, -0.25) * 10, rows=40)
    show(opposite, {"default": default, "S": METHODS["S"]}, 100)


def power() -> None:
    methods = METHODS | {
        "FUIT": partial(fuit, features=10, redraw=True),
        "S, cosine": partial(METHODS["S"], basis="cosine"),
    }
    del methods["pooled"]
    show({make.__name__: make for make in (linear, frequency, functional)}, methods, 200, ("S", "FUIT"))
    cases = {
        "alternating signs": ALTERNATING,
        "alternating parabolas": PARABOLAS,
        "alternating waves": waves,
        "one shared trend": partial(shifted, rhos=(0.25,) * 4),
        "one site only": partial(shifted, rhos=(0.6, 0, 0, 0)),
    }
    show(cases, {name: methods[name] for name in ("combined", "S")} | {"FUIT": fuit}, 200, ("combined", "S"))


def seeds() -> None:
    """The least and the largest p of ten seeds, each on one data set."""
    weak = shifted(np.random.default_rng(FIRST_SEED), rhos=(0.2, -0.2, 0.2, -0.2), sizes=(120,) * 4)
    tests = {"default": default} | {name: partial(default, variant=name) for name in ("S", "M", "ML")}
    cases = {
        "60 small binary sites": (small_binary(np.random.default_rng(FIRST_SEED), 1.75), ("default", "S")),
        "weak opposite trends": (weak, tests),
        "the same, rounded": ([(x.round(), y.round()) for x, y in weak], tests),
    }
    for case, (sites, names) in cases.items():
        print(f"\n{case}: within-site Spearman {spearman_within([s for s in sites if np.ptp(s, 1).all()], 0):.2g}")
        for name in names:
            found = [tests[name](sites, FIRST_SEED + seed) for seed in range(10)]
            print(f"{name:>9} {min(found):.3f} to {max(found):.3f}", flush=True)


def coverage(first: int = 1_000_000) -> None:
    """How often the effect's interval holds its mean over the data sets. It needs no shuffles."""
    cases = {
        "0.3 at 20 sites of 40": partial(many, rhos=(0.3,) * 20, rows=40),
        "0.8 at 2 sites of 25": partial(many, rhos=(0.8,) * 2, rows=25),
        "alternating signs": ALTERNATING,
        "rare binary values": partial(small_binary, odds=6, sites=20, shares=(0.05, 0.15)),
    }
    for case, make in cases.items():
        found = [independence_test(make(np.random.default_rng(first + n)), permutations=1) for n in range(400)]
        mean, (lows, highs) = np.mean([each.effect for each in found]), np.array([e.effect_interval for e in found]).T
        print(f"{case:24} mean {mean:.3f}, held by {((lows <= mean) & (mean <= highs)).sum()} of 400", flush=True)


def wine() -> None:
    data = load_wine(as_frame=True).frame
    cultivars = [rows for _, rows in data.groupby("target")]
    for x, y in (("color_intensity", "flavanoids"), ("alcohol", "proline")):
        sites = [(rows[x].values, rows[y].values) for rows in cultivars]
        values = [independence_test(sites, seed=seed).pvalue for seed in range(10)]
        print(f"{x}, {y}: least, median and largest p of 10 seeds {np.quantile(values, [0, 0.5, 1])}")
    null = {"alcohol shuffled": lambda rng: [(rng.permutation(x), y) for x, y in sites]}
    show(null, {name: METHODS[name] for name in ("combined", "S", "FUIT", "Fisher", "pooled")}, 200)


def sachs() -> None:
    edges = {frozenset(edge) for edge in pd.read_csv(SACHS / "edges.csv").values.tolist()}
    for strategy in ("fedit", "fuit", "pooled-spearman"):
        scenario = {"data": str(SACHS / "sachs.csv"), "partition": {"name": "site", "column": "condition"}}
        with tempfile.TemporaryDirectory() as folder:
            pairs = pd.read_csv(fedsim.run(scenario | {"strategy": strategy}, folder, report=False).path / "pairs.csv")
        found = {frozenset(pair) for pair in pairs[pairs["dependent"] == "yes"][["x", "y"]].values.tolist()}
        print(f"{strategy}: {len(found)} of {len(pairs)} pairs, with {len(found & edges)} of {len(edges)} edges")
        if strategy == "fedit":
            for title, some in {
                "edges found": edges & found,
                "edges missed": edges - found,
                "no edges": found - edges,
            }.items():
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
    for rows, repeats in ((1000, 10), (10_000, 3), (100_000, 1), (1_000_000, 1)):
        site, seconds = tuple(rng.normal(size=(2, rows))), []
        for _ in range(repeats):
            started = time.process_time()
            independence_test([site], permutations=199)
            seconds.append(time.process_time() - started)
        ratio, before = f", {min(seconds) / before:.1f} times the last" if before else "", min(seconds)
        print(f"{rows:>9,} rows: {before:.3f} s of CPU{ratio}", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (commands, growth, level, trends, power, seeds, coverage, wine, sachs)}
    warnings.filterwarnings("ignore", "Site .* is left out")  # a small site's column may be constant
    for name in sys.argv[1:] or [name for name in parts if name != "sachs" or SACHS.is_dir()]:
        parts[name]()
