"""A pretrained model's own tokenizer or image processor."""

import copy
from collections.abc import Sequence
from datetime import date
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torch.nn.utils.rnn import pad_sequence

from fedsim.common.errors import SettingError
from fedsim.data.tokens import PADDING, PROMPT, RESPONSE, Dialogue, Encoder, Tokens
from fedsim.models.pretrained.chat import HEADINGS, Chat, Format1Chat
from fedsim.models.pretrained.source import ModelSource

_USUAL_TOKENS = 512


class SourceEncoder(Encoder):
    """The base class of a pretrained model's own tokenizer or image processor.

    Attributes:
        source: Where the model comes from.
        processor: The tokenizer or image processor from transformers.
    """

    source: ModelSource
    processor: Any

    def pinned(self) -> dict[str, Any]:
        """The model options that a run stores, so that it resumes with the same version."""
        return {"revision": self.source.revision}

    def save(self, folder: Path) -> None:
        """Save the tokenizer or image processor in a folder."""
        self.processor.save_pretrained(folder)

    def __deepcopy__(self, memo: object) -> "SourceEncoder":
        return self


class TextEncoder(SourceEncoder):
    """A pretrained model's tokenizer and chat template.

    Args:
        source: Where the model comes from.
        max_tokens: The length that rows are truncated to. With None, it is the model's limit, up to 512.

    Attributes:
        padding: The padding token's id.
        limit: The most tokens that the model accepts.

    Raises:
        SettingError: If the model has no tokenizer, or accepts fewer than `max_tokens`.
    """

    def __init__(self, source: ModelSource, max_tokens: int | None) -> None:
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
        # Some tokenizers have several templates by name.
        self._published = tokenizer.get_chat_template() if tokenizer.chat_template else HEADINGS
        if tokenizer.chat_template and self.chat.template != self._published:
            tokenizer.chat_template = self.chat.template  # so that whoever loads a saved one asks as in training

    @cached_property
    def chat(self) -> Chat:
        """The chat template, which finds the prompts and responses in a dialogue."""
        return Chat(self.processor, self._published)

    @cached_property
    def ends(self) -> list[int]:
        """The tokens at which a response stops: the template's end of turn, and the tokenizer's end of text."""
        return sorted({end for end in (self.chat.end, self.processor.eos_token_id) if end is not None})

    def as_format_1(self, day: date) -> "TextEncoder":
        """A copy that tokenises dialogues as a stored run of format 1 did on that day."""
        earlier = copy.copy(self)
        earlier.chat = Format1Chat(self.processor, self._published, day)
        return earlier

    def pinned(self) -> dict[str, Any]:
        return super().pinned() | {"max_tokens": self.max_tokens}

    def encode_texts(self, columns: Sequence[Sequence[str]]) -> list[Tokens]:
        """Tokenise one column of texts, or two columns of pairs, truncated to `max_tokens`."""
        whole = self.processor(*map(list, columns), verbose=False)["input_ids"]
        cut = self.processor(*map(list, columns), truncation=True, max_length=self.max_tokens)
        segments = cut.get("token_type_ids") or [[0] * len(ids) for ids in cut["input_ids"]]
        return [
            Tokens(ids or [self.padding], marks or [0], len(ids) < len(uncut))
            for ids, marks, uncut in zip(cut["input_ids"], segments, whole, strict=True)
        ]

    def encode_dialogues(self, dialogues: Sequence[Dialogue]) -> list[Tokens]:
        """Tokenise dialogues, truncated to `max_tokens`, with each token marked as prompt or response."""
        return [self._fitted(pieces) for pieces in self.marked_pieces(dialogues)]

    def marked_pieces(self, dialogues: Sequence[Dialogue]) -> list[list[tuple[list[int], int]]]:
        """Tokenise dialogues without truncation, as pieces of (token ids, mark).

        Each piece is tokenised separately, so that a prompt has the same tokens in training as in generation.
        """
        pieces = [self.chat.pieces(dialogue) for dialogue in dialogues]
        texts = [text for row in pieces for text, _ in row]
        encoded = iter(self.processor(texts, add_special_tokens=False, verbose=False)["input_ids"])
        start = [] if self.processor.chat_template else self.opening()
        return [[(start, PROMPT), *((next(encoded), mark) for _, mark in row)] for row in pieces]

    def prompts(self, x: Tensor) -> Tensor:
        """The prompts of tokenised rows, padded on the left and shortened to leave room for a response."""
        room = self.limit - self.max_tokens // 2
        prompts = [x.new_tensor(self.shortened(prompt.tolist(), room)) for prompt in _prompts(x)]
        return pad_sequence(prompts, True, PADDING, padding_side="left").long()

    def save_headings(self, folder: Path) -> None:
        """Save the default chat template in a folder, if the tokenizer has none of its own."""
        if not self.processor.chat_template:
            start = "{{ bos_token }}" if self.opening() else ""
            (folder / "chat_template.jinja").write_text(start + HEADINGS, "utf-8")

    def decode(self, ids: Sequence[int]) -> str:
        """Turn token ids into text, without special tokens, end tokens or surrounding spaces."""
        said = [token for token in ids if token not in self.ends]  # an end of turn need not be marked as special
        return str(self.processor.decode(said, skip_special_tokens=True)).strip()

    def vocabulary(self) -> list[str]:
        """The text of each token, by id."""
        return [self.decode([token]) for token in range(len(self.processor))]

    @staticmethod
    def shortened(prompt: list[Any], room: int) -> list[Any]:
        """Shorten a prompt to `room` tokens by removing its middle, which keeps both ends of the template."""
        return prompt if len(prompt) <= room else prompt[: room // 2] + prompt[room // 2 - room :]

    def opening(self) -> list[int]:
        """The token that the tokenizer puts before a text, if it has one."""
        ids = self.processor("a")["input_ids"]
        return ids[:1] if ids[0] == self.processor.bos_token_id else []

    def _fitted(self, pieces: list[tuple[list[int], int]]) -> Tokens:
        """Truncate a dialogue to `max_tokens`. A long response keeps at least half of them."""
        response = [token for ids, mark in pieces if mark == RESPONSE for token in ids]
        prompt = [(token, mark) for ids, mark in pieces if mark != RESPONSE for token in ids]
        is_cut = len(prompt) + len(response) > self.max_tokens
        response = response[: max(self.max_tokens - len(prompt), self.max_tokens // 2)]
        prompt = self.shortened(prompt, self.max_tokens - len(response))
        ids, marks = [token for token, _ in prompt], [mark for _, mark in prompt]
        return Tokens(ids + response, marks + [RESPONSE] * len(response), is_cut)


class Seq2SeqEncoder(TextEncoder):
    """The tokenizer of an encoder-decoder model, such as T5. A row is the encoder's tokens, and then the decoder's."""

    def marked_pieces(self, dialogues: Sequence[Dialogue]) -> list[list[tuple[list[int], int]]]:
        """Plain text, as such models are pretrained on. The turns before the response are a paragraph each."""
        rows = []
        for dialogue in dialogues:
            turns = [turn["content"] for turn in dialogue]
            response = turns.pop() if dialogue[-1]["role"] == "assistant" else None
            rows.append([(self.processor("\n\n".join(turns), verbose=False)["input_ids"] or [self.padding], PROMPT)])
            if response is not None:
                ids = self.processor(text_target=response, verbose=False)["input_ids"]
                has_end = not set(ids).isdisjoint(self.ends)  # without one, nothing would teach the model to stop
                rows[-1].append((ids if has_end else ids + self.ends[:1], RESPONSE))
        return rows

    def prompts(self, x: Tensor) -> Tensor:
        """Padded on the right, since an encoder counts its positions from the first token."""
        return pad_sequence(_prompts(x), True, PADDING).long()


def _prompts(x: Tensor) -> list[Tensor]:
    return [ids[(ids != PADDING) & (marks != RESPONSE)] for ids, marks in x]


class ImageEncoder(SourceEncoder):
    """A pretrained model's image processor, applied to tensors.

    Args:
        source: Where the model comes from.

    Attributes:
        image_side: The side, in pixels, of the square images that the model takes.
    """

    def __init__(self, source: ModelSource) -> None:
        from transformers import AutoImageProcessor

        self.source, self.processor = source, source.read(AutoImageProcessor, "image processor")
        size = self.processor.crop_size if getattr(self.processor, "do_center_crop", False) else self.processor.size
        self.image_side = self._side = int(size.get("height") or size.get("shortest_edge"))

    def save_as_applied(self, folder: Path, shape: Sequence[int]) -> None:
        """Save a processor that resizes as training did for rows of this shape. The model's own may crop."""
        from PIL.Image import Resampling
        from transformers import ViTImageProcessorPil

        is_resized_by_reader = tuple(shape[1:]) == (self._side, self._side)
        scaling = ("image_mean", "image_std") if getattr(self.processor, "do_normalize", False) else ()
        ViTImageProcessorPil(
            size={"height": self._side, "width": self._side},
            resample=Resampling.BICUBIC if is_resized_by_reader else Resampling.BILINEAR,
            do_convert_rgb=True,
            do_normalize=bool(scaling),
            **{name: getattr(self.processor, name) for name in scaling},
        ).save_pretrained(folder)

    def pixels(self, x: Tensor, size: int | None = None) -> Tensor:
        """Resize images without cropping, and normalise them for the model.

        Args:
            x: Images of shape (images, channels, height, width), with pixels from 0 to 1.
            size: The side to resize to. By default it is the model's own.
        """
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
def make_encoder(source: ModelSource, max_tokens: int | None) -> SourceEncoder:
    """Create the right encoder for a pretrained model. Recent results are cached.

    Args:
        source: Where the model comes from.
        max_tokens: The length that texts are truncated to. With None, it is the model's limit, up to 512.

    Returns:
        An `ImageEncoder` for a model without a vocabulary, and otherwise a `TextEncoder`.
    """
    config = source.config()
    if not hasattr(config.get_text_config(), "vocab_size"):
        return ImageEncoder(source)
    return (Seq2SeqEncoder if config.is_encoder_decoder else TextEncoder)(source, max_tokens)
