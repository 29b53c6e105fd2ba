"""The model `reft`: a frozen causal model, with LoReFT in place of an adapter."""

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

FILE = "loreft.safetensors"
_AS_FOR_PRETRAINED = Field(description="As for `pretrained`.")


class Reft(Pretrained):
    output = "interventions"

    def __init__(
        self,
        encoder: SourceEncoder,
        preparation: Preprocessor,
        placement: Placement,
        path: Annotated[NameOrPath, Field(description="A causal model's name on the Hugging Face hub, or its folder.")],
        revision: Annotated[str | None, _AS_FOR_PRETRAINED] = None,
        max_tokens: Annotated[int | None, Field(ge=8), _AS_FOR_PRETRAINED] = None,
        dtype: Annotated[Literal["bfloat16", "float16"] | None, _AS_FOR_PRETRAINED] = None,
        checkpointing: Annotated[bool, _AS_FOR_PRETRAINED] = False,
        rank: Annotated[Count, Field(description="How many directions of a block's output are edited.")] = 8,
        blocks: Annotated[
            list[NonNegativeInt] | None, Field(min_length=1, description="Those to edit, from 0. Default: all.")
        ] = None,
    ) -> None:
        unused = Lora(rank=1, targets=ALL)
        super().__init__(encoder, preparation, placement, path, lora=unused, dtype=dtype, checkpointing=checkpointing)
        for name, _ in list(self.named_children()):  # the adapter
            delattr(self, name)
        if not self.is_causal:
            raise SettingError("model", "reft edits a causal language model. Set data.task to generation.")
        names, width = self._anatomy.blocks, self._design.config().get_text_config().hidden_size
        if blocks and max(blocks) >= len(names):
            raise SettingError("model.blocks", f"the last block is {len(names) - 1}. Remove {max(blocks)}.")
        if rank > width:
            raise SettingError("model.rank", f"it is {rank}, but the model is {width} wide. Lower it.")
        self.rank, self.matrices, self.fallback_reason = rank, (), "they take turns on one backbone"
        for block in sorted(set(blocks or range(len(names)))):
            for name, tensor in new_intervention(names[block], width, rank, placement.dtype).items():
                self._register(name, nn.Parameter(tensor))

    @contextmanager
    def adapted(self, weights: Mapping[str, Tensor], is_real: Tensor, dropout: bool) -> Iterator[None]:
        with super().adapted({}, is_real, dropout), intervening(self.frozen_network(), weights):
            yield

    def run(self, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
        with intervening(self.frozen_network(), weights):
            return super().run({}, x)

    def generate(self, weights: Mapping[str, Tensor], x: Tensor) -> list[str]:
        with intervening(self.frozen_network(), weights):
            return super().generate({}, x)

    def save(self, weights: Weights, folder: Path) -> None:
        tensors = {name: orthonormal(t) if name.endswith(R) else t.contiguous() for name, t in weights.items()}
        folder.mkdir(parents=True)
        source = self.encoder.source
        save_file(tensors, folder / FILE, {"base": source.path, "revision": source.revision})

    def facts(self, train: TrainSettings) -> dict[str, str]:
        edited = sum(name.endswith(R) for name, _ in self.named_parameters())
        return super().facts(train) | {"adapter": f"LoReFT of rank {self.rank} on {edited} blocks"}
