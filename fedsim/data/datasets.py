"""Torch Datasets as the rows of a run. Only their labels are read beforehand, and only if something needs them."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from fedsim.common.errors import CODE_FAILURES, InputError, SettingError, describe
from fedsim.common.parts import tensors_sha256
from fedsim.common.randomness import globals_position, keyed_globals
from fedsim.data.batch import BatchForm, inputs_of, leaves_of, target_key, target_of
from fedsim.data.examples import Examples, LazyRows
from fedsim.data.federated import Partition, Rows
from fedsim.data.indices import Indices
from fedsim.data.partitioners import Sites, iid
from fedsim.data.readers.arrays import array_sheet, channels_first
from fedsim.data.readers.torch_data import as_arrays
from fedsim.data.sheet import ARRAY_LABEL, Reading, Sheet
from fedsim.data.tokens import Encoder
from fedsim.data.written import AsWritten
from fedsim.scenario.block import Choice
from fedsim.scenario.data import DataSettings
from fedsim.scenario.plugins import Plugin
from fedsim.scenario.schema import Settings
from fedsim.tasks import OWN

logger = logging.getLogger("fedsim")

_TRIED = 32
"""Examples that are read to find their form, and whose digest a resumed run compares."""


class NotAsGiven(SettingError):
    """A Dataset's examples are of no use as they are, and might be once converted as arrays are."""


@dataclass(frozen=True)
class Sample:
    """Some examples from all over the rows, each as a batch of one."""

    batches: list[Any]
    draws: bool
    digest: str
    """Empty if the examples differ each time, even under one seed."""

    @classmethod
    def of(cls, held: Rows, examples: Examples, origin: str, is_training: bool = True) -> "Sample":
        digests = []
        for _ in range(2):
            batches, draws = _read_some(held, examples, origin, _TRIED, is_training)
            digests.append(_digest(batches))
        return cls(batches, draws or digests[0] != digests[1], digests[0] if digests[0] == digests[1] else "")


def _evenly(count: int, most: int) -> Indices:
    """Up to `most` numbers below `count`, evenly spaced from the first to the last."""
    return np.unique(np.linspace(0, count - 1, most).astype(np.int64))


def _read_some(
    held: Rows, examples: Examples, origin: str, most: int, is_training: bool = True
) -> tuple[list[Any], bool]:
    """Each as a batch of one, and whether reading them drew from the global generators."""
    with keyed_globals(0, "sample of examples"):
        position = globals_position()
        batches = [_read_one(held, row, examples, origin, is_training) for row in _evenly(len(held), most)]
        return batches, globals_position() != position


def _read_one(held: Rows, row: int, examples: Examples, origin: str, is_training: bool = True) -> Any:
    one = held.take(np.array([row]))
    index, step = int(one.x[0, 1]) if examples.datasets else row, "reading"
    try:
        example, step = examples.example(one.x[0], one.y[0], is_training), "collating"
        return examples.collated([example])
    except CODE_FAILURES as error:
        problem = f"{step} example {index} of {origin} failed: {describe(error).rstrip('.')}."
        if step == "collating" and not examples.collate:
            raise NotAsGiven("data.source", f"{problem} Give tensors, or name a data.collate.") from error
        if step == "reading" and not examples.datasets:
            raise SettingError("data.transform", f"{problem} It must take a pair (x, y), and return one.") from error
        raise SettingError("data.source", problem) from error


def _digest(batches: list[Any]) -> str:
    leaves = leaves_of(batches)
    dense = {str(n): leaf for n, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.layout == torch.strided}
    plain = [leaf for leaf in leaves if isinstance(leaf, str | int | float)]
    return sha256(f"{tensors_sha256(dense)} {plain}".encode()).hexdigest()


def read_once(sheets: Sequence[Sheet], reading: Reading, reason: str) -> list[Sheet]:
    """Turn each Dataset into arrays. `reason` names the setting that needs arrays."""
    found = []
    for sheet in sheets:
        with keyed_globals(0, "data function"):
            position = globals_position()
            found.append(as_arrays(sheet, reading) if sheet.dataset else sheet)
            if globals_position() != position:
                raise InputError(
                    f"{sheet.origin}: it changes its examples at random, but {reason} reads each only once, which "
                    "would freeze them. Remove that, or move the random changes from the Dataset to data.transform."
                )
    return found


def examples_of(sheets: Sequence[Sheet], plain: Examples) -> Examples:
    """Collect the Datasets that the sheets stand for, and their collate function."""
    given = [sheet.dataset for sheet in sheets if sheet.dataset]
    for sheet in sheets:
        if sheet.dataset is None:
            other = next(each for each in sheets if each.dataset)
            raise InputError(
                f"{sheet.origin}: it is not a torch Dataset, but {other.origin} is. Give both in one form."
            )
        if not plain.collate and _code_of(sheet.dataset.collate) != _code_of(given[0].collate):
            raise InputError(f"{sheet.origin}: it and {sheets[0].origin} have different collate functions. Use one.")
    return replace(plain, datasets=[each.examples for each in given], collate=plain.collate or given[0].collate)


def _code_of(function: Any) -> Any:
    return getattr(function, "__code__", type(function))


def _labelled(sheets: Sequence[Sheet], examples: Examples, needs_labels: bool) -> tuple[list[Sheet], Examples]:
    """Sheets whose `x` finds each example, with the examples' targets as `y`. Large ones, such as masks, stay unread,
    and a sample stands for them."""
    helds = [numbered(number, sheet.rows) for number, sheet in enumerate(sheets)]
    origin, label = sheets[0].origin, examples.label
    spread = _evenly(len(sheets), _TRIED).tolist()
    each = max(_TRIED // len(spread), 4)
    sample = [batch for n in spread for batch in _read_some(helds[n], examples, sheets[n].origin, each)[0]]
    if isinstance(sample[0], Mapping):
        label = _told(origin, target_key, sample[0], label) if needs_labels or label else _usual_key(sample[0])
    examples = replace(examples, label=label)
    targets = [_told(origin, _target, batch, label) for batch in sample] if needs_labels else []
    is_small = bool(targets) and targets[0].ndim < 2 and len({target.shape for target in targets}) == 1
    found = []
    for sheet, held in zip(sheets, helds, strict=True):
        columns = {ARRAY_LABEL: _labels(held, examples, sheet.origin)} if is_small else {}
        made = array_sheet(sheet.origin, sheet.site, held.x.numpy(), columns, is_raw=True)
        found.append(replace(made, shares_site=sheet.shares_site, some_targets=[] if is_small else targets))
    return found, examples


def numbered(dataset: int, rows: int) -> Rows:
    """The held rows of a whole Dataset."""
    return Rows(torch.stack([torch.full((rows,), dataset), torch.arange(rows)], dim=1), torch.zeros(rows))


def _usual_key(batch: Any) -> str | None:
    try:
        return target_key(batch, None)
    except LookupError:
        return None


def _told(origin: str, function: Any, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (LookupError, TypeError, ValueError) as error:
        raise SettingError("data.source", f"in {origin}, {error.args[0]}.") from None


def _target(batch: Any, label: str | None) -> NDArray[Any]:
    """Give the target of a batch that holds one example."""
    return np.asarray(target_of(batch, label))[0]  # type: ignore[no-any-return]


def _labels(held: Rows, examples: Examples, origin: str) -> NDArray[Any]:
    """From the Dataset's own list of them if a sample agrees with it, and else from one pass over it."""

    def read(rows: Any) -> NDArray[Any]:
        with keyed_globals(0, "labels"):
            found = [
                _told(origin, _target, _read_one(held, row, examples, origin, False), examples.label) for row in rows
            ]
        if odd := [row for row, target in zip(rows, found, strict=True) if target.shape != found[0].shape]:
            raise SettingError(
                "data.task", f"the target of example {odd[0]} of {origin} has another shape. Give a Task."
            )
        return np.stack(found)

    listed = _listed_labels(examples.datasets[int(held.x[0, 0])])
    if listed is not None and len(listed) == len(held) and listed.ndim < 3:
        # One of each label too, in case the Dataset renames some as it reads them.
        firsts = np.unique(listed, return_index=True, axis=0)[1][: 64 * _TRIED if listed.dtype.kind in "iu" else _TRIED]
        rows = np.union1d(_evenly(len(held), _TRIED), firsts)
        if np.array_equal(tried := read(rows), listed[rows]):
            return listed.astype(tried.dtype)
    return read(range(len(held)))


def _listed_labels(dataset: Any) -> NDArray[Any] | None:
    if isinstance(dataset, Subset):
        listed = _listed_labels(dataset.dataset)
        return None if listed is None else listed[np.asarray(dataset.indices)]
    if isinstance(dataset, ConcatDataset):
        parts: Any = list(map(_listed_labels, dataset.datasets))
        are_alike = all(part is not None and part.shape[1:] == parts[0].shape[1:] for part in parts)
        return np.concatenate(parts) if are_alike else None
    given = dataset.tensors[-1] if isinstance(dataset, TensorDataset) else None
    for name in ("targets", "labels"):
        given = getattr(dataset, name, None) if given is None else given
    try:
        listed = np.asarray(given)
    except (TypeError, ValueError, RuntimeError):
        return None
    return listed if listed.ndim and listed.dtype.kind in "biuf" else None


def read_on_demand(partition: Partition, examples: Examples, origin: str, batch_size: int | None) -> Partition:
    """The same rows, passed through `examples` at each use. It fills in the form of the batches."""
    dataset, preparation = partition.dataset, partition.preparation
    sample = Sample.of(dataset.train, examples, origin)
    inputs = [inputs_of(batch, examples.label) for batch in sample.batches]
    forms = {(x.shape[1:], x.dtype) if isinstance(x, Tensor) else None for x in inputs}
    first = sample.batches[0]
    preparation.form = form = BatchForm(fields=len(first) if isinstance(first, tuple | list) else None)
    form.batch_size = batch_size
    if len(forms) == 1 and (steady := forms.pop()) and not examples.collate:
        form.shape, form.dtype = list(steady[0]), str(steady[1]).removeprefix("torch.")
    if examples.datasets:
        preparation.shape, preparation.label = form.shape or [], examples.label
    if not sample.digest:
        message = "%s draws from a generator of its own, so the run will not repeat. Draw from torch's or numpy's."
        logger.warning(message, origin)
    if len(dataset.test) and Sample.of(dataset.test, examples, origin, is_training=False).draws:
        logger.info("The test examples are changed at random too. For stable metrics, use a test set without that.")

    reason = None
    if sample.draws:
        reason = "the examples are changed at random, and a client's draws must be its own"
    elif form.shape is None or (preparation.task == OWN and form.fields != 2):
        reason = "the batches are of your own form"
    scalar = {"classification": torch.int64, "regression": examples.dtype}.get(preparation.task)
    examples = replace(examples, fallback_reason=reason, scalar_target=None if preparation.targets else scalar)
    splits = {name: getattr(dataset, name) for name in ("train", "validation", "test")}
    lazy = {name: LazyRows(rows, examples, name == "train") for name, rows in splits.items()}
    return partition.with_dataset(**lazy, fingerprint=sample.digest)


def require_stackable(rows: Rows, batch_size: int | str) -> None:
    """Padding would change what a network computes, so it is the user's to do."""
    if not isinstance(rows, LazyRows) or rows.examples.collate or batch_size == 1:
        return
    try:
        with keyed_globals(0, "sample of examples"):
            rows.take(np.arange(len(rows))[rows.passes(_TRIED)[0]]).batch  # noqa: B018
    except RuntimeError as error:
        problem = f"the examples differ in shape ({describe(error)}). Name a function that pads them."
        raise SettingError("data.collate", problem) from error


def would_convert(rows: Rows | None) -> bool:
    """Whether these inputs would have another type or other axes as arrays that are not raw."""
    x = rows.x if rows else None
    return isinstance(x, Tensor) and (not x.is_floating_point() or channels_first(x.numpy()).shape != x.shape)


def needs_arrays(settings: Settings, encoder: Encoder | None, as_written: AsWritten | None) -> str | None:
    """What keeps a Dataset from being read on demand."""
    data, shifts = (
        settings.data,
        settings.partition.model_dump(include={"rotate", "noise", "concepts"}, exclude_defaults=True),
    )
    needs = {f"data.{key}": getattr(data, key) for key in ("normalize", "augment", "labels")}
    needs |= {f"partition.{key}": True for key in shifts}
    needs |= {"data.raw: false": data.raw is False, "a pretrained model": encoder, "the method": as_written}
    needs |= {"the attack": settings.attack and not settings.attack.alters_updates}
    return next((what for what, is_so in needs.items() if is_so), None)


def with_labels(
    sheets: list[Sheet], examples: Examples, data: DataSettings, partitioner: Plugin
) -> tuple[list[Sheet], Examples]:
    """Read the Datasets' labels if they are needed. The user's own task needs none, but a partition may."""
    if not isinstance(data.task, Choice):
        return _labelled(sheets, examples, data.task != "none")
    if partitioner.code.target not in (Sites, iid):
        with suppress(SettingError):
            return _labelled(sheets, examples, True)
    return _labelled(sheets, examples, False)
