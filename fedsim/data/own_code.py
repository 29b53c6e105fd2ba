"""The user's code that the `data` block names: a task, a transform and a collate function."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fedsim.data.examples import Examples
from fedsim.scenario import plugins
from fedsim.scenario.block import Choice
from fedsim.scenario.data import DataSettings
from fedsim.scenario.document import Document
from fedsim.scenario.plugins import Plugin

_TRAINING = "training"
"""The argument by which a transform asks whether an example is a training one."""


def data_plugins(data: DataSettings, document: Document) -> dict[str, Plugin]:
    """Find the code that the `data` block names, by key."""
    found = {}
    for name in ("task", "transform", "collate"):
        if isinstance(choice := getattr(data, name), Choice):
            key = f"data.{name}"
            code = plugins.find_code(key, choice.name, document.folder_of(f"{key}.name"), key, entries={})
            found[name] = plugins.configure(key, code, choice, document, (_TRAINING,), takes=name != "task")
    return found


def plain_examples(found: dict[str, Plugin], data: DataSettings, precision: str) -> Examples:
    """Make the `Examples` with the scenario's transform and collate function, and no Dataset yet."""
    transform, collate = (found[name].function() if name in found else None for name in ("transform", "collate"))
    if transform is not None:
        is_told = _TRAINING in inspect.signature(getattr(transform, "forward", transform)).parameters
        transform = partial(_transformed, transform, is_told)
    return Examples(getattr(torch, precision), (), transform, collate, data.label)


def _transformed(transform: Callable[..., Any], is_told: bool, example: Any, is_training: bool) -> Any:
    return transform(example, training=is_training) if is_told else transform(example)
