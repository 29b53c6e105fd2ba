"""The interface of a pretrained network that runs, places and saves its own tensors."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedsim.common.parts import Weights
from fedsim.data.tokens import PADDING, Encoder
from fedsim.scenario.train import TrainSettings


class Placement(NamedTuple):
    """The precision and device that the scenario asks for. A model's constructor may take it as `placement`.

    Attributes:
        dtype: The type from `runtime.precision`.
        device: The device's name, such as `cpu` or `cuda`.
    """

    dtype: torch.dtype
    device: str


class PretrainedModel(nn.Module, ABC):
    """The base class of a large model of which only some tensors train.

    Its parameters are the trained tensors, and `run` combines them with the frozen rest. The constructor should load
    nothing else that is large. Besides its options, it may take the arguments `encoder`, `preparation` and `placement`.
    """

    encoder: Encoder
    """What turns rows into the model's inputs."""
    fallback_reason: str | None = "they take turns on one network"
    """Why several clients cannot share a forward pass. If it is None, the model must define `run_each`."""
    tokens_in_a_pass = 0
    """The number of tokens, including padding, beyond which sharing a pass gains nothing."""
    drops_out = True
    """Whether training uses dropout. It is turned off when two trainers must agree exactly."""
    output: str
    """The name of the folder in a run that `save` writes to."""
    private: tuple[str, ...] = ()
    """The parameters that each client must keep to itself."""

    @staticmethod
    @abstractmethod
    def make_encoder(options: Mapping[str, Any]) -> Encoder:
        """Create the tokenizer or image processor from the options. It is needed before the model is built."""

    @staticmethod
    def defaults(options: Mapping[str, Any], train: TrainSettings) -> dict[str, Any]:
        """Return defaults, by dotted key, for settings that the scenario and the strategy leave out."""
        return {}

    @abstractmethod
    def load(self) -> None:
        """Load the frozen weights that `run` needs. `fedsim check` never calls this."""

    @abstractmethod
    def run(self, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
        """Compute the outputs for a batch. `weights` may hold more tensors than the model's own parameters."""

    def run_each(self, weights: Sequence[Mapping[str, Tensor]], x: Sequence[Tensor]) -> Tensor:
        """Run several batches in one pass, each under its own weights, and return the concatenated outputs."""
        raise NotImplementedError

    def lengths(self, x: Tensor) -> Tensor:
        """Each row's number of tokens. An image counts as one."""
        return torch.ones(len(x)) if x.is_floating_point() else (x[:, 0] != PADDING).sum(dim=1)

    @abstractmethod
    def generate(self, weights: Mapping[str, Tensor], x: Tensor) -> list[str]:
        """Generate a response to each row's prompt."""

    @abstractmethod
    def save(self, weights: Weights, folder: Path) -> None:
        """Export the model with these weights into a new folder, in a form that needs no fedsim."""

    @abstractmethod
    def facts(self, train: TrainSettings) -> dict[str, str]:
        """Return lines for `fedsim check` to print, as texts by their labels."""

    def forward(self, x: Tensor) -> Tensor:
        """Compute the outputs with the module's own parameters."""
        return self.run(dict(self.named_parameters()) | dict(self.named_buffers()), x)
