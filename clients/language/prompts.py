"""Prompts and responses as users write them: plain text, or a list of messages."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fedsim import Written
from fedsim.toolkit.data import Reading, Table, find_origin, read_source
from fedsim.toolkit.pretrained import Dialogue, TextEncoder

Text = str | Dialogue
PROMPT = "prompt"
_MESSAGE_KEYS = {"role", "content", "from"}


def read_written(key: str, source: str, reading: Reading) -> Written:
    """All the rows of a source other than the scenario's data. Errors name `key`."""
    table = Table(read_source(find_origin(key, source, Path.cwd()), reading).sheets)
    return Written(table, np.arange(len(table)))


def read_texts(cells: Written, column: str) -> list[Text]:
    """Read each cell as a list of messages, or else as text. Other JSON is text, since it may be the wanted output."""
    found: list[Text] = []
    for index, (text, value) in enumerate(zip(cells.texts(column), cells.values(column), strict=True)):
        turns: list[Any] = value if isinstance(value, list) else [value]
        if not any(isinstance(turn, dict) and _MESSAGE_KEYS & turn.keys() for turn in turns):
            found.append(text)
        elif isinstance(value, list) and all(map(_is_message, value)):
            found.append([{"role": turn["role"], "content": turn["content"]} for turn in value])
        else:
            raise cells.fault(
                index, column, 'is not a dialogue. Write it as [{"role": "user", "content": "Hello"}, ...].'
            )
    return found


def read_prompts(cells: Written, column: str = PROMPT) -> list[Text]:
    prompts = read_texts(cells, column)
    for index, prompt in enumerate(prompts):
        if isinstance(prompt, str) and not prompt.strip():
            raise cells.fault(index, column, "is not a prompt. Fill it in, or remove the row.")
        if not isinstance(prompt, str) and prompt[-1]["role"] == "assistant":
            raise cells.fault(index, column, "ends with the assistant's turn, so it asks nothing. Remove that turn.")
    return prompts


def as_dialogue(text: Text, role: str) -> Dialogue:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def plain_ids(encoder: TextEncoder, text: str) -> list[int]:
    ids: list[int] = encoder.processor(text, add_special_tokens=False, verbose=False)["input_ids"]
    return ids


def prompt_ids(encoder: TextEncoder, prompt: Text, chat: bool) -> list[int]:
    """Tokenise a prompt without truncation. Messages use the chat template, and with `chat` so does plain text."""
    if isinstance(prompt, str) and not chat:
        return encoder.opening() + plain_ids(encoder, prompt)
    return [token for ids, _ in encoder.marked_pieces([as_dialogue(prompt, "user")])[0] for token in ids]


def by_file(cells: Written) -> Iterator[tuple[list[int], Written]]:
    """Group the rows by file, with their indices, since one file may have a column that another lacks."""
    numbers = cells.table.sheet_of_row[cells.rows]
    for number in np.unique(numbers):
        indices, first = np.flatnonzero(numbers == number), np.searchsorted(cells.table.sheet_of_row, number)
        table = cells.table if len(cells.table.sheets) == 1 else Table([cells.table.sheets[number]])
        yield indices.tolist(), Written(table, cells.rows[indices] - first)


def _is_message(turn: Any) -> bool:
    return isinstance(turn, dict) and all(isinstance(turn.get(key), str) for key in ("role", "content"))
