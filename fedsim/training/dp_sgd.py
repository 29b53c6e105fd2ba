"""DP-SGD (Abadi et al. 2016, arXiv:1607.00133), with the steps that Opacus's optimiser takes."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NoReturn, cast

import numpy as np
import torch
from numpy.typing import NDArray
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
from fedsim.training.minibatches import NO_ROW, count_steps, vary
from fedsim.training.row_gradients import RowGradients
from fedsim.training.sequential import SequentialTrainer

_LEAST_FRACTION = 2**-60


def sampling_rate(settings: TrainSettings, rows: int) -> float:
    return settings.batch_rows(rows) / rows


def _refuse(*_: object) -> NoReturn:
    raise PermissionError("with privacy.level: example, only DP-SGD may read the rows, and the client reads them too")


class _Counted:
    """Stands for rows whose number may be read, and nothing else."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    x = y = take = select = batch = held = written = cells = property(_refuse)


class WithoutTrainingRows(ClientData):
    """A client's data as its hooks see it when only DP-SGD may read the training rows."""

    def __init__(self, data: ClientData) -> None:
        vars(self).update(vars(data), train=_Counted(len(data._located()[1])))

    def texts(self, column: str) -> NoReturn:
        _refuse()

    def _located(self) -> NoReturn:
        _refuse()


class SealedData(WithoutTrainingRows):
    """A client's data that only DP-SGD can read, for a fixed number of steps.

    Whatever the client's hooks then send or remember is computed from noisy gradients.
    """

    def __init__(
        self, data: ClientData, clip: float, noise: float, steps: int, source: Callable[[str, str, int], NoiseSource]
    ) -> None:
        super().__init__(data)
        vars(self).update({split: _Counted(len(getattr(data, split))) for split in ("validation", "test")})
        self._data, self._clip, self._noise, self._steps_left = data, clip, noise, steps
        self._batch_source = source("private batches", data.client, data.round)
        self._noise_source = source("private noise", data.client, data.round)
        self._dropout_source = source("private dropout", data.client, data.round)


def sealed(data: ClientData) -> SealedData:
    return data if isinstance(data, SealedData) else _refuse()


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
    """Return rows of zeros for a trial run of DP-SGD, which spends no budget and so must not read real rows."""
    blanks = _Blanks(data, settings.batch_rows(2))  # no more than a batch, so that each is drawn
    return SealedData(
        blanks, clip=1.0, noise=1.0, steps=count_steps(data.train_rows, settings), source=partial(stream, 0)
    )


class DpSgdTrainer(SequentialTrainer):
    """Trains with DP-SGD on `SealedData`, which carries the clip, the noise and the steps charged to the budget."""

    cpu_reason = "DP-SGD draws its noise there"

    def unsupported(self, client: Client) -> str | None:
        if isinstance(client.model.module, Estimator):
            return "an estimator fits itself, so its gradients cannot be clipped. Use linear or mlp"
        if client.model.task.mixes_rows:
            return "its loss compares the rows of a batch, so no row has a gradient of its own to clip"
        if any(tensor.requires_grad and tensor.element_size() < 4 for tensor in client.model.module.parameters()):
            return "in half precision, rounding could let one row move a step past the clip. Train in float32"
        return None

    def _descend(
        self, client: Client, weights: Weights, optimizer: torch.optim.Optimizer, job: TrainJob
    ) -> tuple[int, float]:
        data = sealed(job.data)
        steps = count_steps(len(job.data.train), client.train.with_steps(job.steps))
        train_privately(client, self.spec, weights, optimizer, steps, (job.instruction, job.state), data)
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
    """Take DP-SGD steps. They change the optimiser's tensors, which are among `weights`, in place."""
    plan, variations = plan_poisson_batches(data, client.train, steps)
    leaves = {name: tensor for name, tensor in weights.items() if tensor.requires_grad}
    shapes = {name: leaf.shape for name, leaf in leaves.items()}
    gradients = RowGradients(client, spec, weights, context, private_dropout(data))
    size, is_deployed = client.train.batch_rows(len(data.train)), isinstance(data._noise_source, Secret)
    # As in `private_dropout`, for whatever draws from the global generators.
    with keyed_globals(SecretSeed.create(), "private training") if is_deployed else nullcontext():
        for rows, numbers in zip(plan, variations, strict=True):
            batch = data._data.train.take(rows[rows != NO_ROW])
            if data.augment and len(batch):
                batch = vary(batch, numbers[: len(batch)], data.augment)
            means = step_noise([data], client.train, shapes, client.model.dtype)  # all that an empty batch gives
            gradients.add_clipped(batch, data._clip, 1 / size, means)
            for name, leaf in leaves.items():
                leaf.grad = means[name][0] if leaf.is_contiguous() else torch.empty_like(leaf).copy_(means[name][0])
            with torch.enable_grad():  # the penalty reads no row, so it needs neither clipping nor noise
                penalty = client.penalty(weights, *context)
                if penalty is not None and penalty.requires_grad:
                    penalty.backward()
            optimizer.step()
            with torch.no_grad():
                client.after_each_step(weights, *context)


def plan_poisson_batches(data: SealedData, settings: TrainSettings, steps: int) -> tuple[Indices, Indices]:
    """Draw each step's rows, padded with `NO_ROW`, and their augmentations. This uses up the allowed steps."""
    if steps > data._steps_left:
        raise PermissionError("the client trains for more steps than a round has, which its epsilon does not cover")
    data._steps_left -= steps
    source, rate, drawn = data._batch_source, sampling_rate(settings, len(data.train)), []
    for _ in range(steps):
        rows = np.flatnonzero(source.random(len(data.train)) < rate)
        drawn.append((rows, source.random(len(rows)) * 2**31 if data.augment else rows))
    both = np.full((2, steps, max(1, *(len(rows) for rows, _ in drawn))), NO_ROW)
    for step, pair in enumerate(drawn):
        both[:, step, : len(pair[0])] = pair
    return both[0], both[1]


def private_dropout(data: SealedData) -> Dropout:
    """Use secret masks at a real site, since an extra row would shift seeded masks in a predictable way."""
    return Dropout(np.random.default_rng() if isinstance(data._dropout_source, Secret) else data._dropout_source)


def step_noise(
    clients: Sequence[SealedData], settings: TrainSettings, shapes: Mapping[str, torch.Size], dtype: torch.dtype
) -> Weights:
    """Draw the noise on each client's mean gradient, for every tensor."""
    counts = [shape.numel() for shape in shapes.values()]
    deviations = [data._noise * data._clip / settings.batch_rows(len(data.train)) for data in clients]
    noise = gaussian_noise([data._noise_source for data in clients], deviations, sum(counts), dtype)
    return {name: part.view(-1, *shapes[name]) for name, part in zip(shapes, noise.split(counts, dim=1), strict=True)}


def gaussian_noise(
    sources: Sequence[NoiseSource], deviations: Sequence[float], count: int, dtype: torch.dtype
) -> Tensor:
    """Draw one row of noise from each source. A float32 simulation uses Box-Muller, which takes a third of the time."""
    if dtype != torch.float32 or any(isinstance(source, Secret) for source in sources):
        scale = torch.tensor(deviations, dtype=torch.float64)[:, None]
        return torch.from_numpy(np.stack([source.standard_normal(count) for source in sources])).mul_(scale).to(dtype)
    draws = np.empty((len(sources), 2, math.ceil(count / 2)), np.float32)
    for source, deviation, own in zip(cast(Sequence[np.random.Generator], sources), deviations, draws, strict=True):
        _fill_with_noise(own, source, deviation)
    return torch.from_numpy(draws).flatten(1)[:, :count]


def _fill_with_noise(pairs: NDArray[np.float32], source: np.random.Generator, deviation: float) -> None:
    """In numpy, whose logarithm and sines are twice as fast as torch's on AMD's processors."""
    pairs[:] = np.asarray(source.bit_generator.random_raw(pairs.shape[1])).view(np.int32).reshape(pairs.shape)
    radii, angles = pairs
    # With a fraction of its own, a uniform draw can come arbitrarily close to 0, so the tails are not cut off.
    radii += np.float32(source.uniform(_LEAST_FRACTION, 1 - 2**-24))
    np.abs(radii, out=radii)
    radii *= np.float32(2**-31)
    np.log(radii, out=radii)
    radii *= np.float32(-2 * deviation**2)
    np.sqrt(radii, out=radii)
    angles *= np.float32(math.pi * 2**-31)
    sines = np.sin(angles)
    np.cos(angles, out=angles)
    angles *= radii
    radii *= sines
