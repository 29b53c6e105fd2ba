"""DP-SGD (Abadi et al. 2016, arXiv:1607.00133), with the steps that Opacus's optimiser takes."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from fedsim.common.parts import Weights
from fedsim.common.randomness import NoiseSource, Secret, SecretSeed, keyed_globals, stream
from fedsim.core.client import Client, TrainJob
from fedsim.core.spec import MethodSpec
from fedsim.data.examples import LazyRows
from fedsim.data.federated import ClientData, Rows
from fedsim.data.indices import Indices
from fedsim.models.estimator import Estimator
from fedsim.scenario.train import TrainSettings
from fedsim.training.contexts import Context
from fedsim.training.dropout import Dropout
from fedsim.training.minibatches import count_steps, vary
from fedsim.training.row_gradients import RowGradients
from fedsim.training.sequential import SequentialTrainer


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
        self._dropout_source = source("private dropout", data.client, data.round)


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
        train_privately(client, self.spec, weights, optimizer, steps, (job.instruction, job.state), job.data)
        return steps, math.nan


def train_privately(
    client: Client,
    spec: MethodSpec,
    weights: Weights,
    optimizer: torch.optim.Optimizer,
    steps: int,
    context: Context,
    data: SealedData,
) -> None:
    """Moves the optimiser's tensors, which are among `weights`."""
    if steps > data._steps_left:
        raise PermissionError("the client trains for more steps than a round has, which its epsilon does not cover")
    data._steps_left -= steps
    size = client.train.batch_rows(len(data.train))
    leaves = {name: tensor for name, tensor in weights.items() if tensor.requires_grad}
    counts = [leaf.numel() for leaf in leaves.values()]
    # One more row would shift the other rows' dropout masks in a way that the seed could foretell.
    source = data._dropout_source
    dropout = Dropout(np.random.default_rng() if isinstance(source, Secret) else source)
    gradients = RowGradients(client, spec, weights, context, dropout)
    with keyed_globals(SecretSeed.create(), "private training") if isinstance(source, Secret) else nullcontext():
        for batch in _poisson_batches(data, sampling_rate(client.train, len(data.train)), steps):
            # An empty batch is a step of noise alone.
            noise = gaussian_noise(data._noise_source, sum(counts), data._noise * data._clip / size, client.model.dtype)
            means = {
                name: each.view(leaves[name].shape) for name, each in zip(leaves, noise.split(counts), strict=True)
            }
            gradients.add_clipped(batch, data._clip, 1 / size, means)
            for name, leaf in leaves.items():
                leaf.grad = means[name] if leaf.is_contiguous() else torch.empty_like(leaf).copy_(means[name])
            with torch.enable_grad():  # the penalty reads no row, so it needs neither clipping nor noise
                penalty = client.penalty(weights, *context)
                if penalty is not None and penalty.requires_grad:
                    penalty.backward()
            optimizer.step()
            with torch.no_grad():
                client.after_each_step(weights, *context)


def _poisson_batches(data: SealedData, rate: float, steps: int) -> Iterator[Rows]:
    rows, source = data._data.train, data._batch_source
    for _ in range(steps):
        batch = rows.take(np.flatnonzero(source.random(len(rows)) < rate))
        if data.augment and len(batch):
            batch = vary(batch, (source.random(len(batch)) * 2**31).astype(np.int64), data.augment)
        yield batch


def gaussian_noise(source: NoiseSource, count: int, spread: float, dtype: torch.dtype) -> Tensor:
    """A simulation in float32 takes it by Box and Muller's transform, which is thrice as fast as numpy's normals."""
    if isinstance(source, Secret) or dtype != torch.float32:
        return torch.from_numpy(source.standard_normal(count)).mul_(spread).to(dtype)
    words = source.bit_generator.random_raw(math.ceil(count / 2)).view(np.int32)
    words &= 2**31 - 1
    noise = torch.from_numpy(words.astype(np.float32))
    radii, angles = noise.chunk(2)
    # A fraction of its own lets a uniform draw come arbitrarily close to 0, so that the tails are not cut off.
    radii.add_(1 - source.random()).mul_(2**-31).log_().mul_(-2 * spread**2).sqrt_()
    sines = angles.mul_(2 * math.pi * 2**-31).sin()
    angles.cos_().mul_(radii)
    radii.mul_(sines)
    return noise[:count]
