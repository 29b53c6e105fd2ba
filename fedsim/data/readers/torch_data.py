"""A torch Dataset or DataLoader as a sheet."""

import logging
from typing import Any

import numpy as np
from torch.utils import data

from fedsim.common.errors import InputError, blaming, describe
from fedsim.common.randomness import keyed_globals
from fedsim.data.readers.arrays import array_sheet, as_array
from fedsim.data.sheet import ARRAY_LABEL, GivenDataset, Reading, Sheet

logger = logging.getLogger("fedsim")


def is_torch_data(value: Any, reading: Reading) -> bool:
    """Whether to read a value as a Dataset: it has a length and an index, and fedsim has no other reader for it."""
    if isinstance(value, data.Dataset | data.DataLoader):
        return True
    if isinstance(value, list):
        if len(value) > 2 and isinstance(value[0], tuple | list):
            return True
        return (reading.has_collate or reading.has_own_task) and bool(value) and isinstance(value[0], dict)
    if hasattr(value, "with_transform"):  # Hugging Face's
        is_formatted = getattr(value, "format", {}).get("type") in ("custom", "torch")
        return hasattr(value, "features") and (reading.has_collate or (reading.has_own_task and is_formatted))
    is_container = isinstance(value, tuple | str | bytes) or any(hasattr(value, name) for name in ("keys", "shape"))
    return not is_container and hasattr(value, "__getitem__") and hasattr(value, "__len__")


def read_torch_data(value: Any, origin: str, reading: Reading) -> Sheet:
    given = _from_loader(value, origin) if isinstance(value, data.DataLoader) else GivenDataset(value)
    if isinstance(given.examples, data.IterableDataset):
        logger.info("%s can only be iterated, so its examples are read once and held in memory.", origin)
        with blaming("data.source", f"reading {origin}"), keyed_globals(0, "data function"):
            given = given._replace(examples=list(iter(given.examples)))
    if not (rows := len(given.examples)):
        raise InputError(f"{origin}: it has no examples. Give it some, or leave it out.")
    sheet = Sheet(origin, "data", rows, {}, {}, x=np.empty((rows, 0)), dataset=given)
    return sheet if reading.keeps_datasets else as_arrays(sheet, reading)


def _from_loader(loader: data.DataLoader[Any], origin: str) -> GivenDataset:
    """A sampler may be all that keeps training and test examples apart, so none is passed over."""
    examples, sampler = loader.dataset, loader.sampler
    collate = None if loader.collate_fn is data.default_collate else loader.collate_fn
    if isinstance(sampler, data.SubsetRandomSampler | list | range):
        examples = data.Subset(examples, list(getattr(sampler, "indices", sampler)))
    elif not isinstance(examples, data.IterableDataset):
        is_each_once = type(sampler) in (data.RandomSampler, data.SequentialSampler)
        if not is_each_once or getattr(sampler, "replacement", False) or len(sampler) != len(examples):  # type: ignore[arg-type]
            raise InputError(
                f"{origin}: its {type(sampler).__name__} chooses the examples, but fedsim draws the batches. Give its "
                "Dataset or a Subset of that, and weight the classes with train.class_weights."
            )
    if loader.batch_size is None:
        raise InputError(f"{origin}: it has no batch_size, but fedsim draws the batches. Give it one, or its Dataset.")
    return GivenDataset(examples, collate, loader.batch_size)


def as_arrays(sheet: Sheet, reading: Reading) -> Sheet:
    """Read each of a Dataset's examples once, as a pair of an input and a label."""
    assert sheet.dataset
    try:
        pairs = [sheet.dataset.examples[row] for row in range(sheet.rows)]
        x, y = (np.stack([as_array(pair[side]) for pair in pairs]) for side in (0, 1))
    except (ValueError, TypeError, LookupError) as error:
        problem = f"its rows are not (input, label) pairs of one shape: {describe(error)}."
        raise InputError(f"{sheet.origin}: {problem}") from error
    return array_sheet(sheet.origin, sheet.site, x, {ARRAY_LABEL: y}, reading.is_raw, shares_site=sheet.shares_site)
