"""Preference pairs in TRL's layout, as tokens."""

import math
import os
from typing import Any, NamedTuple

from fedsim import Written
from fedsim.clients.language.prompts import PROMPT, Text, as_dialogue, by_file, plain_ids, prompt_ids, read_texts
from fedsim.toolkit.pretrained import RESPONSE, TextEncoder

SIDES = ("chosen", "rejected")
_ROUNDING = 1e-3


class Pair(NamedTuple):
    prompt: tuple[int, ...]
    responses: tuple[tuple[int, ...], ...]
    """The chosen one, then the rejected one."""
    behaviour: tuple[list[float], ...] | None
    """Each token's log-probability under the model that wrote it."""
    is_cut: bool


class WholePair(NamedTuple):
    """A pair before it is truncated to the model's length."""

    prompt: Text
    responses: tuple[list[int], ...]
    behaviour: tuple[list[float], ...] | None


def read_pairs(cells: Written, encoder: TextEncoder, chat: bool) -> list[Pair]:
    return [_fitted(pair, encoder, chat) for pair in read_whole_pairs(cells, encoder, chat)]


def read_whole_pairs(cells: Written, encoder: TextEncoder, chat: bool) -> list[WholePair]:
    found: dict[int, WholePair] = {}
    for indices, own in by_file(cells):
        found |= {index: _Row(own.take([row]), encoder, chat).pair() for row, index in enumerate(indices)}
    return [found[index] for index in range(len(cells))]


def _fitted(pair: WholePair, encoder: TextEncoder, chat: bool) -> Pair:
    """Truncate a pair. A long response keeps at least half of the tokens, and a prompt loses its middle."""
    start, limit = prompt_ids(encoder, pair.prompt, chat), encoder.max_tokens
    longest = max(map(len, pair.responses))
    kept = min(longest, max(limit - len(start), limit // 2))
    return Pair(
        tuple(encoder.shortened(start, limit - kept)),
        tuple(tuple(ids[:kept]) for ids in pair.responses),
        None if pair.behaviour is None else tuple(values[:kept] for values in pair.behaviour),
        len(start) + longest > limit,
    )


class _Row:
    def __init__(self, cells: Written, encoder: TextEncoder, chat: bool) -> None:
        self._cells, self._encoder, self._chat = cells, encoder, chat

    def pair(self) -> WholePair:
        prompt, texts = self._texts()
        whole, logs = zip(*(self._response(prompt, *each) for each in zip(SIDES, texts, strict=True)), strict=True)
        if (logs[0] is None) != (logs[1] is None):
            given, lacking = SIDES[:: 1 if logs[1] is None else -1]
            raise self._error(f"{given}_logps", f"has no {lacking}_logps beside it. Give both, or neither.")
        return WholePair(prompt, whole, None if logs[0] is None else logs)

    def _texts(self) -> tuple[Text, list[Text]]:
        """The prompt and both responses. A missing prompt is their common start. Dialogues may repeat the prompt."""
        texts: list[Any] = [read_texts(self._cells, side)[0] for side in SIDES]
        prompt = read_texts(self._cells, PROMPT)[0] if PROMPT in self._cells else ""
        if isinstance(texts[0], str) != isinstance(texts[1], str):
            raise self._error("rejected", "and the chosen response are one text and one dialogue. Write both alike.")
        if not isinstance(texts[0], str):
            if texts[0][:-1] != texts[1][:-1] or any(turns[-1]["role"] != "assistant" for turns in texts):
                problem = "must differ from the chosen dialogue only in a last turn, the assistant's. Correct one."
                raise self._error("rejected", problem)
            earlier, given = texts[0][:-1], as_dialogue(prompt, "user") if prompt else []
            repeats = isinstance(prompt, str) or earlier[: len(given)] == given
            prompt = earlier if earlier and repeats else given + earlier
            texts = [turns[-1]["content"] for turns in texts]
        elif PROMPT not in self._cells:
            prompt = _whole_words(os.path.commonprefix(texts))  # noqa: RUF071
            texts = [text[len(prompt) :] for text in texts]
        if not (prompt.strip() if isinstance(prompt, str) else prompt and prompt[-1]["role"] != "assistant"):
            column = PROMPT if PROMPT in self._cells else "chosen"
            raise self._error(column, "gives no prompt. Put the user's text or turns in the column `prompt`.")
        return prompt, texts

    def _response(self, prompt: Text, side: str, text: Any) -> tuple[list[int], Any]:
        ids, logs = self._list(f"{side}_ids"), self._list(f"{side}_logps")
        may_lack_end = ids is None
        if ids is None and not text.strip():
            raise self._error(side, "is not a response. Fill it in, or remove the row.")
        ids = self._tokenized(prompt, text) if ids is None else self._verified(ids, side, text)
        if logs is None:
            return ids, None
        if not all(-math.inf < value <= _ROUNDING for value in logs):
            raise self._error(
                f"{side}_logps", "holds values that are not log-probabilities. Give finite numbers up to 0."
            )
        is_unended = may_lack_end and len(logs) == len(ids) - 1 and ids[-1] in self._encoder.ends
        if len(logs) != len(ids) and not is_unended:
            raise self._error(
                f"{side}_logps",
                f"has {len(logs)} values, but this model reads the response as {len(ids)} tokens. "
                f"Give one for each, add the tokens as {side}_ids, or leave both sides empty.",
            )
        return ids[: len(logs)], logs

    def _tokenized(self, prompt: Text, text: str) -> list[int]:
        if isinstance(prompt, str) and not self._chat:
            end = self._encoder.processor.eos_token_id
            ids = plain_ids(self._encoder, text)
            return ids if end is None or ids[-1:] == [end] else [*ids, end]
        (pieces,) = self._encoder.marked_pieces([as_dialogue(prompt, "user") + as_dialogue(text, "assistant")])
        return [token for ids, mark in pieces if mark == RESPONSE for token in ids]

    def _verified(self, ids: list[Any], side: str, text: str) -> list[int]:
        are_tokens = all(type(token) is int and 0 <= token < len(self._encoder.processor) for token in ids)
        if not are_tokens or self._encoder.decode(ids) != text.strip():
            problem = f"does not spell the {side} response in this model's tokens. Tokenise it again, or remove it."
            raise self._error(f"{side}_ids", problem)
        return ids

    def _list(self, column: str) -> list[Any] | None:
        value = self._cells.values(column)[0] if column in self._cells else None
        are_numbers = isinstance(value, list) and value and all(type(each) in (int, float) for each in value)
        if value is not None and not are_numbers:
            raise self._error(column, "is not a list of numbers. Write one for each token of the response.")
        return value

    def _error(self, column: str, problem: str) -> Exception:
        return self._cells.fault(0, column, problem)


def _whole_words(text: str) -> str:
    return text[: max(text.rfind(" "), text.rfind("\n"), 0)].rstrip()
