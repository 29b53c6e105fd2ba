"""A pretrained model's own tokenizer or image processor."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from fedsim.data.tokens import EARLIER, PROMPT, RESPONSE, Dialogue, Encoder, Tokens
from fedsim.errors import SettingError, describe
from fedsim.models.pretrained.source import Source

_USUAL_TOKENS = 512
_HEADINGS = (
    r"{% for turn in messages %}{{ '### ' + turn.role.title() + ':\n' + turn.content }}"
    r"{{ (eos_token or '\n') if turn.role == 'assistant' else '\n\n' }}{% endfor %}"
    r"{{ '### Assistant:\n' if add_generation_prompt else '' }}"
)
"""The chat template for a tokenizer that has none."""


class SourceEncoder(Encoder):
    source: Source
    processor: Any

    def pinned(self) -> dict[str, Any]:
        return {"revision": self.source.revision}

    def save(self, folder: Path) -> None:
        self.processor.save_pretrained(folder)

    def __deepcopy__(self, memo: object) -> "SourceEncoder":
        return self


class TextEncoder(SourceEncoder):
    def __init__(self, source: Source, max_tokens: int | None) -> None:
        from transformers import AutoTokenizer

        self.source, self.processor = source, source.read(AutoTokenizer, "tokenizer")
        tokenizer, config = self.processor, source.config()
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise SettingError("model.path", f"{source.path} has no tokenizer. Save it there, beside the weights.")
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        self.padding: int = tokenizer.pad_token_id
        # RoBERTa's positions start after its padding token's, and only its tokenizer says so.
        self.limit = limit = min(getattr(config, "max_position_embeddings", None) or 10**9, tokenizer.model_max_length)
        if max_tokens and max_tokens > limit:
            raise SettingError("model.max_tokens", f"it is {max_tokens}, but the model takes {limit}. Lower it.")
        self.max_tokens = max_tokens or min(limit, _USUAL_TOKENS)
        self.has_segments = "token_type_ids" in tokenizer.model_input_names

    def pinned(self) -> dict[str, Any]:
        return super().pinned() | {"max_tokens": self.max_tokens}

    def encode_texts(self, columns: Sequence[Sequence[str]]) -> list[Tokens]:
        whole = self.processor(*map(list, columns), verbose=False)["input_ids"]
        cut = self.processor(*map(list, columns), truncation=True, max_length=self.max_tokens)
        segments = cut.get("token_type_ids") or [[0] * len(ids) for ids in cut["input_ids"]]
        return [
            Tokens(ids or [self.padding], marks or [0], len(ids) < len(uncut))
            for ids, marks, uncut in zip(cut["input_ids"], segments, whole, strict=True)
        ]

    def encode_dialogues(self, dialogues: Sequence[Dialogue]) -> list[Tokens]:
        return [self._fitted(pieces) for pieces in self.marked_pieces(dialogues)]

    def marked_pieces(self, dialogues: Sequence[Dialogue]) -> list[list[tuple[list[int], int]]]:
        """Uncut. Each piece is tokenised alone, so that a prompt has the same tokens as when it is asked."""
        pieces = [self._pieces(dialogue) for dialogue in dialogues]
        texts = [text for row in pieces for text, _ in row]
        encoded = iter(self.processor(texts, add_special_tokens=False, verbose=False)["input_ids"])
        start = [] if self.processor.chat_template else self.opening()
        return [[(start, PROMPT), *((next(encoded), mark) for _, mark in row)] for row in pieces]

    def save_headings(self, folder: Path) -> None:
        """Beside a saved tokenizer, so that whoever loads it asks as the model was trained to be asked."""
        if not self.processor.chat_template:
            (folder / "chat_template.jinja").write_text("{{ bos_token }}" * bool(self.opening()) + _HEADINGS, "utf-8")

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.processor.decode(list(ids), skip_special_tokens=True)).strip()

    def vocabulary(self) -> list[str]:
        return [self.decode([token]) for token in range(len(self.processor))]

    @staticmethod
    def shortened(prompt: list[Any], room: int) -> list[Any]:
        """A prompt loses its middle, so that the template's two ends stay."""
        return prompt if len(prompt) <= room else prompt[: room // 2] + prompt[room // 2 - room :]

    def opening(self) -> list[int]:
        """The token that the tokenizer puts before a text, if it has one."""
        ids = self.processor("a")["input_ids"]
        return ids[:1] if ids[0] == self.processor.bos_token_id else []

    def _pieces(self, dialogue: Dialogue) -> list[tuple[str, int]]:
        """The dialogue's text, cut at the start and the end of each of the assistant's turns."""
        if dialogue[-1]["role"] != "assistant":
            return [(self._render(dialogue, is_prompt=True), PROMPT)]
        whole, end_mark = self._render(dialogue), self.processor.eos_token
        pieces, done = [], 0
        for turn in (turn for turn, message in enumerate(dialogue) if message["role"] == "assistant" and turn):
            before, after = self._render(dialogue[:turn], is_prompt=True), self._render(dialogue[: turn + 1])
            is_last = turn == len(dialogue) - 1
            if not (after.startswith(before) and whole.startswith(after)):
                if not is_last:
                    continue  # the template rewrites earlier turns, so they are only context
                before = whole[: max(whole.rfind(dialogue[-1]["content"].strip()), done)]
            ending = after.find(end_mark, len(before)) if end_mark else -1
            end = len(after) if ending < 0 else ending + len(end_mark)
            pieces += [
                (whole[done : len(before)], PROMPT),
                (whole[len(before) : end], RESPONSE if is_last else EARLIER),
            ]
            done = end
        return pieces

    def _render(self, dialogue: Dialogue, is_prompt: bool = False) -> str:
        headings = None if self.processor.chat_template else _HEADINGS
        options = {"add_generation_prompt": is_prompt, "chat_template": headings}
        try:
            return str(self.processor.apply_chat_template(dialogue, tokenize=False, **options))
        except Exception as error:
            roles = ", ".join(turn["role"] for turn in dialogue[:8])
            problem = f"its chat template refuses a dialogue of the roles {roles} ({describe(error)})"
            raise SettingError("model.path", f"{problem}. Correct such rows.") from error

    def _fitted(self, pieces: list[tuple[list[int], int]]) -> Tokens:
        """A long response keeps at least half of the room."""
        response = [token for ids, mark in pieces if mark == RESPONSE for token in ids]
        prompt = [(token, mark) for ids, mark in pieces if mark != RESPONSE for token in ids]
        is_cut = len(prompt) + len(response) > self.max_tokens
        response = response[: max(self.max_tokens - len(prompt), self.max_tokens // 2)]
        prompt = self.shortened(prompt, self.max_tokens - len(response))
        ids, marks = [token for token, _ in prompt], [mark for _, mark in prompt]
        return Tokens(ids + response, marks + [RESPONSE] * len(response), is_cut)


class ImageEncoder(SourceEncoder):
    def __init__(self, source: Source) -> None:
        from transformers import AutoImageProcessor

        self.source, self.processor = source, source.read(AutoImageProcessor, "image processor")
        size = self.processor.crop_size if getattr(self.processor, "do_center_crop", False) else self.processor.size
        self.image_side = self._side = int(size.get("height") or size.get("shortest_edge"))

    def pixels(self, x: Tensor, size: int | None = None) -> Tensor:
        """Images in [0, 1], at the model's size and scale. The whole image is kept, where a processor may crop."""
        side = (size or self._side,) * 2
        x = x if x.shape[2:] == side else interpolate(x, side, mode="bilinear", antialias=True)
        x = x.expand(-1, 3, -1, -1) if x.shape[1] == 1 else x
        if not getattr(self.processor, "do_normalize", False):
            return x
        mean, spread = (
            torch.tensor(values, dtype=x.dtype, device=x.device).view(-1, 1, 1)
            for values in (self.processor.image_mean, self.processor.image_std)
        )
        return (x - mean) / spread


@lru_cache(maxsize=4)
def make_encoder(source: Source, max_tokens: int | None) -> SourceEncoder:
    config = source.config()
    takes_text = hasattr(config.get_text_config(), "vocab_size")
    return TextEncoder(source, max_tokens) if takes_text else ImageEncoder(source)
