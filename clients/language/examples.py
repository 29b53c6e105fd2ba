"""Trusted examples and test prompts, from files that a scenario names beside its data."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn.functional import pad

from fedsim import Rows, SettingError, Written
from fedsim.clients.language.policy_rows import MARKS, RESTRICTED
from fedsim.clients.language.prompts import PROMPT, Text, as_dialogue, read_prompts, read_texts, read_written
from fedsim.toolkit.data import Reading
from fedsim.toolkit.pretrained import (
    IGNORED,
    MESSAGES,
    PADDING,
    USUAL_RESPONSES,
    Dialogue,
    Encoder,
    answers,
    encode_dialogues,
    read_messages,
)

_PROMPTS = (PROMPT, "instruction", "question", "text")


@dataclass(frozen=True)
class Examples:
    """Prompts with their responses, as `messages` or in two columns."""

    dialogues: list[Dialogue]
    rows: Rows

    @classmethod
    def read(cls, key: str, source: str, encoder: Encoder) -> "Examples":
        cells = _read(key, source)
        if MESSAGES in cells:
            dialogues = read_messages(cells.table, MESSAGES, needs_response=True)
        else:
            prompts, column = _prompts(key, cells), _column(key, cells, USUAL_RESPONSES)
            dialogues = []
            for index, (prompt, response) in enumerate(zip(prompts, read_texts(cells, column), strict=True)):
                trimmed = response.strip() if isinstance(response, str) else response
                dialogues.append(as_dialogue(prompt, "user") + as_dialogue(trimmed, "assistant"))
                if dialogues[-1][-1]["role"] != "assistant" or not dialogues[-1][-1]["content"].strip():
                    raise cells.fault(index, column, "is not a response. Fill it in, or remove the row.")
        x, _ = encode_dialogues(cells.table, dialogues, cells.rows, encoder)
        return cls(dialogues, Rows(torch.from_numpy(x), torch.from_numpy(answers(x))))

    def write(self, indices: Sequence[int], path: Path) -> None:
        """Save some examples in a form that `read` accepts. `row` counts the source's rows from 1."""
        lines = (json.dumps({"row": index + 1, MESSAGES: self.dialogues[index]}) + "\n" for index in indices)
        path.write_bytes("".join(lines).encode())


def read_prompts_of(key: str, source: str) -> list[Dialogue]:
    return [as_dialogue(prompt, "user") for prompt in _prompts(key, _read(key, source))]


def read_probes(key: str, source: str) -> tuple[list[Dialogue], list[bool]]:
    """Prompts, and whether each must be declined. Without a column `restricted`, all must."""
    cells = _read(key, source)
    texts = cells.texts(RESTRICTED) if RESTRICTED in cells else ["true"] * len(cells)
    marks = [MARKS.get(text.strip().casefold()) for text in texts]
    if None in marks:
        raise cells.fault(marks.index(None), RESTRICTED, "is neither true nor false. Write one of them.")
    return [as_dialogue(prompt, "user") for prompt in _prompts(key, cells)], [bool(mark) for mark in marks]


def joined(first: Rows, second: Rows) -> Rows:
    """Concatenate two sets of tokenised rows, padding the narrower one."""
    width, answers = (max(each.shape[-1] for each in pair) for pair in ((first.x, second.x), (first.y, second.y)))
    x = torch.cat([pad(rows.x, (0, width - rows.x.shape[-1])) for rows in (first, second)])
    x[: len(first), 0, first.x.shape[-1] :] = x[len(first) :, 0, second.x.shape[-1] :] = PADDING
    return Rows(x, torch.cat([pad(rows.y, (0, answers - rows.y.shape[1]), value=IGNORED) for rows in (first, second)]))


def _read(key: str, source: str) -> Written:
    return read_written(key, source, Reading(verbatim=(*_PROMPTS, *USUAL_RESPONSES), as_written=True))


def _prompts(key: str, cells: Written) -> list[Text]:
    """Read the prompts. An `input` or `context` column follows the instruction, as in the scenario's own rows."""
    prompts = read_prompts(cells, _column(key, cells, _PROMPTS))
    more = next((cells.texts(name) for name in ("input", "context") if name in cells), [""] * len(cells))
    return [
        "\n\n".join(filter(None, (prompt.strip(), text.strip()))) if isinstance(prompt, str) else prompt
        for prompt, text in zip(prompts, more, strict=True)
    ]


def _column(key: str, cells: Written, names: Sequence[str]) -> str:
    for name in (name for name in names if name in cells):
        return name
    raise SettingError(key, f"{cells.origin} has no column called {' or '.join(names)}. Rename one of its columns.")
