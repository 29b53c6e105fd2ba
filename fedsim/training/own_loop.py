"""Clients that train in a loop of the user's own, which fedsim cannot look inside."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from fedsim.common.errors import SettingError
from fedsim.common.parts import Weights
from fedsim.core.client import Client, Trained, Trainer, TrainJob
from fedsim.core.introspection import attributes_read, train_keys_read
from fedsim.core.spec import EACH_STEP_HOOKS
from fedsim.data.examples import Examples, LazyRows
from fedsim.data.federated import ClientData, Rows
from fedsim.models.estimator import Estimator
from fedsim.models.modules import Slots, as_real, copy_with
from fedsim.scenario.train import TrainSettings
from fedsim.training.fused_steps import fusing_steps
from fedsim.training.minibatches import NO_ROW, gathered, vary

_INSIDE_A_LOOP = EACH_STEP_HOOKS | {"predict", "parameter_groups", "local_steps", "work"}


class OpaqueClient(Client):
    """A client with its own training loop. It can be joined with a client that acts only before and after training."""

    takes_step_limit = False
    has_pure_hooks = False
    has_opaque_loop = True

    @classmethod
    def joined_with(cls, needed: type[Client]) -> type[Client]:
        """Make a class that inherits from this one and from `needed`, or raise TypeError with the reason."""
        own = {name for base in needed.__mro__ if not issubclass(Client, base) for name in vars(base)}
        if inside := sorted(own & _INSIDE_A_LOOP):
            raise TypeError(f"changes local training through `{inside[0]}`")
        if "__init__" in own or attributes_read(needed) & {"steps", "lr"}:
            raise TypeError("relies on the steps and the learning rate of local training")
        return type(cls.__name__, (cls, needed), {"__module__": cls.__module__})

    def refuse_unheard(self, heard: set[str], fix: str) -> None:
        """Refuse any `train` key outside `heard` that the scenario has set, because it would have no effect."""
        if self.model.pretrained or isinstance(self.model.module, Estimator) or not self.model.parameters:
            raise SettingError("model", f"{type(self).__name__} trains a torch module. Name one, as ./net.py:Net.")
        usual = TrainSettings(optimizer=self.train.optimizer).model_dump() | {"optimizer": "sgd"}
        for key, value in self.train.model_dump(exclude=heard).items():
            if value != usual[key]:
                raise SettingError(f"train.{key}", f"{type(self).__name__} has its own loop, {fix.format(key)}.")

    def module_with(self, weights: Weights) -> nn.Module:
        """Return a copy of the module with these weights, so that a loop's changes reach no other client."""
        return copy_with(self.model.module, self.model.for_module(weights))

    def weights_among(self, tensors: Mapping[str, torch.Tensor], start: Weights) -> Weights:
        """Pick the weights to send from all the tensors of the trained module."""
        if missing := [name for name in self.model.names if name not in tensors]:
            raise LookupError(f"the trained model has no {missing[0]!r}, which the scenario's model has")
        return start | {name: as_real(tensors[name].detach()).to("cpu", start[name].dtype) for name in self.model.names}


class _FitTrainer(Trainer):
    def unsupported(self, client: Client) -> str | None:
        assert isinstance(client, ModuleClient)
        read = train_keys_read(type(client))
        heard = {"batch_size", *(TrainSettings.model_fields if read is None else read)}
        heard |= {"lr", "schedule"} if "lr" in client._fit_arguments else set()
        client.refuse_unheard(heard, "which does not read `self.train.{0}`. Use that there, or remove it")
        return None

    def _leaves_instructions(self, client: Client) -> bool:
        return isinstance(client, ModuleClient) and "instruction" not in client._fit_arguments

    def train(self, client: Client, jobs: Sequence[TrainJob]) -> Iterator[Trained]:
        assert isinstance(client, ModuleClient)
        for job in jobs:
            module, lr = client.module_with(job.start).train(), client.train.lr_in(job.data.round)
            offered = {"lr": lr, "instruction": job.instruction, "state": job.state, "data": job.data}
            asked = {name: offered[name] for name in client._fit_arguments if name in offered}
            with torch.enable_grad(), fusing_steps():
                loss = client.fit(module, loader_of(job.data, client.train, client.model.dtype), **asked)
            yield Trained(client.weights_among(Slots(module).found, job.start), 0, lr, loss_in(loss), job.data)


class ModuleClient(OpaqueClient):
    """A client that runs your existing PyTorch training loop.

    Subclass it, write `fit`, and name the class under the scenario's `client` key. fedsim evaluates the model with the
    scenario's task. These clients train one at a time, and DP-SGD cannot be used with them.

    Examples:
        >>> import fedsim, torch
        >>> class Mine(fedsim.ModuleClient):
        ...     def fit(self, module, loader, lr):
        ...         optimizer = torch.optim.SGD(module.parameters(), lr)
        ...         for x, y in loader:
        ...             optimizer.zero_grad()
        ...             torch.nn.functional.cross_entropy(module(x), y).backward()
        ...             optimizer.step()
    """

    local_trainer: Trainer | None = _FitTrainer()
    is_portable = True

    def fit(self, module: nn.Module, loader: DataLoader[Any]) -> Any:
        """Train the module in place for one round.

        Add an argument named `lr` to receive the round's learning rate. Add `instruction`, `state` or `data` to receive
        what a client's other hooks get.

        Args:
            module: A copy of your model on the CPU, with the weights that the client received.
            loader: The client's training rows, shuffled again for each pass.

        Returns:
            Optionally the mean training loss, as a number or under `train_loss` or `loss` in a dict.
        """
        raise NotImplementedError("a fedsim.ModuleClient needs `fit`")

    @cached_property
    def _fit_arguments(self) -> list[str]:
        return list(inspect.signature(self.fit).parameters)

    def defaults(self) -> dict[str, Any]:
        # The learning rate that a table's columns would give is for fedsim's own loop.
        return super().defaults() | {"train.lr": TrainSettings().lr}


def loss_in(result: Any) -> float | None:
    """Read the loss from what a training loop returned: a number, a dict of metrics, or nothing."""
    if isinstance(result, Mapping):
        result = next((result[name] for name in ("train_loss", "loss") if name in result), None)
    is_number = isinstance(result, int | float | np.number) or (isinstance(result, torch.Tensor) and result.ndim == 0)
    return float(result.detach() if isinstance(result, torch.Tensor) else result) if is_number else None


class _ClientRows(Dataset[Any]):
    def __init__(self, data: ClientData, dtype: torch.dtype) -> None:
        pool, self._own = data._train_source()
        self._pool, self._examples = pool.held, pool.examples if isinstance(pool, LazyRows) else Examples(dtype)
        self._augment, self._rng = data.augment, data.rng("augment") if data.augment else None

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as a loader's worker may get, has only this client's rows."""
        return vars(self) | {"_pool": self._pool.select(self._own), "_own": np.arange(len(self._own))}

    def __len__(self) -> int:
        return len(self._own)

    def __getitem__(self, index: int) -> Any:
        if self._rng:
            row = self._varied(self._pool.take(self._own[[index]]))
            return self._examples.example(row.x[0], row.y[0], True)
        at = self._own[index].tolist()
        return self._examples.example(self._pool.x[at], self._pool.y[at], True)

    def batches(self, indices: Iterable[int], size: int) -> Iterator[Any]:
        """The batches that collating these examples in groups of `size` would give."""
        order = self._own[np.fromiter(indices, np.int64)]
        plan = np.append(order, np.full(-len(order) % size, NO_ROW)).reshape(-1, size)
        examples = self._examples
        for rows in map(self._varied, gathered(self._pool, plan)):
            yield examples.read(rows, True) if examples.has_own_code else [*map(examples.in_precision, rows.batch)]

    def _varied(self, rows: Rows) -> Rows:
        return vary(rows, self._rng.integers(2**31, size=len(rows)), self._augment) if self._rng else rows


class _Shuffled:
    """A sampler that gives the same order as fedsim's own loop, epoch by epoch."""

    def __init__(self, data: ClientData) -> None:
        self._rows, self._rng = data.train_rows, data.rng("shuffle")

    def __len__(self) -> int:
        return self._rows

    def __iter__(self) -> Iterator[int]:
        self._rng.shuffle(order := list(range(self._rows)))
        return iter(order)


class _Pass(Iterator[Any]):
    """An iterator over one epoch that has a length, as torch's own does."""

    def __init__(self, batches: Iterator[Any], length: int) -> None:
        self._batches, self._length = batches, length

    def __len__(self) -> int:
        return self._length

    def __next__(self) -> Any:
        return next(self._batches)


class _Loader(DataLoader[Any]):
    def __iter__(self) -> Any:
        """Gather whole batches at once, unless the user's loop has changed how the loader makes them."""
        rows: Any = self.dataset
        is_as_made = isinstance(rows, _ClientRows) and self.collate_fn == rows._examples.collated
        if not is_as_made or not self.batch_size or self.drop_last or self.num_workers or self.pin_memory:
            return super().__iter__()
        return _Pass(rows.batches(self.sampler, self.batch_size), len(self))


def loader_of(data: ClientData, settings: TrainSettings, dtype: torch.dtype) -> DataLoader[Any]:
    size, rows = settings.batch_rows(data.train_rows), _ClientRows(data, dtype)
    # With a generator of its own, it leaves the global one to the examples and the network.
    return _Loader(rows, size, sampler=_Shuffled(data), collate_fn=rows._examples.collated, generator=torch.Generator())
