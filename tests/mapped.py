"""Sites' files, of which one has other names, units and codes, and the mapping that undoes that."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
import yaml

MAPPING = {
    "columns": {
        "outcome": "STATUS",
        "glucose": {"from": "GLU", "scale": 18},
        "temperature": {"scale": "5/9", "offset": "-160/9"},
    },
    "values": {"sex": {"M": "male", "F": "female"}},
}


def checkups(site, rows=80):
    rng = np.random.default_rng(list(site.encode()))
    glucose = rng.normal(110, 25, rows).round()
    table = {
        "age": rng.integers(18, 90, rows),
        "glucose": glucose,
        "temperature": rng.normal(37.2, 0.6, rows).round(1),
        "sex": rng.choice(["male", "female"], rows),
        "outcome": np.where(glucose + rng.normal(0, 25, rows) > 110, "sick", "well"),
    }
    return pd.DataFrame(table)


def in_other_units(table):
    own = table.assign(
        glucose=table["glucose"] / 18, temperature=table["temperature"] * 1.8 + 32, sex=table["sex"].str[0].str.upper()
    )
    return own.rename(columns={"glucose": "GLU", "outcome": "STATUS"})


def write_checkups(folder="rows", change=in_other_units, odd="b", sites="abc"):
    Path(folder).mkdir(exist_ok=True)
    for site in sites:
        (change(checkups(site)) if site in odd else checkups(site)).to_csv(f"{folder}/{site}.csv", index=False)
    return f"{folder}/*.csv"


def assert_same_rows(ours, theirs):
    assert [each.name for each in ours.preparation.features] == [each.name for each in theirs.preparation.features]
    assert ours.preparation.classes == theirs.preparation.classes
    for split in ("train", "validation", "test"):
        one, other = (getattr(partition.dataset, split) for partition in (ours, theirs))
        torch.testing.assert_close((one.x, one.y), (other.x, other.y))


def suggested(error):
    """The lines at the end of an error, as someone who pastes them would have them."""
    return yaml.safe_load(str(error).partition("\nAdd these lines to ")[2].partition("\n")[2])
