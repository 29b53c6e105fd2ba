"""LoRA (Hu et al. 2022, arXiv:2106.09685): low-rank changes to some matrices of a frozen network, and a new head."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from fedsim.common.errors import SettingError
from fedsim.common.parts import Weights
from fedsim.models.pretrained import experts
from fedsim.models.pretrained.anatomy import ALL, Anatomy
from fedsim.models.pretrained.backbone import Call, Design, calling
from fedsim.models.pretrained.peft_files import Adapter, read_adapter, write_adapter
from fedsim.models.pretrained.tuning import Tuning
from fedsim.scenario.block import Block, Share

logger = logging.getLogger("fedsim")


class Lora(Block):
    """The options of `model.lora`."""

    rank: Annotated[int, Field(ge=1, le=1024)] | None = Field(
        default=None, description="The adapter's rank. Default: 4, or 8 for generation."
    )
    alpha: PositiveFloat = Field(default=16.0, description="The change is scaled by alpha / rank.")
    dropout: Share = Field(default=0.05, description="The dropout probability on the adapter's inputs.")
    targets: list[str] | str | None = Field(default=None, description="The names of the matrices to adapt, or `all`.")
    merged: bool = Field(default=False, description="Keep a full matrix into which a method merges adapters.")


class LoraTuning(Tuning):
    """Trains a LoRA adapter and the head. `init` is the folder of an adapter to start from."""

    name = "lora"
    output = "adapters"
    trains_blocks = True

    def __init__(self, design: Design, anatomy: Anatomy, lora: Lora, init: Path | None) -> None:
        super().__init__(design, anatomy)
        if not anatomy.matrices:
            raise SettingError(
                "model.tune",
                f"{design.config().model_type} has no blocks of linear layers for LoRA to adapt. "
                "Set it to head or full, without model.lora.",
            )
        self._earlier = earlier = read_adapter(init).without(anatomy.unused) if init else None
        usual = earlier.matrices if earlier else ALL if design.is_convolutional(anatomy) else None
        self.matrices = anatomy.targets(lora.targets or usual)
        self.rank = lora.rank or (earlier.rank if earlier else 4 if design.outputs else 8)
        self._scale, self._dropout, self._merges = lora.alpha / self.rank, lora.dropout, lora.merged
        if earlier and "alpha" not in lora.model_fields_set:
            self._scale = earlier.scale

    def start(self) -> Mapping[str, Tensor | nn.Module]:
        adapter, head = self._new_adapter(), self._new_head()
        if self._earlier:
            adapter, head = self._adopt(self._earlier, adapter), self._adopt_head(self._earlier, head)
        products = {}
        if self._merges:  # what `init` has learnt moves into them, since a method that merges replaces the adapter
            for name in (matrix.name for matrix in self.matrices):
                products[name + experts.MERGED] = adapter[name + experts.B].float() @ adapter[name + experts.A].float()
                adapter[name + experts.B] = torch.zeros_like(adapter[name + experts.B])
        return self._as_parameters(adapter | head) | products

    def adapting(self, call: Call, drops_out: bool) -> Call:
        """The call with the adapter's scale and dropout."""
        return replace(call, scale=self._scale, dropout=self._dropout * drops_out)

    @contextmanager
    def running(self, call: Call, drops_out: bool) -> Iterator[Any]:
        with calling(self.adapting(call, drops_out)):
            yield self.backbone().in_mode(drops_out)

    def save(self, tensors: Weights, folder: Path) -> None:
        """Write the adapter and the head in peft's format."""
        backbone, head = self.backbone(), self._anatomy.head_names
        modules = [*dict.fromkeys(name.partition(".")[0] for name in head), *backbone.invented]
        others = {name: tensor for module in modules for name, tensor in backbone.tensors_under(module).items()}
        others |= {name: tensors[name] for name in head}
        adapter = Adapter(experts.merged(tensors, self.matrices), others, self._scale, self._design.source.path)
        write_adapter(folder, adapter, self._design, self.matrices, modules, self._dropout)

    def facts(self, trained: int) -> dict[str, str]:
        names = dict.fromkeys(matrix.name.rpartition(".")[2] for matrix in self.matrices)
        share = trained / self._anatomy.parameters
        return self._frozen_facts() | {"adapter": f"rank {self.rank} on {', '.join(names)}: {share:.4%} as many"}

    def _new_adapter(self) -> Weights:
        adapter = {}
        for matrix in self.matrices:
            adapter[matrix.name + experts.A] = nn.Linear(matrix.inputs, self.rank, bias=False).weight.detach()
            adapter[matrix.name + experts.B] = torch.zeros(matrix.outputs, self.rank)
        return adapter

    def _adopt(self, earlier: Adapter, adapter: Weights) -> Weights:
        if earlier.rank != self.rank:
            raise SettingError(
                "model.lora.rank",
                f"it is {self.rank}, but the adapter in model.init has rank {earlier.rank}. Set that, or remove it.",
            )
        for name, tensor in earlier.factors.items():
            if name not in adapter or adapter[name].shape != tensor.shape:
                raise SettingError(
                    "model.init",
                    f"its {name} fits no adapted matrix. It was made for {earlier.base}: "
                    "name that in model.path, and leave model.lora.targets out.",
                )
        if earlier.base != self._design.source.path:
            logger.warning("The adapter in model.init was made for %s, not %s.", earlier.base, self._design.source.path)
        rescaled = earlier.scale / self._scale
        return adapter | {name: t * rescaled if name.endswith(experts.B) else t for name, t in earlier.factors.items()}

    def _adopt_head(self, earlier: Adapter, head: Weights) -> Weights:
        if all(name in earlier.others and earlier.others[name].shape == tensor.shape for name, tensor in head.items()):
            return {name: earlier.others[name] for name in head}
        logger.warning("The adapter in model.init has no head for these labels, so the head starts afresh.")
        return head
