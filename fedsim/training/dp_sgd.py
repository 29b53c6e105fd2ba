"""DP-SGD (Abadi et al. 2016, arXiv:1607.00133) with Opacus's optimiser.

A model here is a function of its weights, which Opacus's hooks cannot follow. So each row's gradient comes from the
client's own `loss` on that row alone, which also means that no loss or layer can mix the rows.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from fedsim.common.parts import Parts, Weights, own
from fedsim.common.quiet_opacus import opacus
from fedsim.common.randomness import NoiseSource, Secret, SecretSeed, keyed_globals, stream
from fedsim.core.client import Client, TrainJob
from fedsim.data.examples import LazyRows
from fedsim.data.federated import ClientData, Rows
from fedsim.data.indices import Indices
from fedsim.models.estimator import Estimator
from fedsim.scenario.train import TrainSettings
from fedsim.training.minibatches import count_steps, vary
from fedsim.training.sequential import SequentialTrainer

_GRADIENT_BYTES = 256 * 1024**2
"""For the rows' own gradients. A batch that needs more is taken in parts."""


def sampling_rate(settings: TrainSettings, rows: int) -> float:
    return settings.batch_rows(rows) / rows


def _refuse(*_: object) -> NoReturn:
    raise PermissionError("with privacy.level: example, only DP-SGD may read the rows, and the client reads them too")


class _Counted:
    """Rows of which only the number can be known."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    x = y = take = select = batch = held = written = cells = property(_refuse)


class WithoutTrainingRows(ClientData):
    """What every hook sees of a client whose training rows are for DP-SGD alone."""

    def __init__(self, data: ClientData) -> None:
        vars(self).update(vars(data), train=_Counted(len(data._located()[1])))

    def texts(self, column: str) -> NoReturn:
        _refuse()

    def _located(self) -> NoReturn:
        _refuse()


class SealedData(WithoutTrainingRows):
    """A view whose rows only DP-SGD reads, for a set number of steps. Whatever the client's hooks then send or
    remember follows from noised gradients."""

    def __init__(
        self, data: ClientData, clip: float, noise: float, steps: int, source: Callable[[str, str, int], NoiseSource]
    ) -> None:
        super().__init__(data)
        vars(self).update({split: _Counted(len(getattr(data, split))) for split in ("validation", "test")})
        self._data, self._clip, self._noise, self._steps_left = data, clip, noise, steps
        self._batch_source = source("private batches", data.client, data.round)
        self._noise_source = source("private noise", data.client, data.round)


class _Blanks(ClientData):
    """Rows of zeros in place of a client's training rows."""

    def __init__(self, data: ClientData, count: int) -> None:
        vars(self).update(vars(data))
        pool = data._located()[0]
        if isinstance(pool, LazyRows):  # only an example can show its form
            self._rows: Rows = pool.select(np.zeros(count, np.int64)).converted(_without_values)
        else:
            self._rows = Rows(pool.x.new_zeros(count, *pool.x.shape[1:]), pool.y.new_zeros(count, *pool.y.shape[1:]))

    def _located(self) -> tuple[Rows, Indices]:
        return self._rows, np.arange(len(self._rows))


def _without_values(leaf: Any) -> Any:
    return torch.zeros_like(leaf) if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf


def sealed_blanks(data: ClientData, settings: TrainSettings) -> SealedData:
    """For a trial of DP-SGD, which no budget pays for, and which therefore must not read a training row."""
    blanks = _Blanks(data, settings.batch_rows(2))  # no more than a batch, so that each is drawn
    return SealedData(
        blanks, clip=1.0, noise=1.0, steps=count_steps(data.train_rows, settings), source=partial(stream, 0)
    )


class DpSgdTrainer(SequentialTrainer):
    """It trains only on `SealedData`, which brings the clip, the noise and the steps that have been paid for."""

    def unsupported(self, client: Client) -> str | None:
        if isinstance(client.model.module, Estimator):
            return "an estimator fits itself, so its gradients cannot be clipped. Use linear or mlp"
        if any(tensor.requires_grad and tensor.element_size() < 4 for tensor in client.model.module.parameters()):
            return "in half precision, rounding could let one row move a step past the clip. Train in float32"
        return None

    def cpu_reason(self, client: Client) -> str:
        return "DP-SGD draws its noise there"

    def _descend(
        self, client: Client, weights: Weights, optimizer: torch.optim.Optimizer, job: TrainJob, visit: object
    ) -> tuple[int, float]:
        if not isinstance(job.data, SealedData):
            _refuse()
        steps = count_steps(len(job.data.train), client.train.with_steps(job.steps))
        train_privately(client, weights, optimizer, steps, job.instruction, job.state, job.data)
        return steps, math.nan


def train_privately(
    client: Client,
    weights: Weights,
    optimizer: torch.optim.Optimizer,
    steps: int,
    instruction: Parts,
    state: Parts,
    data: SealedData,
) -> None:
    """Moves the optimiser's tensors, which are among `weights`."""
    if steps > data._steps_left:
        raise PermissionError("the client trains for more steps than a round has, which its epsilon does not cover")
    data._steps_left -= steps
    size = client.train.batch_rows(len(data.train))
    private = opacus().optimizers.DPOptimizer(
        optimizer, noise_multiplier=data._noise, max_grad_norm=data._clip, expected_batch_size=size
    )
    private.add_noise = lambda: _add_noise(private.params, data._noise * data._clip, data._noise_source)
    gradients = _RowGradients(client, weights, instruction, state)
    at_once = client.train.micro_batch or max(_GRADIENT_BYTES // sum(leaf.nbytes for leaf in private.params), 1)
    # One more row would shift the other rows' dropout masks in a way that the seed could foretell.
    is_deployed = isinstance(data._noise_source, Secret)
    with keyed_globals(SecretSeed.create(), "private training") if is_deployed else nullcontext():
        for batch in _poisson_batches(data, sampling_rate(client.train, len(data.train)), steps):
            for start in range(0, max(len(batch), 1), at_once):  # an empty batch is a step of noise alone
                private.zero_grad(set_to_none=True)
                gradients.attach(batch.take(np.arange(start, min(start + at_once, len(batch)))))
                private.signal_skip_step(start + at_once < len(batch))
                private.pre_step()
            with torch.enable_grad():  # the penalty reads no row, so it needs neither clipping nor noise
                penalty = client.penalty(weights, instruction, state)
                if penalty is not None and penalty.requires_grad:
                    penalty.backward()
            optimizer.step()
            with torch.no_grad():
                client.after_each_step(weights, instruction, state)
    private.zero_grad(set_to_none=True)


def _poisson_batches(data: SealedData, rate: float, steps: int) -> Iterator[Rows]:
    rows, source = data._data.train, data._batch_source
    for _ in range(steps):
        batch = rows.take(np.flatnonzero(source.random(len(rows)) < rate))
        if data.augment and len(batch):
            batch = vary(batch, (source.random(len(batch)) * 2**31).astype(np.int64), data.augment)
        yield batch


def _add_noise(leaves: list[Any], spread: float, source: NoiseSource) -> None:
    """In place of Opacus's own, which draws from a generator that is not cryptographic."""
    for leaf in leaves:
        noise = torch.from_numpy(source.standard_normal(leaf.numel())).view(leaf.shape)
        leaf.grad = (leaf.summed_grad + spread * noise).to(leaf.dtype)


class _RowGradients:
    def __init__(self, client: Client, weights: Weights, instruction: Parts, state: Parts) -> None:
        self._client, self._weights, self._context = client, weights, (instruction, state)
        self._leaves = {name: tensor for name, tensor in weights.items() if tensor.requires_grad}
        self._can_map = client.model.pretrained is None

    def attach(self, rows: Rows) -> None:
        """Give each trained tensor its `grad_sample`, as Opacus reads it."""
        for name, stack in self._of(rows).items():
            # A row that made the update NaN would show that it was in the batch.
            vars(self._leaves[name])["grad_sample"] = stack.nan_to_num(0, 0, 0)

    def _of(self, rows: Rows) -> Weights:
        # The user's collate function may mix the rows, so it gets one at a time.
        if self._can_map and len(rows) and not (isinstance(rows, LazyRows) and rows.examples.fallback_reason):
            self._can_map = False
            with suppress(RuntimeError, NotImplementedError):  # the loop below raises whatever is the loss's own fault
                mapped = torch.vmap(torch.func.grad(self._loss_of_row), (None, 0, 0), randomness="different")
                stacks: Weights = mapped({name: leaf.detach() for name, leaf in self._leaves.items()}, rows.x, rows.y)
                self._can_map = True
                return stacks
        stacks = {name: leaf.new_zeros(len(rows), *leaf.shape) for name, leaf in self._leaves.items()}
        for index in range(len(rows)):
            with torch.enable_grad():
                loss = self._loss(self._leaves, rows.take(np.array([index])))
                found = torch.autograd.grad(loss, list(self._leaves.values()), materialize_grads=True)
            for stack, gradient in zip(stacks.values(), found, strict=True):
                stack[index] = gradient
        return stacks

    def _loss_of_row(self, leaves: Weights, x: Tensor, y: Tensor) -> Tensor:
        return self._loss(leaves, Rows(x[None], y[None]))

    def _loss(self, leaves: Weights, row: Rows) -> Tensor:
        # Copies, so that nothing a model writes into its buffers outlives the row.
        buffers = {name: own(self._weights[name]) for name in self._client.model.buffers}
        return self._client.loss(self._weights | buffers | leaves, row, *self._context).mean()
