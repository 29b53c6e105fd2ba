"""The model `lofit` (Yin et al. 2024, arXiv:2406.01563): an offset on the output of a few attention heads."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from fedsim import Preprocessor, SettingError, TrainSettings, Weights
from fedsim.clients.language.coca.intervention import OFFSET, SCALE, strongest_heads
from fedsim.clients.language.coca.network import AS_FOR_PRETRAINED, CausalPath, Intervened
from fedsim.toolkit.pretrained import Placement, SourceEncoder

SCALES, OFFSETS, CHOSEN = "scales", "offsets", "chosen"
"""The first two are (blocks, heads, a head's width). The last is (blocks, heads), and all 0 until heads are chosen."""
_JOINS_HEADS = re.compile(r".*(attn|attention)\.(o_proj|out_proj|c_proj|dense)")


class Lofit(Intervened):
    """Round 1 trains a scale on every head. Later rounds drop the scales, and train offsets on the heads whose scales
    moved most. They are chosen from the averaged scales, so all clients train the same heads."""

    file = "lofit.safetensors"

    def __init__(
        self,
        encoder: SourceEncoder,
        preparation: Preprocessor,
        placement: Placement,
        path: CausalPath,
        revision: Annotated[str | None, AS_FOR_PRETRAINED] = None,
        max_tokens: Annotated[int | None, Field(ge=8), AS_FOR_PRETRAINED] = None,
        dtype: Annotated[Literal["bfloat16", "float16"] | None, AS_FOR_PRETRAINED] = None,
        heads: Annotated[float, Field(gt=0, le=1, description="The share of attention heads to edit.")] = 0.1,
        sparsity: Annotated[NonNegativeFloat, Field(description="The weight of the scales' L1 penalty.")] = 5e-4,
    ) -> None:
        super().__init__(encoder, preparation, placement, path, dtype)
        joining = [matrix for matrix in self._anatomy.matrices if _JOINS_HEADS.fullmatch(matrix.name)]
        each = getattr(self._design.config().get_text_config(), "num_attention_heads", 0)
        widths = {matrix.inputs for matrix in joining}
        if len(widths) != 1 or not each or min(widths) % each:
            raise SettingError("model.path", "lofit finds no attention heads of one width in it. Use the model reft.")
        self._projections, self._sparsity = [matrix.name for matrix in joining], sparsity
        self._count = max(round(heads * len(joining) * each), 1)
        for name in (SCALES, OFFSETS):
            zeros = torch.zeros(len(joining), each, min(widths) // each, dtype=placement.dtype)
            self.register_parameter(name, nn.Parameter(zeros))
        self.register_buffer(CHOSEN, torch.zeros(len(joining), each, dtype=placement.dtype))

    def starting(self, weights: Weights, round: int) -> Weights:
        if round == 1 or _chosen(weights).any():
            return weights
        return weights | {CHOSEN: strongest_heads(weights[SCALES], self._count).to(weights[CHOSEN].dtype)}

    def penalty(self, weights: Weights) -> Tensor | None:
        return None if _chosen(weights).any() else self._sparsity * weights[SCALES].abs().sum()

    def edits(self, weights: Mapping[str, Tensor]) -> Weights:
        if not weights:
            return {}
        chosen = _chosen(weights)
        kind, vectors = (OFFSET, weights[OFFSETS] * chosen[..., None]) if chosen.any() else (SCALE, weights[SCALES])
        return {name + kind: vector for name, vector in zip(self._projections, vectors.flatten(1), strict=True)}

    def facts(self, train: TrainSettings) -> dict[str, str]:
        edited = f"LoFiT on {self._count} of {self.get_buffer(CHOSEN).numel()} attention heads, chosen in round 1"
        return super().facts(train) | {"adapter": edited}


def _chosen(weights: Mapping[str, Tensor]) -> Tensor:
    """A mean of the clients' ones may miss 1 by rounding."""
    return weights[CHOSEN] > 0.5
