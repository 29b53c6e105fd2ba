"""Many clients' training as one batch: each step moves every client that still has rows."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor

from fedsim.data.rows import ClientData, Indices, Rows
from fedsim.exchange.factored import Stack, dense
from fedsim.parts import Parts, Weights, change_dtype, own
from fedsim.scenario.schema import TrainSettings
from fedsim.training.batches import PADDING, plan_batches, plan_variations, steps_asked, vary
from fedsim.training.chain import Chain
from fedsim.training.low_rank import CohortWeights, LowRank
from fedsim.training.mapped import Mapped
from fedsim.training.optimizers import CohortOptimizer
from fedsim.training.plain import Trained, trainable_names

if TYPE_CHECKING:
    from fedsim.base.client import Client


@dataclass(frozen=True)
class Member:
    """One client of a cohort, and the weights that it starts from."""

    data: ClientData
    instruction: Parts
    state: Parts
    start: Weights


class _Schedule:
    """Every member's batches. Those with the most come first, so the ones still training are always the first few."""

    def __init__(self, members: Sequence[Member], settings: TrainSettings) -> None:
        self._pool = members[0].data._located()[0]
        planned = []
        for member in members:
            rows, steps = member.data._located()[1], steps_asked(member.instruction, member.data, settings)
            planned.append((plan_batches(rows, member.data, settings, steps), len(rows), member))
        planned.sort(key=lambda one: (-len(one[0]), -one[1]))
        plans = [plan for plan, _, _ in planned]
        self.examples = [count for _, count, _ in planned]
        self.members = members = [member for _, _, member in planned]
        width = settings.batch_rows(max(self.examples))
        self.steps = np.array([len(plan) for plan in plans])
        self.most_rows = int(self.steps[0]) * width
        self._starts = np.cumsum(self.steps) - self.steps
        plan = self._joined(plans, width)
        self._real = plan != PADDING
        self.rows_seen = np.add.reduceat(self._real.sum(axis=1), self._starts)
        # Padding is a real row of the same client at weight zero, so that it is as finite as the batch is.
        self._rows = np.where(self._real, plan, plan[:, :1])
        self._augment = members[0].data.augment
        if self._augment:
            self._variations = self._joined(list(map(plan_variations, plans, [one.data for one in members])), width)

    def __iter__(self) -> Iterator[tuple[Rows, Tensor]]:
        """Each step's batch as (clients, rows, ...), and which of its rows are real."""
        for step in range(self.steps[0]):
            lines = self._starts[self.steps > step] + step
            width = self._real[lines].sum(axis=1).max()
            batch = self._pool.take(self._rows[lines, :width])
            if self._augment:
                batch = vary(batch, self._variations[lines, :width], self._augment)
            yield batch, torch.from_numpy(self._real[lines, :width])

    def _joined(self, plans: list[Indices], width: int) -> Indices:
        if all(plan.shape[1] == width for plan in plans):
            return np.concatenate(plans)
        joined = np.full((self.steps.sum(), width), PADDING)
        for start, plan in zip(self._starts.tolist(), plans, strict=True):
            joined[start : start + len(plan), : plan.shape[1]] = plan
        return joined


class Cohort:
    """Trains members whose weights, instructions and states have one `form`."""

    def __init__(
        self, client: "Client", members: Sequence[Member], chain: Chain | None, frozen: Collection[str] = ()
    ) -> None:
        self._client = client
        self._lr = client.train.lr_in(members[0].data.round)
        self._schedule = _Schedule(members, client.train)
        self.members, self.examples = self._schedule.members, self._schedule.examples
        self._frozen = frozen
        trainable = [name for name in trainable_names(members[0].start, client.model) if name not in frozen]
        is_models_own = len(members[0].start) == len(client.model.names)
        self._chain = chain if is_models_own and not client.overrides("loss", "predict") else None
        self._has_penalty = client.overrides("penalty")
        reads_context = self._has_penalty or client.overrides("loss")
        contexts = [(member.instruction, member.state) if reads_context else ({}, {}) for member in self.members]
        self._mapped = Mapped(client, contexts, trainable)
        self._starts = {name: self._start_of(name) for name in members[0].start}
        self._weights: CohortWeights = {name: self._stack(name) for name in self._starts}
        self._is_padding_checked = False
        self.losses = self._train()

    def changes(self) -> dict[str, Stack]:
        """Trained minus starting weights. It reuses the weights' memory, so it is the last call."""
        changes: dict[str, Stack] = {}
        for name, stack in self._weights.items():
            if isinstance(stack, LowRank):
                changes[name] = stack.change()
            else:
                dtype = change_dtype(stack.dtype)
                changes[name] = stack.to(dtype).sub_(self._starts[name].to(dtype))
        return changes

    def outcomes(self) -> Iterator[Trained]:
        """What the plain loop would have returned for each member."""
        stacks = {
            name: dense(stack.change()).add_(stack.start) if isinstance(stack, LowRank) else stack
            for name, stack in self._weights.items()
        }
        for place, member in enumerate(self.members):
            weights = {name: stack[place] for name, stack in stacks.items()}
            yield Trained(weights, int(self._schedule.steps[place]), self._lr, self.losses[place], member.data)

    def _start_of(self, name: str) -> Tensor:
        """The members' starting values, with a leading axis of one if they share them."""
        tensors = [member.start[name] for member in self.members]
        is_shared = all(tensor is tensors[0] for tensor in tensors)
        return (tensors[0][None] if is_shared else torch.stack(tensors)).detach()

    def _stack(self, name: str) -> Tensor | LowRank:
        start, rows = self._starts[name], self._schedule.most_rows
        steps_are_outer_products = self._client.train.is_plain_sgd and not self._has_penalty
        is_matrix = self._chain is not None and name in self._chain.matrices and name not in self._frozen
        if is_matrix and steps_are_outer_products and len(start) == 1 and LowRank.pays(start[0], rows):
            return LowRank(start[0], len(self.members), rows)
        return own(start.expand(len(self.members), *start.shape[1:]))

    def _train(self) -> list[float]:
        optimizer = CohortOptimizer(self._weights, self._client.train, self._lr)
        totals = torch.zeros(len(self.members), dtype=torch.float64)
        self._client.model.module.train()
        with torch.enable_grad():
            for batch, real in self._schedule:
                losses, gradients = self._gradients(batch, real)
                optimizer.step(gradients)
                totals[: len(real)] += (losses * real).sum(dim=1)
        means: list[float] = (totals / torch.from_numpy(self._schedule.rows_seen)).tolist()
        return means

    def _gradients(self, batch: Rows, real: Tensor) -> tuple[Tensor, Mapping[str, Stack]]:
        scale = real.double()
        scale /= scale.sum(dim=1, keepdim=True)
        stacks = cast(Weights, self._weights)  # the low-rank form is only used with a chain and no penalty
        gradients: dict[str, Stack]
        if self._chain:
            losses, gradients = self._chain.gradients(self._weights, batch, scale)
        else:
            losses, found = self._mapped.loss_gradients(stacks, batch, scale)
            gradients = dict(found)
            self._check_padding(stacks, batch, real)
        if self._has_penalty:
            for name, gradient in self._mapped.penalty_gradients(stacks, len(real)).items():
                gradients[name] = dense(gradients[name]) + gradient if name in gradients else gradient
        return losses, {name: gradient for name, gradient in gradients.items() if name not in self._frozen}

    def _check_padding(self, stacks: Weights, batch: Rows, real: Tensor) -> None:
        if self._is_padding_checked or real.all():
            return
        counts = real.sum(dim=1)
        # Padding repeats the first row, which a batch of one row might not notice. So prefer a longer one.
        place = int(torch.where(counts < real.shape[1], counts, 0).argmax())
        self._mapped.check_rows_are_independent(stacks, place, Rows(batch.x[place], batch.y[place]), int(counts[place]))
        self._is_padding_checked = bool(counts[place] > 1)
