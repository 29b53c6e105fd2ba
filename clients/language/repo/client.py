"""The client `repo`."""

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fedsim import AsWritten, Function, Parts, Rows, SettingError, Weights
from fedsim.clients.language.causal import mask_of
from fedsim.clients.language.repo.pairs import SIDES, Pair, read_pairs
from fedsim.clients.language.repo.regret import Variant, log_ratio, negative_regret, preference_loss
from fedsim.clients.language.rewards import Sampler, reward_metrics
from fedsim.clients.language.tuning import TuningClient, logger
from fedsim.toolkit.options import Count
from fedsim.toolkit.tensors import tensors_sha256

_references: WeakKeyDictionary[torch.nn.Module, dict[object, Tensor]] = WeakKeyDictionary()
"""For each backbone, the pairs' reference log-probabilities. The arms of a comparison share them."""


class Judged(NamedTuple):
    """The loss and the margins of each pair."""

    loss: Tensor
    margin: Tensor
    ratio_margin: Tensor
    """The margin of the plain log-ratio to the reference, which is comparable across losses."""


class RepoClient(TuningClient):
    """RePO (Kim et al. 2026, arXiv:2606.09124), with DPO as its baseline. The reference is the starting model."""

    as_written = AsWritten(columns=SIDES)

    def __init__(
        self,
        loss: Annotated[
            Literal["repo", "repo-det", "dpo", "dpo-normalised"],
            Field(description="`repo` is `repo-det` for pairs without `chosen_logps` and `rejected_logps`."),
        ] = "repo",
        variant: Annotated[Variant, Field(description="RePO as in the authors' code, or as in their paper.")] = "code",
        scale: Annotated[
            PositiveFloat | None, Field(description="RePO's alpha or DPO's beta. Default: 1, or 0.1 for `dpo`.")
        ] = None,
        rejected_weight: Annotated[
            NonNegativeFloat, Field(description="RePO's lambda, the weight of the rejected response's score.")
        ] = 1.0,
        sft: Annotated[NonNegativeFloat, Field(description="The weight of the chosen response's own loss.")] = 0.0,
        chat: Annotated[bool, Field(description="Put plain text in the chat template, as messages are.")] = False,
        reward: Annotated[
            Function,
            Field(description="A function that evaluates samples on the test prompts. Training does not use it."),
        ] = None,
        samples: Annotated[Count, Field(description="How many samples `reward` scores.")] = 256,
        new_tokens: Annotated[Count, Field(description="The most tokens in such a sample.")] = 64,
    ) -> None:
        self.kind, self.variant, self.scale = loss, variant, scale or (0.1 if loss == "dpo" else 1.0)
        self.rejected_weight, self.sft, self.chat = rejected_weight, sft, chat
        self.reward, self.samples, self.new_tokens = reward, samples, new_tokens

    def setup(self) -> None:
        super().setup()
        self._start = self.model.initial_weights()
        self._start_digest = tensors_sha256(self._start)
        self._sampler = Sampler(self.adapted, self.reward, self.new_tokens, self.chat) if self.reward else None

    def check(self, rows: Rows) -> None:
        pairs = read_pairs(rows.cells, self.adapted.encoder, self.chat)
        self.note_cut(sum(pair.is_cut for pair in pairs), rows)
        if alike := sum(pair.responses[0] == pair.responses[1] for pair in pairs):
            logger.warning("In %d of %d pairs the two responses have the same tokens.", alike, len(pairs))
        if self.kind == "repo" and (lacking := sum(pair.behaviour is None for pair in pairs)):
            logger.info(
                "%d of %d pairs have no chosen_logps, so their loss is repo-det. `python -m %s logps` adds them.",
                lacking,
                len(pairs),
                __package__,
            )
        if self._sampler:
            if "prompt" not in rows.cells:
                raise SettingError(
                    "client.reward", "it needs a column `prompt` to sample from. Add it, or remove this."
                )
            self._sampler.check(rows.cells)

    def loss(self, weights: Weights, batch: Rows, instruction: Parts, state: Parts) -> Tensor:
        return self._judge(
            weights, read_pairs(batch.cells, self.adapted.encoder, self.chat), self.model.is_training
        ).loss

    def compute_metrics(self, weights: Weights, rows: Rows) -> dict[str, float]:
        pairs = read_pairs(rows.cells, self.adapted.encoder, self.chat)
        size = self.train.micro_batch or self.train.batch_rows(len(pairs))
        parts = [self._judge(weights, pairs[start : start + size]) for start in range(0, len(pairs), size)]
        loss, margin, ratio_margin = (torch.cat(values).double() for values in zip(*parts, strict=True))
        metrics = {"accuracy": _right(margin), "loss": float(loss.mean()), "ratio_accuracy": _right(ratio_margin)}
        if not self._sampler:
            return metrics
        rollouts = self._sampler.sample_held_out(weights, rows.cells, self.samples)
        reference = self.adapted.under(self._start).log_probs(rollouts.prompts, rollouts.ids)
        gap = sum(sum(each.log_probs) for each in rollouts.completions) - float(reference.double().sum())
        return metrics | reward_metrics(rollouts) | {"kl": gap / len(reference)}

    def _judge(self, weights: Weights, pairs: Sequence[Pair], dropout: bool = False) -> Judged:
        """Evaluate pairs. In the batch, chosen and rejected responses alternate."""
        responses = [ids for pair in pairs for ids in pair.responses]
        policy = self.adapted.under(weights, dropout).log_probs([p.prompt for p in pairs for _ in SIDES], responses)
        mask = mask_of(responses)
        kept = [own for pair in pairs for own in self._reference(pair)]
        reference = pad_sequence(kept, batch_first=True)
        if self.kind in ("dpo", "dpo-normalised"):
            scores = log_ratio(policy, reference, mask, normalised=self.kind != "dpo")
        else:
            given = [own for pair in pairs for own in (self.kind == "repo" and pair.behaviour) or ([], [])]
            behaviour = policy.new_tensor([own + [0.0] * (mask.shape[1] - len(own)) for own in given])
            scores = negative_regret(policy, reference, behaviour, mask, self.variant)
        loss = preference_loss(scores[::2], scores[1::2], self.scale, self.rejected_weight)
        ratios, likelihood = log_ratio(policy, reference, mask), policy[::2].sum(dim=1) / mask[::2].sum(dim=1)
        return Judged(loss - self.sft * likelihood, scores[::2] - scores[1::2], ratios[::2] - ratios[1::2])

    @torch.no_grad()
    def _reference(self, pair: Pair) -> Tensor:
        """A pair at a time, so that the last digits do not depend on the batch that first held it."""
        causal = self.adapted.under(self._start)
        known = _references.setdefault(causal.network, {})
        if (key := (self._start_digest, torch.get_num_threads(), pair.prompt, pair.responses)) not in known:
            known[key] = causal.log_probs([pair.prompt] * len(SIDES), pair.responses)
        return known[key]


def _right(margins: Tensor) -> float:
    """The share of positive margins. A tie, up to rounding, counts as a half."""
    return float((margins.round(decimals=3).sign().mean() + 1) / 2)
