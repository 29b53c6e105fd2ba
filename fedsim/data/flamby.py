"""FLamby's two tabular sets (Ogier du Terrail et al. 2022, arXiv:2210.04620), with its splits and its preprocessing."""

from pathlib import Path
from typing import Any, Literal, SupportsInt

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import train_test_split

from fedsim.common.errors import InputError, SettingError
from fedsim.data.named import local_folder
from fedsim.data.readers.paths import read_path
from fedsim.data.sheet import Reading
from fedsim.data.table import Table
from fedsim.data.written import Written

Splits = dict[str, dict[str, NDArray[Any]]]
Sites = dict[str, Splits]
Scale = Literal["own", "pooled"]

_HOSPITALS = {"cleveland": 303, "hungarian": 261, "switzerland": 46, "va": 130}
"""The rows of each that have all the inputs."""
_HEART_COLUMNS = (
    *("age", "sex", "cp", "trestbps", "chol", "fbs", "restecg", "thalach", "exang", "oldpeak"),
    *("slope", "ca", "thal", "num"),
)
_LATER_LEVELS = {"cp": (2, 3, 4), "restecg": (1, 2)}
_REGIONS = "Northeast", "South", "West", "Midwest", "Europe", "Canada"


def heart_disease(folder: Path | None = None, train_scale: Scale = "own", test_scale: Scale = "pooled") -> Sites:
    """Fed-Heart-Disease, from the four `processed.*.data` files of the UCI archive in `folder`.

    A split is standardised by its hospital's `own` training rows, or by the `pooled` ones. FLamby's federated methods
    train on the first, and its pooled test set has the second.
    """
    folder = _folder(folder, "heart_disease")
    sites = {name: _hospital(folder / f"processed.{name}.data", rows) for name, rows in _HOSPITALS.items()}
    pooled = np.concatenate([site["train"]["x"] for site in sites.values()])
    for site in sites.values():
        by_scale = {"own": site["train"]["x"], "pooled": pooled}
        for split, rows in {"train": by_scale[train_scale], "test": by_scale[test_scale]}.items():
            site[split]["x"] = (site[split]["x"] - rows.mean(axis=0)) / (rows.std(axis=0, ddof=1) + 1e-9)
    return sites


def _hospital(path: Path, rows: int) -> Splits:
    cells = _read(path, Reading(columns=_HEART_COLUMNS))
    columns = {name: cells.numbers(name) for name in _HEART_COLUMNS if name not in ("slope", "ca", "thal")}
    is_complete = np.isfinite(list(columns.values())).all(axis=0)
    _require(path, "complete rows", is_complete.sum(), rows)
    y = (columns.pop("num") > 0)[is_complete].astype(np.int64)
    one_hot = [columns[name] == level for name, levels in _LATER_LEVELS.items() for level in levels]
    x = np.stack([*(columns[name] for name in columns if name not in _LATER_LEVELS), *one_hot], axis=1)[is_complete]
    strata = y if np.bincount(y, minlength=2).min() > 2 else None
    train, test = train_test_split(np.arange(len(y)), train_size=0.66, random_state=43, stratify=strata)
    return {"train": {"x": x[train], "y": y[train]}, "test": {"x": x[test], "y": y[test]}}


def tcga_brca(folder: Path | None = None) -> Sites:
    """Fed-TCGA-BRCA, from FLamby's `brca.csv` and `train_test_split.csv` in `folder`. The 39 inputs stay unscaled."""
    folder = _folder(folder, "tcga_brca")
    patients = _read(file := folder / "brca.csv", Reading(wanted=("pid", "e", "t")))
    splits = _read(folder / "train_test_split.csv", Reading(wanted=("pid", "fold2")))
    fold_of = dict(zip(splits.texts("pid"), splits.texts("fold2"), strict=True))
    folds = np.array([fold_of.get(patient, "") for patient in patients.texts("pid")])
    inputs = [name for name in patients.columns if name.lower() not in ("pid", "e", "t")]
    _require(file, "inputs", len(inputs), 39)
    values = np.stack([patients.numbers(name) for name in (*inputs, "E", "T")], axis=1)
    _require(file, "complete rows", (np.isfinite(values).all(axis=1) & np.isin(values[:, -2], (0, 1))).sum(), 1096)
    _require(file, "patients that train_test_split.csv lists", np.count_nonzero(folds), 1088)
    arrays = {"x": values[:, :-2], "y": values[:, -2].astype(np.int64), "days": values[:, -1]}
    return {
        region: {
            split: {name: values[folds == f"{split}_{number}"] for name, values in arrays.items()}
            for split in ("train", "test")
        }
        for number, region in enumerate(_REGIONS)
    }


def _folder(stated: Path | None, name: str) -> Path:
    if folder := stated or local_folder(name):
        return folder
    raise SettingError(
        "data.options.folder",
        f"missing. fedsim does not download these files: name their folder, or put them in $FEDSIM_DATA/{name}.",
    )


def _read(path: Path, reading: Reading) -> Written:
    if not path.is_file():
        raise InputError(f"{path}: there is no such file. Set data.options.folder to the folder that has it.")
    table = Table(read_path(path, reading).sheets)
    return Written(table, np.arange(len(table)))


def _require(path: Path, what: str, found: SupportsInt, published: int) -> None:
    """Other rows would be split otherwise, and give results that only look like the benchmark's."""
    if int(found) != published:
        raise InputError(
            f"{path}: it has {int(found):,} {what}, and the published file has {published:,}. Use that one."
        )
