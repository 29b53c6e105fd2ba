"""Full fine-tuning: every layer trains, and BatchNorm's statistics travel as buffers."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

from torch import nn

from fedsim.models.pretrained.anatomy import Anatomy
from fedsim.models.pretrained.backbone import Backbone, Call, Design, calling
from fedsim.models.pretrained.tuning import Tuning, holding


class FullTuning(Tuning):
    """The checkpoint is the starting weights, so it loads at once. Each model has a network of its own, on the CPU."""

    name = "full"
    fallback_reason = "each has a whole network of its own"
    trains_blocks = True

    def __init__(self, design: Design, anatomy: Anatomy, classes: Sequence[str]) -> None:
        super().__init__(design, anatomy, classes)
        self._backbone = Backbone(replace(design, device="cpu"), anatomy)

    def start(self) -> Mapping[str, nn.Parameter | nn.Module]:
        """The network's own layers, so that FedBN and the privacy checks find its normalisation."""
        network = self._backbone.network
        for name, parameter in network.named_parameters():
            parameter.requires_grad_(name not in self._anatomy.fixed)
        _freeze_constants(network)
        if list(self._design.source.config().id2label.values()) != list(self._classes):
            network.load_state_dict(self._new_head(), strict=False)
        return dict(network.named_parameters(recurse=False)) | dict(network.named_children())

    def backbone(self) -> Backbone:
        return self._backbone

    @contextmanager
    def running(self, call: Call, drops_out: bool) -> Iterator[Any]:
        network, (weights,) = self._backbone.network, call.weights
        network.training = drops_out  # its layers belong to the model, and follow that one's mode
        buffers = dict(network.named_buffers())
        tensors = dict(network.named_parameters()) | buffers
        given = {name: weights.get(name, own).to(self._design.device) for name, own in tensors.items()}

        def recomputing() -> AbstractContextManager[None]:
            # On copies of the statistics, or a checkpointed block would count its batch twice.
            return holding(network, given | {name: given[name].clone() for name in buffers})

        with holding(network, given), calling(replace(call, recomputing=recomputing)):
            yield network
        for name in buffers.keys() & weights.keys():
            if given[name] is not weights[name]:  # an accelerator has updated its own copy
                weights[name].copy_(given[name])

    def facts(self, trained: int) -> dict[str, str]:
        return {
            "tune": f"full: all {len(self._anatomy.blocks)} blocks of {self._design.config().model_type} train, "
            f"on {self._design.device}"
        }


def _freeze_constants(network: nn.Module) -> None:
    """Stored buffers other than running statistics become frozen parameters, which are saved but never travel."""
    for name in sorted(network.state_dict().keys() & dict(network.named_buffers()).keys()):
        path, _, last = name.rpartition(".")
        if not getattr(layer := network.get_submodule(path), "track_running_stats", False):
            setattr(layer, last, nn.Parameter(getattr(layer, last), requires_grad=False))
