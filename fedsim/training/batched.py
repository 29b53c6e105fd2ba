"""Many clients' training as one batch: each step moves every client that still has rows."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Protocol, cast

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.common.parts import Weights, change_dtype, own
from fedsim.core.client import Client, Trained, Trainer, TrainJob
from fedsim.core.low_rank import CohortWeights, Factored, LowRank, Stack, dense, first_clients
from fedsim.core.spec import OBJECTIVE_HOOKS, STEP_HOOKS, MethodSpec
from fedsim.data.federated import Rows
from fedsim.data.indices import Indices
from fedsim.models.estimator import Estimator
from fedsim.models.modules import has_gradient_hooks
from fedsim.models.recording import Kind, Operation
from fedsim.scenario.train import TrainSettings
from fedsim.training.minibatches import NO_ROW, plan_batches, plan_variations, vary
from fedsim.training.mlp_gradients import MlpGradients
from fedsim.training.optimizers import trainable_names
from fedsim.training.replay import Replay
from fedsim.training.vmap_gradients import VmapGradients


class Gradients(Protocol):
    """One way to differentiate a cohort's step."""

    def gradients(self, weights: CohortWeights, batch: Rows, scale: Tensor) -> tuple[Tensor, dict[str, Stack]]:
        """Each row's loss, and each client's gradient of `sum(scale * loss)`. Both are (clients, rows)."""


class _Schedule:
    """Every job's batches. Those with the most come first, so the ones still training are always the first few."""

    def __init__(self, jobs: Sequence[TrainJob], settings: TrainSettings) -> None:
        self._pool = jobs[0].data._located()[0]
        planned = []
        for job in jobs:
            rows = job.data._located()[1]
            planned.append((plan_batches(rows, job.data, settings, job.steps), len(rows), job))
        planned.sort(key=lambda one: (-len(one[0]), -one[1]))
        plans = [plan for plan, _, _ in planned]
        self.examples = [count for _, count, _ in planned]
        self.jobs = jobs = [job for _, _, job in planned]
        width = settings.batch_rows(max(self.examples))
        self.steps = np.array([len(plan) for plan in plans])
        self.most_rows = int(self.steps[0]) * width
        self.usual_rows = float(np.average(self.steps, weights=self.steps)) * width
        """Of the client that the average step belongs to."""
        self._starts = np.cumsum(self.steps) - self.steps
        plan = self._joined(plans, width)
        real = plan != NO_ROW
        self._counts = real.sum(axis=1)
        self._scale = real / self._counts[:, None]
        # Padding is a real row of the same client at weight zero, so that it is as finite as the batch is.
        self._rows = np.where(real, plan, plan[:, :1])
        self._augment = jobs[0].data.augment
        if self._augment:
            self._variations = self._joined(list(map(plan_variations, plans, [one.data for one in jobs])), width)

    def __iter__(self) -> Iterator[tuple[Rows, Tensor]]:
        """Each step's batch as (clients, rows, ...), and each row's share of its client's batch; 0 for padding.

        A batch lasts until the next is asked for, because they share memory that then stays in the cache.
        """
        memory = torch.empty(0, dtype=self._pool.held.x.dtype)
        for lines, width in self._lines():
            batch = self._pool.take(self._rows[lines, :width], memory)
            if self._augment:
                batch = vary(batch, self._variations[lines, :width], self._augment)
            yield batch, torch.from_numpy(self._scale[lines, :width])

    def mean_losses(self, losses: Sequence[Tensor]) -> list[float]:
        """Each job's mean over the rows that it saw, from every step's loss of each row."""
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
        joined = np.full((self.steps.sum(), width), NO_ROW)
        for start, plan in zip(self._starts.tolist(), plans, strict=True):
            joined[start : start + len(plan), : plan.shape[1]] = plan
        return joined


def steps_add_up(spec: MethodSpec, settings: TrainSettings) -> bool:
    """Whether a matrix changes by nothing but its loss's gradients, as the low-rank form needs."""
    return settings.is_plain_sgd and spec.client_hooks.isdisjoint(OBJECTIVE_HOOKS)


def linear_inputs(operations: Sequence[Operation]) -> dict[str, int]:
    """By the name of each linear layer's matrix, how many vectors of one row it is applied to."""
    return {str(one.weight): math.prod(one.shape[:-1]) for one in operations if one.kind is Kind.LINEAR}


class BatchedTrainer(Trainer):
    """It takes jobs whose weights, instructions and states have one `form`."""

    def __init__(self, spec: MethodSpec) -> None:
        self._spec = spec

    def unsupported(self, client: Client) -> str | None:
        if reason := self._spec.own_hook(*sorted(STEP_HOOKS)):
            return reason
        if self._spec.as_written:
            return f"{self._spec.client_class} reads its rows as written"
        if isinstance(client.model.module, Estimator):
            return "a scikit-learn estimator fits itself"
        if any(isinstance(layer, nn.RNNBase) for layer in client.model.module.modules()):
            return "torch cannot batch a recurrent layer over its weights"
        if client.model.has_other_references:
            return "the network reaches a parameter other than by its name"
        if has_gradient_hooks(client.model.module):
            return "the network has hooks on its gradients"
        return None

    def train(self, client: Client, jobs: Sequence[TrainJob]) -> "Cohort":
        return Cohort(client, self._spec, jobs)


class Cohort:
    """The stacked weights of some jobs, which it has trained by the time that it is made."""

    def __init__(self, client: Client, spec: MethodSpec, jobs: Sequence[TrainJob]) -> None:
        self._client, model, hooks = client, client.model, spec.client_hooks
        self._lr = client.train.lr_in(jobs[0].data.round)
        self._schedule = _Schedule(jobs, client.train)
        self.jobs, self.examples = self._schedule.jobs, self._schedule.examples
        self._frozen = jobs[0].frozen
        is_models_own = jobs[0].start.keys() == set(model.names) and hooks.isdisjoint({"loss", "predict"})
        operations = (model.operations if is_models_own else None) or []
        self._matrices = linear_inputs(operations)
        self._kernels = {one.weight for one in operations if one.kind is Kind.CONVOLUTION}
        self._has_penalty, self._steps_add_up = "penalty" in hooks, steps_add_up(spec, client.train)
        self._starts = {name: model.visit(self._start_of(name)) for name in jobs[0].start}
        self._weights: CohortWeights = {name: self._stack(name) for name in self._starts}
        self._reads_context = self._has_penalty or "loss" in hooks
        self.losses = self._train(
            (MlpGradients.of(model, operations) or Replay(model, operations)) if operations else self._mapped
        )

    @cached_property
    def _mapped(self) -> VmapGradients:
        model = self._client.model
        contexts = [(job.instruction, job.state) if self._reads_context else ({}, {}) for job in self.jobs]
        trainable = [name for name in trainable_names(self.jobs[0].start, model) if name not in self._frozen]
        return VmapGradients(self._client, model.visit(contexts), trainable)

    def updates(self) -> dict[str, Stack]:
        """Trained minus starting weights. It reuses the weights' memory, so it is the last call."""
        updates: dict[str, Stack] = {}
        for name, stack in self._weights.items():
            if isinstance(stack, LowRank):
                updates[name] = stack.change()
            else:
                dtype = change_dtype(stack.dtype)
                updates[name] = stack.to(dtype).sub_(self._starts[name].to(dtype))
        return updates

    def __iter__(self) -> Iterator[Trained]:
        """What sequential training would have returned for each job."""
        stacks = {
            name: (dense(stack.change()).add_(stack.start) if isinstance(stack, LowRank) else stack).contiguous().cpu()
            for name, stack in self._weights.items()
        }
        for index, job in enumerate(self.jobs):
            weights = {name: stack[index] for name, stack in stacks.items()}
            yield Trained(weights, int(self._schedule.steps[index]), self._lr, self.losses[index], job.data)

    def _start_of(self, name: str) -> Tensor:
        """The jobs' starting values, with a leading axis of one if they share them."""
        tensors = [job.start[name] for job in self.jobs]
        is_shared = all(tensor is tensors[0] for tensor in tensors)
        return (tensors[0][None] if is_shared else torch.stack(tensors)).detach()

    def _stack(self, name: str) -> Tensor | LowRank:
        start, inputs, schedule = self._starts[name], self._matrices.get(name), self._schedule
        is_factored = self._steps_add_up and name not in self._frozen and len(start) == 1
        if inputs and is_factored and LowRank.pays(start[0], schedule.usual_rows * inputs):
            return LowRank(start[0], len(self.jobs), schedule.most_rows * inputs)
        stack = start.expand(len(self.jobs), *start.shape[1:])
        if name in self._kernels:  # with the channels last, as the values are
            return own(stack.movedim(2, -1)).movedim(-1, 2)
        return own(stack)

    def _train(self, source: Gradients) -> list[float]:
        model, optimizer = self._client.model, BatchedOptimizer(self._weights, self._client.train, self._lr)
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


_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-8
_CLIP_EPSILON = 1e-6


def _clipped(gradients: Mapping[str, Stack], norm: float) -> Weights:
    """What `torch.nn.utils.clip_grad_norm_` makes of each client's gradients."""
    stacks = {name: dense(gradient) for name, gradient in gradients.items()}
    lengths = torch.stack([stack.reshape(len(stack), -1).norm(dim=1) for stack in stacks.values()]).norm(dim=0)
    factors = (norm / (lengths + _CLIP_EPSILON)).clamp(max=1)
    return {name: stack * factors.to(stack).view(-1, *[1] * (stack.ndim - 1)) for name, stack in stacks.items()}


class BatchedOptimizer:
    """A gradient covers the first clients of the stack: those that still have batches. The rest stay untouched."""

    def __init__(self, weights: CohortWeights, settings: TrainSettings, lr: float) -> None:
        self._weights = weights
        self._lr = lr
        self._settings = settings
        self._moments: dict[tuple[str, int], Tensor] = {}
        self._steps: Counter[str] = Counter()

    @torch.no_grad()
    def step(self, gradients: Mapping[str, Stack]) -> None:
        if self._settings.clip_norm and gradients:
            gradients = _clipped(gradients, self._settings.clip_norm)
        for name, gradient in gradients.items():
            stack = self._weights[name]
            if isinstance(stack, LowRank):
                assert isinstance(gradient, Factored)
                stack.descend(gradient, self._lr)
            elif isinstance(gradient, Factored) and self._settings.is_plain_sgd:
                first_clients(stack, len(gradient)).baddbmm_(gradient.left.mT, gradient.right, alpha=-self._lr)
            else:
                rule = self._sgd if self._settings.optimizer == "sgd" else self._adam
                rule(name, first_clients(stack, len(gradient)), dense(gradient))

    @torch.no_grad()
    def step_with_penalty(self, gradients: Mapping[str, Stack], penalties: Mapping[str, Tensor]) -> None:
        """Plain SGD can take the two in turn, which spares forming a factored gradient."""
        if self._settings.is_plain_sgd:
            self.step(gradients)
            self.step(penalties)
            return
        both = {name: dense(gradients[name]) + one if name in gradients else one for name, one in penalties.items()}
        self.step({**gradients, **both})

    def _moment(self, name: str, order: int, weights: Tensor) -> Tensor:
        if (name, order) not in self._moments:
            self._moments[name, order] = torch.zeros_like(weights)
        return self._moments[name, order][: len(weights)]

    def _sgd(self, name: str, weights: Tensor, gradient: Tensor) -> None:
        settings = self._settings
        if settings.weight_decay:
            gradient = gradient.add(weights, alpha=settings.weight_decay)
        if settings.momentum:
            velocity = self._moment(name, 1, weights).mul_(settings.momentum).add_(gradient)
            gradient = gradient.add(velocity, alpha=settings.momentum) if settings.nesterov else velocity
        weights.add_(gradient, alpha=-self._lr)

    def _adam(self, name: str, weights: Tensor, gradient: Tensor) -> None:
        settings = self._settings
        if settings.weight_decay and settings.optimizer == "adamw":
            weights.mul_(1 - self._lr * settings.weight_decay)
        elif settings.weight_decay:
            gradient = gradient.add(weights, alpha=settings.weight_decay)
        self._steps[name] += 1
        steps = self._steps[name]
        mean = self._moment(name, 1, weights).lerp_(gradient, 1 - _BETA_1)
        square = self._moment(name, 2, weights).mul_(_BETA_2).addcmul_(gradient, gradient, value=1 - _BETA_2)
        spread = square.sqrt().div_(math.sqrt(1 - _BETA_2**steps)).add_(_EPSILON)
        weights.addcdiv_(mean, spread, value=-self._lr / (1 - _BETA_1**steps))
