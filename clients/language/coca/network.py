"""Frozen causal models with an edit of hidden states in place of an adapter. The model `reft` has LoReFT."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt
from safetensors.torch import save_file
from torch import Tensor, nn

from fedsim import Preprocessor, SettingError, TrainSettings, Weights
from fedsim.clients.language.coca.intervention import R, intervening, new_intervention, orthonormal
from fedsim.toolkit.options import Count, NameOrPath
from fedsim.toolkit.pretrained import ALL, Lora, Placement, Pretrained, SourceEncoder

AS_FOR_PRETRAINED = Field(description="As for `pretrained`.")
CausalPath = Annotated[NameOrPath, Field(description="A causal model's name on the Hugging Face hub, or its folder.")]


class Intervened(Pretrained):
    """A subclass registers the tensors that train, and says which edits they stand for."""

    output = "interventions"
    file: str

    def __init__(
        self,
        encoder: SourceEncoder,
        preparation: Preprocessor,
        placement: Placement,
        path: str,
        dtype: Literal["bfloat16", "float16"] | None,
        checkpointing: bool = False,
    ) -> None:
        unused = Lora(rank=1, targets=ALL)
        super().__init__(encoder, preparation, placement, path, lora=unused, dtype=dtype, checkpointing=checkpointing)
        for name, _ in list(self.named_children()):  # the adapter
            delattr(self, name)
        if not self.is_causal:
            raise SettingError("model", "it edits a causal language model. Set data.task to generation.")
        self.matrices, self.fallback_reason = (), "they take turns on one backbone"

    def edits(self, weights: Mapping[str, Tensor]) -> Weights:
        """The tensors that `intervening` takes."""
        return dict(weights)

    def starting(self, weights: Weights, round: int) -> Weights:
        """The weights that a round's training starts from."""
        return weights

    def penalty(self, weights: Weights) -> Tensor | None:
        return None

    @contextmanager
    def adapted(self, weights: Mapping[str, Tensor], is_real: Tensor, dropout: bool) -> Iterator[None]:
        with super().adapted({}, is_real, dropout), intervening(self.frozen_network(), self.edits(weights)):
            yield

    def run(self, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
        with intervening(self.frozen_network(), self.edits(weights)):
            return super().run({}, x)

    def generate(self, weights: Mapping[str, Tensor], x: Tensor) -> list[str]:
        with intervening(self.frozen_network(), self.edits(weights)):
            return super().generate({}, x)

    def save(self, weights: Weights, folder: Path) -> None:
        edits = self.edits(weights).items()
        tensors = {name: orthonormal(t) if name.endswith(R) else t.contiguous().clone() for name, t in edits}
        folder.mkdir(parents=True)
        source = self.encoder.source
        save_file(tensors, folder / self.file, {"base": source.path, "revision": source.revision})


class Reft(Intervened):
    file = "loreft.safetensors"

    def __init__(
        self,
        encoder: SourceEncoder,
        preparation: Preprocessor,
        placement: Placement,
        path: CausalPath,
        revision: Annotated[str | None, AS_FOR_PRETRAINED] = None,
        max_tokens: Annotated[int | None, Field(ge=8), AS_FOR_PRETRAINED] = None,
        dtype: Annotated[Literal["bfloat16", "float16"] | None, AS_FOR_PRETRAINED] = None,
        checkpointing: Annotated[bool, AS_FOR_PRETRAINED] = False,
        rank: Annotated[Count, Field(description="How many directions of a block's output are edited.")] = 8,
        blocks: Annotated[
            list[NonNegativeInt] | None,
            Field(min_length=1, description="The indices of the blocks to edit. Default: all."),
        ] = None,
    ) -> None:
        super().__init__(encoder, preparation, placement, path, dtype, checkpointing)
        names, width = self._anatomy.blocks, self._design.config().get_text_config().hidden_size
        if blocks and max(blocks) >= len(names):
            raise SettingError("model.blocks", f"the last block is {len(names) - 1}. Remove {max(blocks)}.")
        if rank > width:
            raise SettingError("model.rank", f"it is {rank}, but the model is {width} wide. Lower it.")
        self.rank = rank
        for block in sorted(set(blocks or range(len(names)))):
            for name, tensor in new_intervention(names[block], width, rank, placement.dtype).items():
                self._register(name, nn.Parameter(tensor))

    def facts(self, train: TrainSettings) -> dict[str, str]:
        edited = sum(name.endswith(R) for name, _ in self.named_parameters())
        return super().facts(train) | {"adapter": f"LoReFT of rank {self.rank} on {edited} blocks"}
