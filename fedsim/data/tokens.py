"""Text as the tokens of a model that brings its own tokenizer."""

import json
import logging
from collections.abc import Collection, Sequence
from datetime import date
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedsim.common.errors import InputError, SettingError, brief, suggest
from fedsim.data import sheet
from fedsim.data.indices import Indices
from fedsim.data.table import Table
from fedsim.scenario.data import DataSettings
from fedsim.tasks import IGNORED

logger = logging.getLogger("fedsim")

PADDING = -1
"""The token id that pads a short row."""
PROMPT, EARLIER = 0, 1
"""The marks of a dialogue's tokens in a prompt, and in the model's earlier turns."""
RESPONSE = 2
"""The mark of the tokens in a dialogue's last response."""
MESSAGES = "messages"
"""The usual name of a column of dialogues."""
USUAL_RESPONSES = ("output", "response", "completion", "answer")
"""The usual names of a column of responses."""
_USUAL_TEXTS = ("instruction", "prompt", "question", "text", "sentence")
_USUAL_CONTEXTS = ("input", "context")
_ROWS_AT_ONCE = 4096

Dialogue = list[dict[str, str]]
"""A list of turns, each a dict with a `role` and a `content`."""


class Tokens(NamedTuple):
    ids: list[int]
    marks: list[int]
    """For each token, which text of a pair it is from, or its part in a dialogue."""
    is_cut: bool


class Encoder:
    """The interface through which a pretrained model turns texts and dialogues into its own tokens.

    Attributes:
        image_side: For a model of images, the side of its square input in pixels. Such a model takes pixels from 0 to
            1, and no text.
    """

    image_side: int | None = None

    def pinned(self) -> dict[str, Any]:
        """Give the model's options as they were resolved, for the stored scenario."""
        return {}

    def as_format_1(self, day: date) -> "Encoder":
        """Give an encoder that encodes dialogues as for a run of stored format 1 that began on this day."""
        return self

    def encode_texts(self, columns: Sequence[Sequence[str]]) -> list[Tokens]:
        """Tokenize one column of texts, or two columns as pairs. Each row gets `ids`, `marks` and `is_cut`."""
        raise NotImplementedError

    def encode_dialogues(self, dialogues: Sequence[Dialogue]) -> list[Tokens]:
        """Tokenize dialogues. Each token's mark says whether it is in the prompt or in a response."""
        raise NotImplementedError

    def decode(self, ids: Sequence[int]) -> str:
        """Turn token ids back into text."""
        raise NotImplementedError

    def vocabulary(self) -> list[str]:
        """List the text of each token, by id. A token that only frames or pads a text has empty text."""
        raise NotImplementedError


def text_columns(table: Table, data: DataSettings, reserved: Collection[str]) -> list[str]:
    """The columns that the model reads: those of `data.text`, or else those with the usual names."""
    if table.has_arrays:
        raise SettingError("model.path", f"it is a model of text, but {table.origin} holds arrays. Name another.")
    first = table.sheets[0]
    free = {key: header for key, header in first.headers.items() if key not in reserved}
    usual = [[name for name in names if name in free][:1] for names in (_USUAL_TEXTS, _USUAL_CONTEXTS)]
    names = [data.messages] if data.messages else data.text or usual[0] + usual[1] * (data.task == "generation")
    if not names:
        raise SettingError("data.text", f"name the column of {first.origin} to read. {suggest('', free.values())}")
    if len(names) > 2 and data.task != "generation":
        raise SettingError("data.text", f"it names {len(names)} columns, but the model reads one text or a pair.")
    keys = [table.key(name, f"data.{'messages' if data.messages else 'text'} names") for name in names]
    if unused := [header for key, header in free.items() if key not in keys]:
        logger.info("The model reads only %s, and not %s.", brief(list(names)), brief(unused))
    return [table.header(key) for key in keys]


def encode_texts(table: Table, columns: list[str], rows: Indices, encoder: Encoder) -> tuple[NDArray[np.int32], int]:
    """(rows, 2, tokens) with each token's id and mark, and how many rows were cut."""
    texts = [table.texts(table.key(name, "the model needs")) for name in columns]
    return _stacked(
        table, [encoder.encode_texts([[own[row] for row in part] for own in texts]) for part in _parts(rows)]
    )


def encode_dialogues(
    table: Table, dialogues: list[Dialogue], rows: Indices, encoder: Encoder
) -> tuple[NDArray[np.int32], int]:
    """Tokenize some dialogues into one padded array.

    Args:
        table: The table that they are from, for errors.
        dialogues: A dialogue for each row of the table.
        rows: The indices of the dialogues to tokenize.
        encoder: The model's encoder.

    Returns:
        The token ids and their marks, in the shape (rows, 2, tokens), and how many rows were cut.
    """
    return _stacked(table, [encoder.encode_dialogues([dialogues[row] for row in part]) for part in _parts(rows)])


def answers(x: NDArray[Any]) -> NDArray[np.int64]:
    """Extract the target tokens from tokenized dialogues.

    Args:
        x: The array from `encode_dialogues`.

    Returns:
        Each row's response tokens, moved to the front and padded with `IGNORED`. A row's very first token is never a
        target.
    """
    ids, is_answer = x[:, 0, 1:], x[:, 1, 1:] != PROMPT
    order = np.argsort(~is_answer, axis=1, kind="stable")[:, : is_answer.sum(axis=1).max()]
    return np.where(np.take_along_axis(is_answer, order, 1), np.take_along_axis(ids, order, 1), IGNORED).astype(
        np.int64
    )


def read_instructions(table: Table, columns: list[str], response: str | None) -> list[Dialogue]:
    """The columns, one paragraph each, as the user's turn."""
    texts = zip(*(table.texts(table.key(name, "the model needs")) for name in columns), strict=True)
    dialogues = [[{"role": "user", "content": "\n\n".join(filter(None, row))}] for row in texts]
    for dialogue, text in zip(
        dialogues, table.texts(table.key(response, "data.label names")) if response else (), strict=False
    ):
        dialogue.append({"role": "assistant", "content": text})
    return dialogues


def read_messages(table: Table, column: str, needs_response: bool) -> list[Dialogue]:
    """Read a column of dialogues. A cell is a list of `{role, content}`, or that list as JSON text.

    Args:
        table: The table.
        column: The column's name.
        needs_response: Whether each dialogue must end with an assistant's turn.

    Raises:
        InputError: If a cell is not such a dialogue.
    """
    key = table.key(column, "the model needs")
    cells = [cell for own in table.sheets for cell in own.cells[key].to_pylist()]
    dialogues = []
    for row, cell in enumerate(cells):
        try:
            turns = json.loads(cell) if isinstance(cell, str) else cell
            dialogue = [{"role": turn["role"], "content": turn["content"]} for turn in turns]
            is_sound = bool(dialogue) and all(isinstance(text, str) for turn in dialogue for text in turn.values())
        except (ValueError, TypeError, KeyError, RecursionError):
            is_sound = False
        place = f"{table.where(row)}, column {column!r}" if not is_sound or needs_response else ""
        if not is_sound:
            raise InputError(f'{place}: not a dialogue. Write it as [{{"role": "user", "content": "Hello"}}, ...].')
        if needs_response and (len(dialogue) < 2 or dialogue[-1]["role"] != "assistant"):
            raise InputError(f"{place}: there is nothing to learn. End it with a prompt and an assistant's turn.")
        dialogues.append(dialogue)
    return dialogues


def _parts(rows: Indices) -> list[list[int]]:
    return [rows[start : start + _ROWS_AT_ONCE].tolist() for start in range(0, len(rows), _ROWS_AT_ONCE)]


def _stacked(table: Table, parts: list[list[Tokens]]) -> tuple[NDArray[np.int32], int]:
    rows = [row for part in parts for row in part]
    width = max(len(row.ids) for row in rows)
    if len(rows) * width * 8 > sheet.MAX_BYTES:
        raise InputError(
            f"{table.origin}: {len(rows):,} rows of up to {width:,} tokens would pass the limit of "
            f"{sheet.MAX_BYTES >> 30} GiB. Use fewer rows, or lower model.max_tokens."
        )
    x = np.zeros((len(rows), 2, width), np.int32)
    x[:, 0] = PADDING
    for index, row in enumerate(rows):
        x[index, :, : len(row.ids)] = row.ids, row.marks
    return x, sum(row.is_cut for row in rows)
