"""SPARD at the server, where no client can skip it."""

from pathlib import Path
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat

from fedsim import INPUT, Round, SettingError, Updates, Weights, Wrapper
from fedsim.clients.language.adapted import Adapted
from fedsim.clients.language.examples import read_prompts_of
from fedsim.clients.language.spard.guard import Delta, Embeddings, Guard, Tau
from fedsim.clients.language.spard.projection import Constraint
from fedsim.toolkit.options import Count

_FILE = "server_safe_set.jsonl"


class Spard(Wrapper):
    """Corrects each new model on the server's own safe set, with the step of Chen et al. 2026 (arXiv:2605.28030).

    The paper has no server. A mean of adapters that each keep the constraint need not keep it.
    """

    outputs: tuple[str, ...] = (_FILE,)
    not_checkpointed = ("_*", "pool", "sample")
    earlier_defaults: ClassVar[dict[str, Any]] = {"tau": 0.2, "delta": 0.1, "embeddings": "raw"}

    def __init__(
        self,
        pool: Annotated[str, INPUT, Field(description="Trusted prompts and responses to choose from.")],
        sample: Annotated[
            str | None, INPUT, Field(description="Public prompts like the clients'. Without them, only variety counts.")
        ] = None,
        size: Annotated[Count, Field(description="Examples in the safe set.")] = 16,
        beta: Annotated[NonNegativeFloat, Field(le=16, description="The weight of relevance to `sample`.")] = 4.0,
        tau: Tau = None,
        delta: Delta = None,
        max_step: Annotated[
            PositiveFloat, Field(description="The largest multiple of the gradient that a projection subtracts.")
        ] = 1.0,
        corrections: Annotated[Count, Field(description="The most corrections in a round.")] = 20,
        embeddings: Embeddings = "centred",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.pool, self.sample, self.size, self.beta = pool, sample, size, beta
        self.corrections, self._embeddings = corrections, embeddings
        self._tau, self._delta, self._max_step = tau, delta, max_step
        self.has_server_step = True  # an optimiser's step after the correction would undo it
        self.safe: list[int] = []
        self.fingerprint = ""
        self.own_tau = 0.0

    def setup(self, round: Round) -> None:
        super().setup(round)
        if round.model is None or self.personalised or not self.has_global_model:
            raise SettingError("strategy.base", "spard corrects one global adapter. Name a base such as fedavg.")
        adapted = Adapted(round.model)
        self._guard = Guard(round.model, adapted, "strategy.pool", self.pool, self._embeddings)
        self._guard.warn_if_loose(self._constraint())
        self._task = adapted.dialogues(read_prompts_of("strategy.sample", self.sample) if self.sample else []).prompts

    def aggregate(self, updates: Updates) -> Weights | None:
        change, round, guard = super().aggregate(updates), updates.round, self._guard
        if change is None:
            return None
        if not self.safe:
            count, rng = min(self.size, len(guard.pool.rows)), round.rng("safe set")
            self.safe = guard.choose(round.weights, self._task, count, "diverse", self.beta, rng)
            self.fingerprint, self.own_tau = guard.fingerprint, guard.own_threshold(round.weights, self.safe)
        guard.refuse_other_pool(self.fingerprint)
        weights = {name: (tensor + change.get(name, 0)).requires_grad_() for name, tensor in round.weights.items()}
        constraint, done, losses = self._constraint(), 0, [guard.mean_loss(weights, self.safe)]
        while done < self.corrections and constraint.is_broken(losses[-1]):
            constraint.descend([*weights.values()], losses[-1], self._gradients(weights))
            done, losses = done + 1, [*losses, guard.mean_loss(weights, self.safe)]
        round.record(server_corrections=done, uncorrected_safe_loss=losses[0], server_safe_loss=losses[-1])
        return {name: tensor.detach() - round.weights[name] for name, tensor in weights.items()} if done else change

    def export(self, round: Round, folder: Path) -> None:
        super().export(round, folder)
        self._guard.pool.write(self.safe, folder / _FILE)

    def _constraint(self) -> Constraint:
        return Constraint.at(self.own_tau if self._tau is None else self._tau, self._delta, self._max_step)

    @torch.enable_grad()
    def _gradients(self, weights: Weights) -> list[torch.Tensor]:
        for tensor in weights.values():
            tensor.grad = torch.zeros_like(tensor)
        for part in self._guard.parts(self.safe):
            (self._guard.losses(weights, part).sum() / len(self.safe)).backward()
        return [tensor.grad for tensor in weights.values() if tensor.grad is not None]
