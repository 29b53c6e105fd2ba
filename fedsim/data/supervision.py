"""What is to be predicted: the task, and which column, array or part of an example holds the targets."""

from dataclasses import replace
from typing import Any

import numpy as np

from fedsim.common.errors import SettingError, suggest
from fedsim.data.datasets import NotAsGiven
from fedsim.data.follow_up import read_follow_up
from fedsim.data.labels import Labels, holds_sentences, is_free_text, read_labels, read_responses
from fedsim.data.partitioners import dirichlet, shards
from fedsim.data.sheet import ARRAY_LABEL, Sheet
from fedsim.data.spelling import name_key
from fedsim.data.summaries import Pool
from fedsim.data.table import Table
from fedsim.data.targets import arrays_under, as_numbered, read_own, read_several
from fedsim.data.tokens import MESSAGES, USUAL_RESPONSES, Encoder
from fedsim.data.written import AsWritten
from fedsim.scenario.block import Choice
from fedsim.scenario.data import DataSettings
from fedsim.scenario.plugins import Plugin
from fedsim.tasks import OWN

_WHERE_LABELS_BELONG = "Its labels belong in `y`, in y.npy beside x.npy, or in a folder for each class."
USUAL_LABELS = ("label", ARRAY_LABEL)


def read_supervision(
    table: Table,
    data: DataSettings,
    pool: Pool,
    encoder: Encoder | None,
    as_written: AsWritten | None,
    are_examples: bool,
) -> tuple[Table, Labels]:
    """The rows that have targets, and those. It fills in `data.label` or `data.messages`."""
    if as_written and not as_written.prepared:
        return table, _no_labels(table, data)
    if data.time or data.intervals or data.task == "survival":
        data.label = data.label or next((name for name in USUAL_LABELS if name in table.sheets[0].cells), None)
        return read_follow_up(table, data, pool)
    if _is_generation(table, data, encoder):
        pool.same("task", "generation", "Set data.task in the scenario.")
        return _read_responses(table, data)
    return _read_targets(table, data, pool, are_examples)


def _is_generation(table: Table, data: DataSettings, encoder: Encoder | None) -> bool:
    is_stated = data.task == "generation" or data.messages is not None
    if data.messages and data.task not in (None, "generation"):
        raise SettingError("data.messages", f"dialogues are for generation, but data.task is {data.task}. Remove one.")
    if encoder is None or encoder.image_side:
        if is_stated:
            raise SettingError(
                "model", "generation needs a language model. Use `pretrained`, with one that writes text."
            )
        return False
    if is_stated or data.task or data.targets or data.labels or table.has_arrays:
        return is_stated
    columns = table.sheets[0].cells
    label = data.label or next((name for name in (*USUAL_LABELS, *USUAL_RESPONSES) if name in columns), None)
    if label is None:
        return MESSAGES in columns
    key = table.key(label, "data.label names")
    is_response = label in USUAL_RESPONSES and (data.label is None or holds_sentences(table, key))
    return is_response or is_free_text(table, key)


def _no_labels(table: Table, data: DataSettings) -> Labels:
    """Make blank labels for a client that reads everything itself. `generation` only chooses a pretrained head."""
    if isinstance(data.task, Choice) or data.task not in (None, "none", "generation"):
        task = data.task.name if isinstance(data.task, Choice) else data.task
        raise SettingError("data.task", f"it is {task}, but the method reads the rows in its own way. Remove it.")
    key = name_key(data.label or ARRAY_LABEL)
    if table.has_arrays and all(key in sheet.cells for sheet in table.sheets):
        # Nothing predicts these classes, but the splits and a label skew follow them.
        return Labels(data.task or "none", np.unique(table.categories(key).codes, return_inverse=True)[1])
    return Labels(data.task or "none", np.zeros(len(table), np.int64))


def _read_responses(table: Table, data: DataSettings) -> tuple[Table, Labels]:
    """It fills in `data.label` or `data.messages`."""
    first = table.sheets[0]
    if data.messages and (data.label or data.text):
        raise SettingError(
            "data.messages", "the dialogues hold prompts and responses. Remove data.text and data.label."
        )
    if not data.messages:
        data.label = data.label or next(
            (name for name in (*USUAL_RESPONSES, *USUAL_LABELS) if name in first.cells), None
        )
    if data.label:
        return read_responses(table, table.key(data.label, "data.label names"))
    if not data.messages and MESSAGES not in first.cells:
        raise SettingError("data.label", f"name the column of responses. {suggest('', first.headers.values())}")
    data.messages = data.messages or MESSAGES
    return table, Labels("generation", np.zeros(len(table), np.int64))


def _read_targets(table: Table, data: DataSettings, pool: Pool, are_examples: bool) -> tuple[Table, Labels]:
    """It fills in `data.label`, unless the rows are a Dataset's examples."""
    first, is_own = table.sheets[0], isinstance(data.task, Choice)
    if data.task in ("none", "next-character"):
        return _read_labels(table, data, pool)
    if are_examples:
        data = data.model_copy(update={"label": None})
    if not data.targets:
        data.label = data.label or next((name for name in USUAL_LABELS if name in first.cells | first.arrays), None)
    y = arrays_under(table, key := name_key(data.label or ""))
    if data.targets or first.some_targets or (y is not None and y.shape[1:] not in ((), (1,))):
        return read_several(table, y, data, pool)
    if data.task in ("multilabel", "segmentation"):
        wanted = "several columns in data.label, or a matrix" if data.task == "multilabel" else "a mask for each image"
        raise SettingError("data.task", f"{data.task} needs {wanted}, and {table.origin} has one value a row.")
    if is_own and data.label is None:
        return table, Labels(OWN, np.zeros(len(table), np.int64))
    if is_own and table.parse(table.key(data.label or "", "data.label names")).holds_numbers() and not data.labels:
        return read_own(table, key, y, pool)
    table, labels = _read_labels(table, data.model_copy(update={"task": "classification"}) if is_own else data, pool)
    if not (first.is_raw and labels.task == "classification" and not is_own):
        return table, replace(labels, task=OWN if is_own else labels.task)
    if (numbered := as_numbered(labels)) is None and are_examples:
        raise NotAsGiven("data.source", f"the labels of {table.origin} are no class numbers from 0. Number them.")
    return table, numbered or labels


def _read_labels(table: Table, data: DataSettings, pool: Pool) -> tuple[Table, Labels]:
    """It fills in `data.label`."""
    if data.task == "none":
        data.label = None
        return table, Labels(data.task, np.zeros(len(table), np.int64))
    if data.task == "next-character":
        if len(data.text) != 1 or table.has_arrays:
            raise SettingError("data.text", "next-character learns from one column of text. Name exactly one.")
        has_text = np.array([bool(text) for text in table.texts(table.key(data.text[0], "data.text names"))])
        if not has_text.any():
            raise SettingError("data.text", f"column {data.text[0]!r} is empty. Name another.")
        return table.take(has_text), Labels(data.task, np.zeros(has_text.sum(), np.int64))
    first = table.sheets[0]
    data.label = data.label or next((name for name in USUAL_LABELS if name in first.cells), None)
    if data.label is None:
        columns = list(first.headers.values())[:40]
        hint = _WHERE_LABELS_BELONG if table.has_arrays and not first.x_column else suggest("", columns)
        hint += " To predict the text itself, set data.task to next-character." * (len(data.text) == 1)
        raise SettingError("data.label", f"name the column of {first.origin} to predict. {hint}")
    return read_labels(table, table.key(data.label, "data.label names"), data, pool)


def check_test_labels(labels: Labels, is_test: Any, training: list[Sheet], test: list[Sheet]) -> None:
    if is_test.all():
        raise SettingError("data.label", f"no row of {training[0].origin} has a label. Name another column.")
    if not labels.classes:
        return
    if len(seen := np.flatnonzero(np.bincount(labels.values[~is_test]))) < 2:
        only = labels.classes[seen[0]]
        raise SettingError("data.label", f"every label in {training[0].origin} is {only!r}. Give at least two classes.")
    if test and not np.isin(labels.values[is_test], seen).any():
        raise SettingError(
            "data.test",
            f"none of the labels in {test[0].origin} occurs in {training[0].origin}. "
            "Write them alike, or map them with data.labels.",
        )


def require_label_to_skew(labels: Labels, partitioner: Plugin) -> None:
    if (
        partitioner.code.target in (dirichlet, shards)
        and (labels.described or labels.task == OWN)
        and not labels.values.any()
    ):
        raise SettingError(
            "partition", f"{partitioner.code.name} needs a label for each row. Name one in data.label, or use iid."
        )
