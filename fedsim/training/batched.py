"""Many clients' training as one batch: each step moves every client that still has rows."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, cast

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
from fedsim.training.replay import Replay

if TYPE_CHECKING:
    from fedsim.base.client import Client


@dataclass(frozen=True)
class Member:
    """One client of a cohort, and the weights that it starts from."""

    data: ClientData
    instruction: Parts
    state: Parts
    start: Weights


class Gradients(Protocol):
    """One way to differentiate a cohort's step."""

    def gradients(self, weights: CohortWeights, batch: Rows, scale: Tensor) -> tuple[Tensor, dict[str, Stack]]:
        """Each row's loss, and each client's gradient of `sum(scale * loss)`. Both are (clients, rows)."""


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
        self.usual_rows = float(np.average(self.steps, weights=self.steps)) * width
        """Of the client that the average step belongs to."""
        self._starts = np.cumsum(self.steps) - self.steps
        plan = self._joined(plans, width)
        real = plan != PADDING
        self._counts = real.sum(axis=1)
        self._scale = real / self._counts[:, None]
        # Padding is a real row of the same client at weight zero, so that it is as finite as the batch is.
        self._rows = np.where(real, plan, plan[:, :1])
        self._augment = members[0].data.augment
        if self._augment:
            self._variations = self._joined(list(map(plan_variations, plans, [one.data for one in members])), width)

    def __iter__(self) -> Iterator[tuple[Rows, Tensor]]:
        """Each step's batch as (clients, rows, ...), and each row's share of its client's batch; 0 for padding.

        A batch lasts until the next is asked for, because they share memory that then stays in the cache.
        """
        memory = torch.empty(0, dtype=self._pool.x.dtype)
        for lines, width in self._lines():
            batch = self._pool.take(self._rows[lines, :width], memory)
            if self._augment:
                batch = vary(batch, self._variations[lines, :width], self._augment)
            yield batch, torch.from_numpy(self._scale[lines, :width])

    def mean_losses(self, losses: Sequence[Tensor]) -> list[float]:
        """Each member's mean over the rows that it saw, from every step's loss of each row."""
        sums = np.empty(len(self._rows))
        for (lines, width), of_step in zip(self._lines(), losses, strict=True):
            sums[lines] = np.sum(of_step.cpu().double().numpy(), axis=1, where=self._scale[lines, :width] > 0)
        means: list[float] = (
            np.add.reduceat(sums, self._starts) / np.add.reduceat(self._counts, self._starts)
        ).tolist()
        return means

    def _lines(self) -> Iterator[tuple[Indices, int]]:
        for step in range(self.steps[0]):
            lines = self._starts[self.steps > step] + step
            yield lines, self._counts[lines].max()

    def _joined(self, plans: list[Indices], width: int) -> Indices:
        if all(plan.shape[1] == width for plan in plans):
            return np.concatenate(plans)
        joined = np.full((self.steps.sum(), width), PADDING)
        for start, plan in zip(self._starts.tolist(), plans, strict=True):
            joined[start : start + len(plan), : plan.shape[1]] = plan
        return joined


def steps_add_up(client: "Client") -> bool:
    """Whether a matrix changes by nothing but its loss's gradients, as the low-rank form needs."""
    return client.train.is_plain_sgd and not client.overrides("loss", "predict", "penalty")


class Cohort:
    """Trains members whose weights, instructions and states have one `form`."""

    def __init__(self, client: "Client", members: Sequence[Member], frozen: Collection[str] = ()) -> None:
        self._client, model = client, client.model
        self._lr = client.train.lr_in(members[0].data.round)
        self._schedule = _Schedule(members, client.train)
        self.members, self.examples = self._schedule.members, self._schedule.examples
        self._frozen = frozen
        trainable = [name for name in trainable_names(members[0].start, model) if name not in frozen]
        is_models_own = len(members[0].start) == len(model.names) and not client.overrides("loss", "predict")
        self._replay = Replay(model, model.operations) if model.operations and is_models_own else None
        self._has_penalty = client.overrides("penalty")
        contexts: list[tuple[Parts, Parts]] = [({}, {})] * len(members)
        if self._has_penalty or client.overrides("loss"):
            contexts = model.visit([(member.instruction, member.state) for member in self.members])
        self._mapped = Mapped(client, contexts, trainable)
        self._starts = {name: model.visit(self._start_of(name)) for name in members[0].start}
        self._weights: CohortWeights = {name: self._stack(name) for name in self._starts}
        chain = Chain.of(model, model.operations or ()) if self._replay else None
        self.losses = self._train(chain or self._replay or self._mapped)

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
            name: (dense(stack.change()).add_(stack.start) if isinstance(stack, LowRank) else stack).contiguous().cpu()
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
        start, replay = self._starts[name], self._replay
        if replay and name in replay.matrices and name not in self._frozen and len(start) == 1:
            inputs, schedule = replay.matrices[name], self._schedule
            if steps_add_up(self._client) and LowRank.pays(start[0], schedule.usual_rows * inputs):
                return LowRank(start[0], len(self.members), schedule.most_rows * inputs)
        stack = start.expand(len(self.members), *start.shape[1:])
        if replay and name in replay.kernels:  # with the channels last, as the values are
            return own(stack.movedim(2, -1)).movedim(-1, 2)
        return own(stack)

    def _train(self, source: Gradients) -> list[float]:
        model, optimizer = self._client.model, CohortOptimizer(self._weights, self._client.train, self._lr)
        stacks = cast(Weights, self._weights)  # the low-rank form is not used with a penalty
        losses = []
        with model.training(), torch.enable_grad():
            for batch, scale in self._schedule:
                of_rows, found = source.gradients(self._weights, model.visit(batch), scale)
                gradients = {name: gradient for name, gradient in found.items() if name not in self._frozen}
                if self._has_penalty:
                    optimizer.step_with_penalty(gradients, self._mapped.penalty_gradients(stacks, len(scale)))
                else:
                    optimizer.step(gradients)
                losses.append(of_rows)
        return self._schedule.mean_losses(losses)
