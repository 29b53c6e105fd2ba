"""Images and tokens into a vision-language model, whose frozen tower sees each image once.

A visual token is written as a negative id: -1 is the first row of a table of them, and so on. So a prompt is a plain
list of ids, with or without an image, and whatever runs a causal model runs these too.
"""

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from fedsim import InputError
from fedsim.clients.language.causal import Ids, reading
from fedsim.clients.multimodal.families import FAMILIES, Features
from fedsim.clients.multimodal.questions import Example, Picture, QuestionEncoder

_KEPT_BYTES = 2 * 1024**3
_IN_USE = threading.RLock()
"""Threads share a network, and other tensors are swapped into it for the length of a call."""


class Lines(NamedTuple):
    """A batch of prompts with their answers, padded on the right.

    Create one with `Lines.of`. Each row's last token is left out, because it predicts nothing.

    Attributes:
        ids: The token ids, with shape (rows, tokens). Visual tokens are negative.
        is_real: False at padding.
        is_question: True at the question's own tokens.
        is_answering: True where the next token belongs to the answer.
        targets: The answers' tokens, concatenated.
    """

    ids: Tensor
    is_real: Tensor
    is_question: Tensor
    is_answering: Tensor
    """True where the next token is one of the answer's."""
    targets: Tensor
    """The answers' tokens, concatenated."""

    @classmethod
    def of(cls, prompts: Sequence[Ids], answers: Sequence[Ids], questions: Sequence[range] | None = None) -> "Lines":
        """Build a batch from token ids.

        Args:
            prompts: The token ids of each prompt.
            answers: The token ids of each answer.
            questions: The positions of each question's own tokens within its prompt, for IVA.

        Examples:
            >>> from fedsim.clients.multimodal.align_ti import Lines
            >>> lines = Lines.of(prompts=[[4, 5], [6]], answers=[[8, 9], [7]])
            >>> lines.ids.tolist(), lines.targets.tolist()
            ([[4, 5, 8], [6, 0, 0]], [8, 9, 7])
        """
        rows = [torch.tensor([*prompt, *answer[:-1]]) for prompt, answer in zip(prompts, answers, strict=True)]
        ids = pad_sequence(rows, batch_first=True)

        def within(spans: Sequence[range]) -> Tensor:
            starts, stops = torch.tensor([(span.start, span.stop) for span in spans]).T[..., None]
            return torch.arange(ids.shape[1]).ge(starts) & torch.arange(ids.shape[1]).lt(stops)

        return cls(
            ids,
            within([range(len(row)) for row in rows]),
            within(questions or [range(0)] * len(rows)),
            within([range(len(prompt) - 1, len(row)) for prompt, row in zip(prompts, rows, strict=True)]),
            torch.tensor([token for answer in answers for token in answer]),
        )

    @property
    def inputs(self) -> dict[str, Tensor]:
        """The batch as a causal model's keyword arguments."""
        positions = torch.arange(self.ids.shape[1]).expand_as(self.ids) * self.is_real
        return {"input_ids": self.ids, "attention_mask": self.is_real.long(), "position_ids": positions}


def scores_at(network: Any, inputs: Mapping[str, Tensor], is_read: Tensor) -> Tensor:
    """The next-token logits where `is_read`, with shape (positions, vocabulary). No others are computed."""
    with reading(network.get_output_embeddings(), is_read.to(network.device)):
        logits: Tensor = network(**{name: t.to(network.device) for name, t in inputs.items()}, use_cache=False).logits
    return logits[0].to(torch.promote_types(logits.dtype, torch.float32))


def row_means(values: Tensor, is_read: Tensor, weights: Tensor | None = None) -> Tensor:
    """Average values by row, given in the order of `scores_at`. A row without values gets 0."""
    values, rows = values.cpu(), is_read.nonzero()[:, 0]
    weights = torch.ones_like(values) if weights is None else weights.to(values)
    sums, totals = (values.new_zeros(len(is_read)).index_add(0, rows, each) for each in (values * weights, weights))
    return sums / totals.where(totals > 0, 1)


def answer_losses(logits: Tensor, lines: Lines) -> Tensor:
    """Each row's mean cross-entropy, from the logits at its answer's positions."""
    return row_means(cross_entropy(logits, lines.targets.to(logits.device), reduction="none"), lines.is_answering)


@dataclass(frozen=True)
class Fed:
    """Wraps a vision-language model so that it runs like a causal model, with visual tokens as negative ids.

    The id -1 stands for the first row of `visual`, -2 for the second, and so on.

    Args:
        network: The model from transformers.
        visual: The visual tokens after the projector, with shape (tokens, width).
        tensors: Tensors to use in place of the network's own, by name.
        beside: Further inputs for each visual token, which Qwen-VL needs.
    """

    network: Any
    visual: Tensor | None = None
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    beside: Sequence[Tensor] = ()
    """What a family such as Qwen-VL needs beside `visual`, as `lay_out` gives it."""

    def __call__(self, input_ids: Tensor, **inputs: Any) -> Any:
        embedded = self.embed(input_ids.clamp(min=0))
        if self.visual is not None:
            seen = self.visual[(-1 - input_ids).clamp(min=0)].to(embedded.dtype)
            embedded = torch.where(input_ids[..., None] < 0, seen, embedded)
        if not self.beside:
            return self.run(self.network, inputs_embeds=embedded, **inputs)
        family, ids = FAMILIES[self.network.config.model_type], input_ids.to(self.device)
        with _IN_USE, family.feeding(self.network, ids, self.beside, inputs) as completed:
            return self.run(self.network, inputs_embeds=embedded, **completed)

    def embed(self, ids: Tensor) -> Tensor:
        """Look up the embeddings of text tokens."""
        embedded: Tensor = self.run(self.network.get_input_embeddings(), ids.to(self.device))
        return embedded

    def run(self, part: nn.Module, *arguments: Any, **options: Any) -> Any:
        """Call the network or one of its modules, with `tensors` in place of its own."""
        with _IN_USE:
            if not self.tensors:
                return part(*arguments, **options)
            prefix = next(f"{name}.".lstrip(".") for name, module in self.network.named_modules() if module is part)
            own = {name.removeprefix(prefix): t for name, t in self.tensors.items() if name.startswith(prefix)}
            return torch.func.functional_call(part, own, arguments, options, tie_weights=False)

    @property
    def device(self) -> torch.device:
        """The network's device."""
        return torch.device(self.network.device)

    def get_output_embeddings(self) -> Any:
        """The network's output layer."""
        return self.network.get_output_embeddings()

    def get_decoder(self) -> Any:
        """The network's language model."""
        return self.network.get_decoder()


class Seen(NamedTuple):
    frame: list[int]
    """What the placeholder becomes: one for each visual token, and any marks around them."""
    features: Features


class Prompts(NamedTuple):
    ids: list[list[int]]
    questions: list[range]
    visual: list[Tensor]
    """(tokens, width) after the projector, for each row that has an image."""
    beside: list[Tensor]
    """The further inputs that `Fed` takes for Qwen-VL."""

    def lines(self, examples: Sequence[Example]) -> Lines:
        return Lines.of(self.ids, [example.answer for example in examples], self.questions)

    @property
    def table(self) -> Tensor | None:
        return torch.cat(self.visual) if self.visual else None


def lay_out(model: Fed, encoder: QuestionEncoder, examples: Sequence[Example]) -> Prompts:
    prompts, features, counts, used = Prompts([], [], [], []), list[Features](), [], 0
    for example in examples:
        before = example.before
        if example.picture:
            seen, index = _see(model.network, encoder, example.picture), before.index(encoder.placeholder or 0)
            count = seen.frame.count(before[index])
            numbers = iter(range(-used - 1, -used - count - 1, -1))
            frame = [next(numbers) if token == before[index] else token for token in seen.frame]
            before, used = [*before[:index], *frame, *before[index + 1 :]], used + count
            features.append(seen.features)
            counts.append(count)
        prompts.ids.append([*before, *example.question, *example.after])
        prompts.questions.append(range(len(before), len(before) + len(example.question)))
        if example.picture and (length := len(prompts.ids[-1]) + len(example.answer)) > encoder.limit:
            raise InputError(
                f"{example.picture.name}: with this image the row has {length:,} tokens, and the model takes "
                f"{encoder.limit:,}. Lower model.max_tokens."
            )
    if features:
        assert encoder.family
        projector = partial(model.run, model.network.get_submodule(encoder.projector))
        tokens = encoder.family.project(projector, [own.main.to(model.device) for own in features])
        prompts.visual.extend(tokens.split(counts))
        prompts.beside.extend(torch.cat(parts) for parts in zip(*(own.beside for own in features), strict=True))
    return prompts


class _Memory:
    """The images seen last, up to a size."""

    def __init__(self) -> None:
        self.seen, self.size = OrderedDict[object, Seen](), 0

    def keep(self, key: object, seen: Seen) -> None:
        self.seen[key], self.size = seen, self.size + seen.features.nbytes
        while self.size > _KEPT_BYTES and len(self.seen) > 1:
            self.size -= self.seen.popitem(last=False)[1].features.nbytes


_memory = _Memory()


@torch.no_grad()
def _see(network: Any, encoder: QuestionEncoder, picture: Picture) -> Seen:
    """An image's cached features. Images run one at a time, so that rounding does not depend on the batch."""
    assert encoder.family
    key = encoder.source, encoder.tiles, network.dtype, network.device, torch.get_num_threads(), picture.digest
    with _IN_USE:
        if key not in _memory.seen:
            inputs = encoder.image_inputs(picture)
            features = encoder.family.features(network, inputs.to(network.device, network.dtype))
            _memory.keep(key, Seen(inputs["input_ids"][0].tolist(), features))
        _memory.seen.move_to_end(key)
        return _memory.seen[key]
