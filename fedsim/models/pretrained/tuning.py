"""Which of a pretrained network's tensors train, and how they reach a pass and an export."""

import copy
import shutil
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.common.parts import Weights
from fedsim.models.modules import named_tensors
from fedsim.models.pretrained.anatomy import Anatomy, Matrix
from fedsim.models.pretrained.backbone import Backbone, Call, Design, calling, shared_backbone
from fedsim.models.pretrained.source import quietly

_SAVING = threading.Lock()
"""Threads share a frozen backbone, and each puts its own head in it to save it."""


class Tuning:
    """A linear probe: only the head trains. The subclasses train more.

    Args:
        classes: A classifier's labels, in the order of its outputs.
    """

    name = "head"
    """Its value of `model.tune`."""
    output = "models"
    """The folder of a run that `save` fills."""
    fallback_reason: str | None = None
    """Why several clients cannot share a pass."""
    trains_blocks = False
    """Whether gradients pass through the backbone, which then keeps its activations."""
    matrices: tuple[Matrix, ...] = ()
    """The matrices that have an adapter."""
    rank = 0

    def __init__(self, design: Design, anatomy: Anatomy, classes: Sequence[str] = ()) -> None:
        self._design, self._anatomy, self._classes = design, anatomy, classes

    def start(self) -> Mapping[str, Tensor | nn.Module]:
        """The model's parameters and buffers, or layers that hold them, under the network's own names."""
        return self._as_parameters(self._new_head())

    def backbone(self) -> Backbone:
        """The loaded network."""
        return shared_backbone(self._design, self._anatomy)

    @contextmanager
    def running(self, call: Call, drops_out: bool) -> Iterator[Any]:
        """transformers' model, under the call's weights. A probe reads the same features in training as later."""
        with calling(call):
            yield self.backbone().in_mode(False)

    def save(self, tensors: Weights, folder: Path) -> None:
        """Write the whole model with these tensors, as `from_pretrained` reads it."""
        network = self.backbone().network
        with _SAVING, holding(network, tensors), quietly():
            network.save_pretrained(folder)
        for file in folder.glob("*.safetensors"):  # safetensors lets only the owner read them
            shutil.copymode(folder / "config.json", file)
        if self._classes:
            config = copy.deepcopy(network.config)
            config.id2label = dict(enumerate(self._classes))
            config.label2id = {label: number for number, label in enumerate(self._classes)}
            config.save_pretrained(folder)

    def facts(self, trained: int) -> dict[str, str]:
        """Lines for `fedsim check`, given the number of parameters that train."""
        return self._frozen_facts() | {"tune": "head: only the head trains. `model.tune: full` trains every layer"}

    def _frozen_facts(self) -> dict[str, str]:
        return {
            "backbone": f"{self._design.config().model_type}: {self._anatomy.parameters:,} frozen parameters in "
            f"{len(self._anatomy.blocks)} blocks, on {self._design.device}; its weights load when the run starts"
        }

    def _new_head(self) -> Weights:
        """Initialise a head as transformers does, but from the run's seed, since runs share the backbone."""
        spread, head = getattr(self._design.config(), "initializer_range", None) or 0.02, {}
        for matrix in self._anatomy.head:
            head[f"{matrix.name}.weight"] = spread * torch.randn(matrix.outputs, matrix.inputs)
            head |= {f"{matrix.name}.bias": torch.zeros(matrix.outputs)} if matrix.has_bias else {}
        return head

    @staticmethod
    def _as_parameters(tensors: Weights) -> dict[str, nn.Parameter]:
        return {name: nn.Parameter(tensor) for name, tensor in tensors.items()}


@contextmanager
def holding(network: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """The network with these tensors in place of its own, as in `torch.func.functional_call`, for a block of code."""
    named = named_tensors(network)
    given = {id(named[name]): tensor for name, tensor in tensors.items() if name in named}  # ids keep ties
    stores: list[Any] = [store for layer in network.modules() for store in (layer._parameters, layer._buffers)]
    places = [(store, key, own) for store in stores for key, own in store.items() if id(own) in given]
    for store, key, own in places:
        store[key] = given[id(own)]
    try:
        yield
    finally:
        for store, key, own in places:
            store[key] = own
