"""The model `moda`: a frozen vision-language model, with a gate on its visual tokens and LoRA in its language model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from fedsim import Preprocessor, SettingError, TrainSettings, Weights
from fedsim.clients.multimodal.answering import MaxTokens, Tiles, find_model, refuse_prepared_rows
from fedsim.clients.multimodal.feeding import Fed
from fedsim.clients.multimodal.moda import demo
from fedsim.clients.multimodal.moda.attaching import save_gate
from fedsim.clients.multimodal.moda.gate import Gate, Kind, Start, masks_of
from fedsim.clients.multimodal.questions import QuestionEncoder, question_encoder
from fedsim.toolkit.options import Count, NameOrPath, Share
from fedsim.toolkit.pretrained import VISION_LANGUAGE, Encoder, Lora, Placement, Pretrained

GATE = "gate."
_AS_FOR_PRETRAINED = Field(description="As for `pretrained`.")


class Moda(Pretrained):
    output = "gated"
    generating_kind = VISION_LANGUAGE
    encoder: QuestionEncoder

    def __init__(
        self,
        encoder: QuestionEncoder,
        preparation: Preprocessor,
        placement: Placement,
        path: Annotated[NameOrPath, Field(description="A vision-language model: its name on the hub, or its folder.")],
        revision: Annotated[str | None, _AS_FOR_PRETRAINED] = None,
        max_tokens: MaxTokens = None,
        tiles: Tiles = False,
        gate: Annotated[
            Literal[Kind, "none"], Field(description="`cross-attention` is MoDA, and the others are its baselines.")
        ] = "cross-attention",
        start: Annotated[
            Start, Field(description="`half` is the paper's sigmoid. `identity` is twice a sigmoid, from W = 0.")
        ] = "half",
        layers: Annotated[int, Field(ge=1, le=64, description="The number of the gate's layers.")] = 2,
        heads: Annotated[
            Count | None, Field(description="The gate's attention heads. Default: the language model's.")
        ] = None,
        inner: Annotated[
            int | None, Field(ge=1, le=65536, description="The gate's inner width. Default: a quarter of the model's.")
        ] = None,
        dropout: Annotated[Share, Field(description="The dropout probability in the gate.")] = 0.1,
        lora: Annotated[Lora | None, _AS_FOR_PRETRAINED] = None,
        dtype: Annotated[Literal["bfloat16", "float16"] | None, _AS_FOR_PRETRAINED] = None,
        checkpointing: Annotated[bool, _AS_FOR_PRETRAINED] = False,
    ) -> None:
        if not encoder.projector:
            raise SettingError("model.path", f"{path} reads only text. Name a vision-language model.")
        if preparation.task != "generation":
            raise SettingError("model", "moda is trained by its own client. Write `client: moda`.")
        super().__init__(encoder, preparation, placement, path, lora=lora, dtype=dtype, checkpointing=checkpointing)
        language = self._design.config().get_text_config()
        width, heads = language.hidden_size, heads or language.num_attention_heads
        if width % heads:
            raise SettingError("model.heads", f"{heads} heads cannot share a width of {width}. Choose a divisor of it.")
        self.gate = None if gate == "none" else Gate(width, heads, layers, inner, dropout, gate, start)
        self.fallback_reason = "they take turns on one backbone"

    @staticmethod
    def make_encoder(options: Mapping[str, Any]) -> Encoder:
        source = find_model("model.path", options["path"], options.get("revision"), demo.model)
        return question_encoder(source, options.get("max_tokens"), options.get("tiles", False))

    @staticmethod
    def defaults(options: Mapping[str, Any], train: TrainSettings) -> dict[str, Any]:
        usual = {} if "optimizer" in train.model_fields_set else {"train.optimizer": "adamw", "train.lr": 2e-4}
        return usual | {"train.batch_size": 4, "runtime.state_memory_mb": 0}

    def masks(
        self, weights: Mapping[str, Tensor], visual: Sequence[Tensor], questions: Sequence[str], dropout: bool = False
    ) -> list[Tensor]:
        """(tokens, width) for each row. The gate reads the question alone, and never its answer."""
        if (gate := self.gate) is None:
            return [torch.ones_like(own) for own in visual]
        tensors = self._on_device(_of_gate(weights))
        encoder, like, model = self.encoder, tensors["to_mask.weight"], Fed(self.frozen_network())
        asked = (encoder.shortened(encoder.plain(text.strip()), encoder.max_tokens) for text in questions)
        text = [model.embed(torch.tensor(ids)).to(like) for ids in asked]
        gate.train(dropout and self.drops_out)
        with_weights = lambda *inputs: torch.func.functional_call(gate, tensors, inputs)  # noqa: E731
        return masks_of(with_weights, [own.to(like) for own in visual], text)

    def run(self, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
        refuse_prepared_rows(self.output)

    def generate(self, weights: Mapping[str, Tensor], x: Tensor) -> list[str]:
        refuse_prepared_rows(self.output)

    def save(self, weights: Weights, folder: Path) -> None:
        super().save(weights, folder)
        if self.gate:
            save_gate(folder, _of_gate(weights), self.gate.options)

    def facts(self, train: TrainSettings) -> dict[str, str]:
        gate = sum(tensor.numel() for tensor in self.gate.parameters()) if self.gate else 0
        adapter = sum(tensor.numel() for tensor in self.parameters()) - gate
        return {
            "backbone": super().facts(train)["backbone"],
            "adapter": f"rank {self.rank}, in the language model: {adapter:,} parameters",
            "gate": f"{self.gate.kind}: {gate:,} parameters" if self.gate else "none",
        }


def _of_gate(weights: Mapping[str, Tensor]) -> Weights:
    return {name.removeprefix(GATE): tensor for name, tensor in weights.items() if name.startswith(GATE)}


def of_adapter(weights: Mapping[str, Tensor]) -> Weights:
    return {name: tensor for name, tensor in weights.items() if not name.startswith(GATE)}
