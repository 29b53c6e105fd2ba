"""Rows of an image, a question and its answer, and their tokens."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import Field

from fedsim import AsWritten, InputError, SettingError, Written
from fedsim.clients.language.prompts import plain_ids
from fedsim.clients.multimodal.families import FAMILIES
from fedsim.toolkit.data import opened, refuse_frames, upright
from fedsim.toolkit.options import Block, describe
from fedsim.toolkit.pretrained import ModelSource, TextEncoder, on_day

if TYPE_CHECKING:
    from PIL.Image import Image

_QUESTION, _ANSWER = "\ue000", "\ue001"  # of private use, so no template holds them
_IMAGE_MARK = "<image>"


class Columns(Block):
    image: str = Field(default="image", description="A file's path, or the image itself.")
    question: str = "question"
    answer: str = "answer"

    @property
    def as_written(self) -> AsWritten:
        return AsWritten(columns=(self.question, self.answer), paths=(self.image,))


@dataclass(frozen=True)
class Picture:
    content: Path | bytes
    name: str
    """What a message calls it."""

    @cached_property
    def digest(self) -> bytes:
        try:
            return sha256(self.content if isinstance(self.content, bytes) else self.content.read_bytes()).digest()
        except OSError as error:
            raise InputError(f"{self.name}: it cannot be read: {error.strerror}. Check the path.") from None

    def open(self) -> "Image":
        with opened(io.BytesIO(self.content) if isinstance(self.content, bytes) else self.content, self.name) as image:
            refuse_frames(image, self.name)
            return upright(image)


class Question(NamedTuple):
    picture: Picture | None
    text: str
    answer: str = ""


class Example(NamedTuple):
    """A question in tokens. One placeholder in `before` stands for the image."""

    picture: Picture | None
    before: list[int]
    question: list[int]
    after: list[int]
    answer: list[int]
    """The answer, including its end token."""
    is_cut: bool


def read_questions(cells: Written, columns: Columns, with_answers: bool = True) -> list[Question]:
    """A question loses the mark `<image>`, which LLaVA's data sets put in it."""
    texts = [
        text.replace(_IMAGE_MARK, "").strip() if _IMAGE_MARK in text else text for text in cells.texts(columns.question)
    ]
    answers = cells.texts(columns.answer) if with_answers else [""] * len(cells)
    found = []
    for index, (content, text, answer) in enumerate(zip(cells.contents(columns.image), texts, answers, strict=True)):
        if not text.strip():
            raise cells.fault(index, columns.question, "is not a question. Fill it in, or remove the row.")
        if with_answers and not answer.strip():
            raise cells.fault(index, columns.answer, "is not an answer. Fill it in, or remove the row.")
        name = f"{cells.where(index)}, column {columns.image!r}"
        if isinstance(content, Path):
            name += f", {content}"
        found.append(Question(None if content is None else Picture(content, name), text, answer))
    return found


def other_questions(questions: Sequence[Question]) -> list[str | None]:
    """For each row, another question about its image or, failing that, about any. None if all are the same."""
    keys = [question.picture and question.picture.digest for question in questions]
    about: dict[object, dict[str, None]] = {}
    for key, question in zip(keys, questions, strict=True):
        about.setdefault(key, {})[question.text] = None
    everywhere = {text: index for index, text in enumerate(dict.fromkeys(question.text for question in questions))}
    in_order, others = list(everywhere), list[str | None]()
    for key, question in zip(keys, questions, strict=True):
        other = next((text for text in about[key] if text != question.text), None)
        following = in_order[(everywhere[question.text] + 1) % len(in_order)]
        others.append(other or (following if following != question.text else None))
    return others


class _Template(NamedTuple):
    before: str
    after: str
    lead: str
    """What the assistant's turn holds before the answer."""
    end: int | None


class QuestionEncoder(TextEncoder):
    """The tokenizer and chat template of a causal model, and the image processor of one that has one."""

    def __init__(self, source: ModelSource, max_tokens: int | None, tiles: bool) -> None:
        config = source.config()
        self.family = FAMILIES.get(config.model_type)
        self.projector = self.family.projector if self.family else None
        if self.projector is None and hasattr(config, "vision_config"):
            raise SettingError(
                "model.path",
                f"{source.path} is a {config.model_type} model, which takes images in a way that is not supported. "
                f"Name one of these kinds: {', '.join(FAMILIES)}.",
            )
        super().__init__(source, max_tokens)
        self.limit_to(getattr(config.get_text_config(), "max_position_embeddings", self.limit), max_tokens)
        self.whole: Any = source.read(self.family.processor_class(), "processor") if self.family else self.processor
        self.placeholder: int | None = config.image_token_id if self.projector else None
        if self.family:
            self.processor = self.whole.tokenizer
            if isinstance(self.whole.chat_template, str):
                self.whole.chat_template = on_day(self.whole.chat_template)
            self.family.set_tiles(self.whole.image_processor, tiles)
        self.tiles = tiles
        self._templates = {with_image: self._template(with_image) for with_image in {False, bool(self.projector)}}
        self.ends = sorted(
            {end for end in (self._templates[False].end, self.processor.eos_token_id) if end is not None}
        )

    def limit_to(self, limit: int, asked: int | None) -> None:
        if asked and asked > limit:
            raise SettingError("model.max_tokens", f"it is {asked}, but the model takes {limit}. Lower it.")
        self.limit, self.max_tokens = min(self.limit, limit), min(self.max_tokens, limit)

    def save(self, folder: Path) -> None:
        self.whole.save_pretrained(folder)

    def example(self, asked: Question) -> Example:
        """The question and the answer share `max_tokens` with the template; an image's tokens come on top."""
        template, text, said = self._templates[asked.picture is not None], asked.text, asked.answer
        if self.whole.chat_template:
            text, said = text.strip(), template.lead + said.strip()
        elif not (text[-1:].isspace() or said[:1].isspace()):
            said = f" {said}"
        prompt = template.before + text + template.after
        encoded = self.processor(prompt, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids, first = encoded["input_ids"], len(template.before)
        start = sum(end <= first for _, end in encoded["offset_mapping"])
        stop = sum(begin < first + len(text) for begin, _ in encoded["offset_mapping"])
        joined = self.plain(prompt + said)  # a tokenizer may start a text on its own in another way
        answer = joined[len(ids) :] if joined[: len(ids)] == ids else self.plain(said)
        answer += [] if template.end is None else [template.end]
        opening = self._opening if ids[:1] != self._opening else []
        before, question, after = opening + ids[:start], ids[start:stop], ids[stop:]
        if (room := self.max_tokens - len(before) - len(after)) < 2:
            raise SettingError("model.max_tokens", "the chat template alone fills it. Raise it.")
        kept = answer[: max(room - len(question), room // 2)]
        is_cut = len(question) + len(answer) - 1 > room
        return Example(asked.picture, before, self.shortened(question, room - len(kept)), after, kept, is_cut)

    def image_inputs(self, picture: Picture) -> Any:
        """The processor's tensors for an image with no text."""
        text, image = self.processor.convert_ids_to_tokens(self.placeholder), picture.open()
        try:
            return self.whole(text=text, images=[image], add_special_tokens=False, return_tensors="pt")
        except ValueError as error:  # Qwen takes no image that is over 200 times as long as it is wide
            problem = f"the model's processor refuses it ({describe(error)})"
            raise InputError(f"{picture.name}: {problem}. Crop it, or remove the row.") from None

    def plain(self, text: str) -> list[int]:
        return plain_ids(self, text)

    @cached_property
    def _opening(self) -> list[int]:
        return self.opening()

    def _template(self, with_image: bool) -> _Template:
        if not self.whole.chat_template and not self.projector:
            return _Template("", "", "", self.processor.eos_token_id)

        def turn(role: str, text: str, images: int = 0) -> dict[str, Any]:
            parts = [{"type": "image"}] * images + [{"type": "text", "text": text}]
            return {"role": role, "content": parts if self.projector else text}

        turns = [turn("user", _QUESTION, with_image), turn("assistant", _ANSWER)]
        try:
            prompt = self.whole.apply_chat_template(turns[:1], tokenize=False, add_generation_prompt=True)
            asked, closing = self.whole.apply_chat_template(turns, tokenize=False).split(_ANSWER)
            before, after = prompt.split(_QUESTION)
            if with_image and self.plain(before).count(self.placeholder or -1) != 1:
                raise ValueError("the image does not come before the question")
        except Exception as error:
            problem = f"the chat template of {self.source.path} cannot ask a question ({describe(error)})"
            raise SettingError("model.path", f"{problem}. Name a model that is tuned for chat.") from error
        special = {*self.processor.all_special_ids, *self.processor.get_added_vocab().values()}
        end = next((token for token in self.plain(closing) if token in special), self.processor.eos_token_id)
        return _Template(before, after, asked[len(prompt) :] if asked.startswith(prompt) else "", end)


question_encoder = lru_cache(maxsize=4)(QuestionEncoder)
