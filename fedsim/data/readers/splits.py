"""A source's own training, validation and test splits."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from fedsim.common.errors import InputError
from fedsim.data.readers.decoded import in_one_shape
from fedsim.data.sheet import Reading, Sheet, Source
from fedsim.data.spelling import name_key

TRAIN = "train"
SPLITS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
    **dict.fromkeys(("dev", "validation", "val", "valid"), "validation"),
}
"""By each name that a split may have."""


def read_splits(splits: Iterable[str], read: Callable[[str, Reading], list[Sheet]], reading: Reading) -> Source:
    """Where there is no test split, the validation split takes its place."""
    training = read(TRAIN, reading)
    held = {split: read(split, like_training(reading, training)) for split in sorted(set(splits) - {TRAIN})}
    test, validation = held.get("test", []), held.get("validation", [])
    return Source(training, test, validation) if test else Source(training, validation)


def like_training(reading: Reading, training: list[Sheet]) -> Reading:
    """How to read held-out rows so that their inputs are from the same column, and their images of the same shape."""
    x, column = training[0].x, training[0].x_column
    if x is None or column:
        reading = replace(reading, kept=(name_key(column),) if column else ())
    return replace(reading, image_shape=x.shape[1:]) if x is not None and x.ndim == 4 else reading


def together(parts: Sequence[Source]) -> Source:
    """Files that all have one name, as in north/data.csv and south/data.csv, take the names of their folders."""
    if len({bool(part.test) for part in parts}) > 1:
        split, whole = (next(part for part in parts if bool(part.test) is has_test) for has_test in (True, False))
        raise InputError(
            f"{whole.sheets[0].origin}: it has no test split, but {split.test[0].origin} is one. Give every part "
            "one, or list the training files in data.source and the test files in data.test."
        )
    splits = [[sheet for part in parts for sheet in getattr(part, split)] for split in ("sheets", "test", "validation")]
    if len({sheet.site for sheet in splits[0]}) == 1 < len({sheet.folder for sheet in splits[0]}):
        splits = [[replace(one, site=one.folder.name) if one.folder else one for one in split] for split in splits]
    sheets, test, validation = in_one_shape(splits)
    return Source(sheets, test, validation)
