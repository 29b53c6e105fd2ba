"""A user's reward function, called as TRL calls one, and the metrics of a model's samples."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedsim import SettingError, Written
from fedsim.clients.language.adapted import Adapted
from fedsim.clients.language.causal import Completion, Step
from fedsim.clients.language.prompts import PROMPT, Text, as_dialogue, prompt_ids, read_prompts
from fedsim.toolkit.data import name_key
from fedsim.toolkit.options import brief
from fedsim.toolkit.randomness import stream

_KEY = "client.reward"
_GIVEN = ("prompts", "completions", "completion_ids")


class Rollouts(NamedTuple):
    """Sampled completions with their rewards. The completions of one prompt are consecutive."""

    prompts: list[list[int]]
    completions: list[Completion]
    texts: list[str]
    rewards: Tensor

    @property
    def ids(self) -> list[list[int]]:
        return [completion.ids for completion in self.completions]


@dataclass(frozen=True)
class Sampler:
    """Samples completions of the rows' prompts, and computes their rewards."""

    adapted: Adapted
    reward: Callable[..., Any]
    new_tokens: int
    chat: bool = False
    temperature: float = 1.0
    may_end: bool = True

    @property
    def room(self) -> int:
        """The most tokens that a prompt may have."""
        return self.adapted.encoder.max_tokens - self.new_tokens

    @property
    def banned(self) -> list[int]:
        return [] if self.may_end else self.adapted.pretrained.ends()

    def check(self, cells: Written) -> int:
        """Refuse what cannot be sampled or scored, and count the prompts that are too long."""
        if self.room < 1:
            limit = self.adapted.encoder.max_tokens
            raise SettingError(
                "model.max_tokens",
                f"it is {limit}, which leaves no room for a prompt beside {self.new_tokens} new tokens. "
                "Raise it, or generate fewer.",
            )
        try:
            inspect.signature(self.reward).bind(**dict.fromkeys(self._arguments(cells)))
        except TypeError as error:
            names = ", ".join(self._offered(cells))
            raise SettingError(_KEY, f"it cannot be called ({error}). Name its arguments from: {names}.") from None
        return sum(len(prompt_ids(self.adapted.encoder, each, self.chat)) > self.room for each in read_prompts(cells))

    def sample(
        self,
        weights: Mapping[str, Tensor],
        cells: Written,
        copies: int,
        rng: np.random.Generator,
        watch: Callable[[Step], None] | None = None,
    ) -> Rollouts:
        encoder, asked = self.adapted.encoder, read_prompts(cells)
        prompts = [encoder.shortened(prompt_ids(encoder, each, self.chat), self.room) for each in asked]
        options: dict[str, Any] = {"temperature": self.temperature, "banned": self.banned, "watch": watch}
        written = self.adapted.under(weights).generate(
            prompts, self.new_tokens, self.adapted.pretrained.ends(), rng=rng, copies=copies, **options
        )
        texts = [encoder.processor.decode(each.ids, skip_special_tokens=True) for each in written]
        rewards = self._rewards(cells.take(np.arange(len(cells)).repeat(copies)), texts, written)
        return Rollouts([prompt for prompt in prompts for _ in range(copies)], written, texts, rewards)

    def sample_held_out(self, weights: Mapping[str, Tensor], cells: Written, samples: int) -> Rollouts:
        """About `samples` completions, spread over the distinct prompts. Every run has the same draws."""
        rng = stream(0, "held-out samples")
        indices = list({text: index for index, text in enumerate(cells.texts(PROMPT))}.values())
        chosen = rng.permutation(indices)[:samples]
        return self.sample(weights, cells.take(chosen), round(samples / len(chosen)), rng)

    def _offered(self, cells: Written) -> list[str]:
        return [*_GIVEN, *(name for name in cells.columns if name_key(name) not in (PROMPT, *_GIVEN))]

    def _arguments(self, cells: Written) -> list[str]:
        parameters = inspect.signature(self.reward).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        return [name for name in self._offered(cells) if takes_all or name in parameters]

    def _rewards(self, cells: Written, texts: Sequence[str], written: Sequence[Completion]) -> Tensor:
        prompts = read_prompts(cells)
        completions: list[Text] = [
            text if isinstance(prompt, str) else as_dialogue(text, "assistant")
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        given = dict(zip(_GIVEN, (prompts, completions, [list(each.ids) for each in written]), strict=True))
        result = self.reward(**{name: given.get(name) or cells.values(name) for name in self._arguments(cells)})
        try:
            rewards = torch.tensor([math.nan if isinstance(each, str) else float(each) for each in result], dtype=float)  # type: ignore[arg-type]
        except (TypeError, ValueError):
            rewards = torch.empty(0)
        if len(rewards) != len(texts) or not rewards.isfinite().all():
            raise SettingError(
                _KEY, f"it gave {brief(result)} for {len(texts)} completions. Return a finite number for each."
            )
        return rewards


def reward_metrics(rollouts: Rollouts) -> dict[str, float]:
    """The mean reward, its standard error, and `distinct_words`, which falls if the model collapses."""
    rewards, words = rollouts.rewards, [word for text in rollouts.texts for word in text.casefold().split()]
    metrics = {"reward": float(rewards.mean()), "distinct_words": len(set(words)) / max(len(words), 1)}
    return metrics | ({"reward_error": float(rewards.std()) / len(rewards) ** 0.5} if len(rewards) > 1 else {})
