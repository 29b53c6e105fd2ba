"""Data that is already in memory: a DataFrame, arrays, a torch Dataset or a Hugging Face one."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from fedsim.common.errors import InputError, describe
from fedsim.data.readers.arrays import array_sheet, as_array
from fedsim.data.readers.hugging_face import read_dataset
from fedsim.data.readers.records import column_of, read_records
from fedsim.data.readers.splits import SPLITS, TRAIN, read_splits
from fedsim.data.readers.torch_data import is_torch_data, read_torch_data
from fedsim.data.sheet import ARRAY_LABEL, Reading, Sheet, Source, make_sheet

logger = logging.getLogger("fedsim")


def read_object(value: Any, origin: str, reading: Reading) -> Source:
    if not (isinstance(value, Mapping) and TRAIN in value):
        return Source([_read_split(value, origin, reading)])
    if others := [str(name) for name in value if name not in SPLITS]:
        logger.info(
            "%s: not read, because they are not training, validation or test splits: %s.", origin, ", ".join(others)
        )

    def read(split: str, reading: Reading) -> list[Sheet]:
        sheets = [_read_split(value[name], f"{origin}, {name}", reading) for name in value if SPLITS.get(name) == split]
        return [sheet for sheet in sheets if split == TRAIN or not _is_withheld(sheet, reading)]

    return read_splits((SPLITS[name] for name in value if name in SPLITS), read, reading)


def _is_withheld(split: Sheet, reading: Reading) -> bool:
    """Benchmarks often withhold the labels of their test split."""
    return any(key in split.cells and split.cells[key].null_count == split.rows for key in reading.wanted)


def _read_split(value: Any, origin: str, reading: Reading) -> Sheet:
    if is_torch_data(value, reading):
        return read_torch_data(value, origin, reading)
    libraries = {base.__module__.partition(".")[0] for base in type(value).__mro__}
    if "pandas" in libraries and hasattr(value, "columns"):
        columns = ((str(name), _from_pandas(values, reading)) for name, values in value.items())
        return make_sheet(origin, "data", columns, len(value), place=lambda row: f"index {value.index[row]}")
    if "datasets" in libraries and hasattr(value, "column_names") and hasattr(value, "__len__"):
        return read_dataset(value, origin, reading)
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return read_records({f"item {number}": row for number, row in enumerate(value, 1)}, origin, "data", reading)
    try:
        if isinstance(value, np.ndarray | torch.Tensor):
            value = {"x": value}
        if isinstance(value, tuple | list) and len(value) == 2:
            value = {"x": value[0], ARRAY_LABEL: value[1]}
        if isinstance(value, Mapping) and "x" in value:
            arrays = {str(name): as_array(values) for name, values in value.items()}
            return array_sheet(origin, "data", arrays.pop("x"), arrays, reading.is_raw)
    except (ValueError, TypeError, LookupError) as error:
        raise InputError(f"{origin}: its rows are not (input, label) pairs of one shape: {describe(error)}.") from error
    raise InputError(
        f"{origin}: this {type(value).__name__} is not data that can be read. Give (x, y) arrays, a DataFrame, "
        "a torch or Hugging Face Dataset, or {'train': ..., 'test': ...} of those."
    )


def _from_pandas(series: Any, reading: Reading) -> pa.Array:
    with suppress(pa.ArrowException, OverflowError):
        column = pa.array(series, from_pandas=True)
        may_hold_numbers = series.dtype == object and pa.types.is_temporal(column.type)  # as days since 1970
        if reading.as_format_1 or not may_hold_numbers:
            return column
    return column_of(series.astype(object).where(series.notna(), None).tolist(), reading)
