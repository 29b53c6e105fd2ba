"""Targets that are more than one class or number for each row, and those of the user's own task."""

import logging
from collections.abc import Iterable

import numpy as np

from fedsim.common.errors import InputError, SettingError
from fedsim.data.inputs import raw_type
from fedsim.data.labels import MAX_CLASSES, Labels, leaning, strata_of_several
from fedsim.data.mapping import Array
from fedsim.data.summaries import Holdings, Pool
from fedsim.data.table import ABSENT, Table
from fedsim.scenario.block import Choice
from fedsim.scenario.data import DataSettings
from fedsim.tasks import OWN, Targets
from fedsim.tasks.segmentation import VOID

logger = logging.getLogger("fedsim")

_MOST_IN_A_MASK = 32
"""An image of floats with no more values than this, all of them whole, is a mask."""


def arrays_under(table: Table, key: str) -> Array | None:
    """The array of that name beside every sheet's inputs, if they have one."""
    sheets = [sheet for sheet in table.sheets if sheet.rows]
    if not any(key in sheet.arrays for sheet in sheets):
        return None
    shapes = [sheet.arrays[key].shape[1:] if key in sheet.arrays else None for sheet in sheets]
    for sheet, shape in zip(sheets, shapes, strict=True):
        if shape != shapes[0]:
            raise InputError(f"{sheet.origin}: its {key} is not shaped like that of {table.origin}. Save both alike.")
    parts = [sheet.arrays[key][slice(None) if sheet.rows_of_x is None else sheet.rows_of_x] for sheet in sheets]
    return np.concatenate(parts) if parts[1:] else parts[0]


def read_several(table: Table, y: Array | None, data: DataSettings, pool: Pool) -> tuple[Table, Labels]:
    """From the array `y`, from the columns in `data.targets`, or from a sample of a Dataset's targets."""
    names, sample = data.targets, table.sheets[0].some_targets
    if names:
        y = np.column_stack([_column(table, table.key(name, "data.label names")) for name in names])
    # A sample may hold only empty targets, such as the boxes of images without objects, which an own task can take.
    if not (y.size if y is not None else isinstance(data.task, Choice) or any(each.size for each in sample)):
        raise InputError(f"{table.origin}: its targets are empty arrays. Give at least one value for each row.")
    if y is not None and y.dtype.kind == "f":
        table, y = _complete_rows(table, y)
    values = np.unique(np.concatenate([np.unique(each) for each in sample]) if y is None else y)
    shape = _common_shape(sample) if y is None else y.shape[1:]
    could_be_mask = len(shape) > 1 and len(values) <= _MOST_IN_A_MASK and (values == np.floor(values)).all()
    is_whole = values.dtype.kind != "f" or bool(could_be_mask or np.isin(values, (0, 1)).all())
    task = OWN if isinstance(data.task, Choice) else data.task
    task = task or _infer(table.origin, y, values, len(shape), is_whole)
    pool.same("task", task, "Set data.task in the scenario.")
    described = Targets(shape=list(shape))
    if task == "segmentation":
        described.names = data.classes or _mask_classes(sample if y is None else y, pool)
    elif task in ("multilabel", "regression") and (y is not None or len(shape) > 1):
        described.names = names or [str(number) for number in range(shape[0])] * (len(shape) == 1)
    elif task != OWN:
        raise SettingError("data.task", f"{task} does not fit targets of shape {shape}. Remove it, or give a Task.")
    if task == "multilabel" and (len(shape) > 1 or values.min() < 0 or values.max() > 1):
        raise SettingError("data.task", f"multilabel needs a row of 0 and 1, and {table.origin} has other targets.")
    strata = np.zeros(len(table), np.int64) if y is None else strata_of_several(task, y)
    return table, Labels(task, strata, targets=y, described=described)


def _common_shape(sample: list[Array]) -> tuple[int, ...]:
    """Give the targets' shape, with 0 for an axis whose length varies, so that it reveals no single example."""
    return tuple(lengths[0] * (len(set(lengths)) == 1) for lengths in zip(*(y.shape for y in sample), strict=False))


def _column(table: Table, key: str) -> Array:
    """Numbers, or 1 and 0 for words such as yes and no."""
    if table.parse(key).holds_numbers():
        table.numbers(key)
        return table.measurements(key).values
    found = table.categories(key)
    leanings = [leaning(found.name(code)) for code in range(len(found.keys))]
    if 0 in leanings:
        row = int((found.codes == leanings.index(0)).argmax())
        raise table.fault_at(key, row, "is neither a number nor a yes or no, as one of several targets must be.")
    return np.where(found.codes == ABSENT, np.nan, np.array([*leanings, 0])[found.codes] > 0)


def _complete_rows(table: Table, y: Array) -> tuple[Table, Array]:
    rows = y.reshape(len(y), -1)
    keep = np.asarray(np.isfinite(rows).all(axis=1))
    if not keep.any():
        raise InputError(f"{table.origin}: no row has all its targets. Fill them in, or name fewer.")
    if not keep.all():
        message = "%s: a target is missing. Rows without all of them are left out: %d in all."
        logger.warning(message, table.where(int(keep.argmin())), np.count_nonzero(~keep))
    largest = np.finfo(np.float32).max
    if (is_huge := keep & ((rows.max(axis=1) > largest) | (rows.min(axis=1) < -largest))).any():
        raise InputError(f"{table.where(int(is_huge.argmax()))}: a target is too large for float32. Rescale or fix it.")
    return table.take(keep), y if keep.all() else y[keep]


def _infer(origin: str, y: Array | None, values: Array, axes: int, is_whole: bool) -> str:
    if not is_whole:
        return "regression"
    if axes > 1:
        return "segmentation"
    if y is None or not np.isin(values, (0, 1)).all():
        raise SettingError(
            "data.task", f"{origin} has several whole numbers for each row. Set it to regression, or give a Task."
        )
    if (y.sum(axis=1) == 1).all():
        raise SettingError(
            "data.task",
            f"each row of {origin} has just one of its labels. For one-hot rows use y.argmax(1), and for mixed ones "
            "give a Task. Otherwise set it to multilabel.",
        )
    return "multilabel"


def _mask_classes(masks: Iterable[Array], pool: Pool) -> list[str]:
    """A real site names a class only if enough of its masks have it. `data.classes` lists any others."""
    tops = np.array([(mask[mask != VOID].max(initial=0), (mask == VOID).any()) for mask in masks], np.int64)
    white = pool.count_rows("masks of 0 and 255", int(np.count_nonzero((tops == (0, 1)).all(axis=1))))
    highest = pool.largest("highest class of a mask", tops[:, 0].clip(min=0))
    pool.settle()
    return ["0", str(VOID)] if white and not highest else list(map(str, range(max(highest, 1) + 1)))


def read_own(table: Table, key: str, y: Array | None, pool: Pool) -> tuple[Table, Labels]:
    """Numbers for the user's own task, which gets them as they are. Whole ones from 0 count as classes."""
    values = table.numbers(key) if table.has_arrays else table.measurements(key).values
    table, values = _complete_rows(table, values) if y is None else (table, values)
    are_floats = values != np.floor(values) if y is None else np.full(len(values), y.dtype.kind == "f")
    has_floats = pool.count_rows("labels that are floats", int(np.count_nonzero(are_floats))) or are_floats.any()
    numbers = np.where(are_floats | (values < 0), MAX_CLASSES, values.clip(max=MAX_CLASSES)).astype(np.int64)
    highest = pool.largest("highest label", numbers)
    pool.settle()
    described = Targets(shape=[], names=list(map(str, range(highest + 1))) if highest < MAX_CLASSES else [])
    strata = numbers if numbers.max() < MAX_CLASSES else Labels("regression", np.nan_to_num(values)).strata()
    targets = values.astype(np.float64 if has_floats else np.int64) if y is None else y
    return table, Labels(OWN, strata, targets=targets, described=described)


def as_numbered(labels: Labels) -> Labels | None:
    """Give each class its own number as its index, as the user's network expects. None unless they count from 0."""
    numbers = [{"true": 1, "false": 0}.get(label, label) for label in labels.classes]
    if not all(type(number) is int and 0 <= number < MAX_CLASSES for number in numbers):
        return None
    return Labels(labels.task, np.array(numbers)[labels.values], list(range(max(numbers) + 1)))


def prepared_targets(labels: Labels, holdings: Holdings, precision: str, is_raw: bool) -> Array:
    """Each entry of a regression's vector is standardised, unless it is raw."""
    if (y := labels.targets) is None:
        return labels.values
    described = labels.described
    if labels.task != "regression" or not described or not described.names:
        return y.astype(precision if labels.task == "regression" else raw_type(y.dtype, precision), copy=False)
    described.means, described.spreads = [0.0] * y.shape[1], [1.0] * y.shape[1]
    scaled = y.astype(precision)
    for index, name in enumerate(described.names) if not is_raw else ():
        scaling = holdings.scaling(f"the target {name!r}", column := y[:, index].astype(np.float64))
        described.means[index], described.spreads[index] = scaling.mean, (spread := scaling.spread or 1.0)
        scaled[:, index] = holdings.scaled_targets((column - scaling.mean) / spread, scaling)
    return scaled
