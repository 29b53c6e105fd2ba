"""What a scenario gets when it states no rate and no rounds."""

import numpy as np
import pandas as pd

KINDS = ("wide", "correlated", "skewed", "rare", "tiny")


def random_table(kind, seed):
    """A table, with a label that is a number for an odd seed and a class for an even one. Some hold no signal."""
    rng = np.random.default_rng([KINDS.index(kind), seed])
    rows = rng.integers(20, 60) if kind == "tiny" else rng.integers(150, 600)
    columns = rng.integers(200, 600) if kind == "wide" else rng.integers(2, 120 if kind == "correlated" else 30)
    x = rng.normal(size=(rows, columns))
    if kind == "correlated":
        x = rng.normal(size=(rows, 1)) + rng.uniform(0.02, 0.5) * x
    signal = rng.choice([0, 1, 3]) * x[:, :3].mean(axis=1)
    if kind == "skewed":
        x = np.exp(rng.uniform(1, 2.5) * (x + rng.choice([0, 1]) * rng.normal(size=(rows, 1))))
    if kind == "rare":
        x[:, columns // 2 :] = x[:, columns // 2 :] > 2.3
    if seed % 2:
        y = signal + rng.normal(size=rows)
        y = np.exp(y / y.std()) if kind == "skewed" else y
    else:
        noisy = signal + rng.logistic(size=rows)
        y = (noisy > np.quantile(noisy, 0.95 if kind == "rare" else 0.5)).astype(int)
    return pd.DataFrame(x).add_prefix("m").assign(y=y, site=np.resize(list("abc"), rows))
