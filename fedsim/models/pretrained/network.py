"""The model `pretrained`: a frozen transformer, with LoRA (Hu et al. 2022, arXiv:2106.09685) and a new head."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from fedsim.common.errors import SettingError
from fedsim.common.parts import Weights
from fedsim.data.preprocessor import Preprocessor
from fedsim.data.tokens import PADDING, PROMPT, RESPONSE, Encoder
from fedsim.models.pretrained import experts
from fedsim.models.pretrained.backbone import (
    CAUSAL,
    IMAGE_CLASSIFIER,
    TEXT_CLASSIFIER,
    Backbone,
    Call,
    Design,
    calling,
    estimate_memory,
    shared_backbone,
)
from fedsim.models.pretrained.base import Placement, PretrainedModel
from fedsim.models.pretrained.encoders import ImageEncoder, SourceEncoder, TextEncoder, make_encoder
from fedsim.models.pretrained.peft_files import Adapter, read_adapter, write_adapter
from fedsim.models.pretrained.source import find_source
from fedsim.scenario.block import Block
from fedsim.scenario.options import NameOrPath
from fedsim.scenario.schema import Share, TrainSettings

logger = logging.getLogger("fedsim")

_WORTH_SKIPPING = 0.1
"""The share of padding from which leaving it out of the products saves more than the copies cost."""
_TOKENS_IN_A_PASS = {"cpu": 768, "accelerator": 16384}


class Lora(Block):
    rank: Annotated[int, Field(ge=1, le=1024)] | None = Field(default=None, description="Default: 4; 8 for generation.")
    alpha: PositiveFloat = Field(default=16.0, description="The change is scaled by alpha / rank.")
    dropout: Share = Field(default=0.05, description="On the adapter's inputs.")
    targets: list[str] | str | None = Field(default=None, description="Matrices' names, or `all`.")


class Pretrained(PretrainedModel):
    fallback_reason = None
    output = "adapters"
    encoder: SourceEncoder
    generating_kind = CAUSAL
    """The form of the backbone for the task `generation`."""

    def __init__(
        self,
        encoder: SourceEncoder,
        preparation: Preprocessor,
        placement: Placement,
        path: Annotated[NameOrPath, Field(description="A model's name on the Hugging Face hub, or its folder.")],
        revision: Annotated[str | None, Field(description="A branch, tag or commit. A run stores the commit.")] = None,
        max_tokens: Annotated[
            int | None, Field(ge=8, description="Longer rows are cut. Default: the model's limit, up to 512.")
        ] = None,
        lora: Annotated[
            Lora | None,
            Field(description="`rank` (4; 8 for generation), `alpha` (16), `dropout` (0.05) and `targets`."),
        ] = None,
        head: Annotated[
            Literal["frozen", "shared", "local"],
            Field(description="A classifier's head stays at its seeded start, is averaged, or is each client's own."),
        ] = "shared",
        init: Annotated[Path | None, Field(description="A LoRA adapter in peft's format to start from.")] = None,
        dtype: Annotated[
            Literal["bfloat16", "float16"] | None, Field(description="Of the backbone. Default: `runtime.precision`.")
        ] = None,
        bits: Annotated[Literal[4, 8] | None, Field(description="Quantise the backbone with bitsandbytes.")] = None,
        checkpointing: Annotated[bool, Field(description="Recompute each block's activations to save memory.")] = False,
    ) -> None:
        super().__init__()
        self.encoder, self._preparation, self._checkpointing = encoder, preparation, checkpointing
        generates = preparation.task == "generation"
        kind = self.generating_kind if generates else IMAGE_CLASSIFIER if encoder.image_side else TEXT_CLASSIFIER
        self._design = Design(
            encoder.source,
            kind,
            outputs=None if generates else preparation.make_task().outputs,
            padding=encoder.padding if isinstance(encoder, TextEncoder) else None,
            dtype=getattr(torch, dtype) if dtype else placement.dtype,
            bits=bits,
            device=placement.device,
        )
        self._anatomy = self._design.anatomy(every_tower=preparation.format_1_day is not None)
        self.tokens_in_a_pass = _TOKENS_IN_A_PASS.get(placement.device, _TOKENS_IN_A_PASS["accelerator"])
        if checkpointing or bits or encoder.image_side:  # the first two ask for little memory
            self.fallback_reason = "they take turns on one backbone"
        lora, earlier = lora or Lora(), read_adapter(init).without(self._anatomy.unused) if init else None
        self.matrices = self._anatomy.targets(lora.targets or (earlier.matrices if earlier else None))
        self.rank = lora.rank or (earlier.rank if earlier else 8 if generates else 4)
        self._scale, self._dropout = lora.alpha / self.rank, lora.dropout
        if earlier and "alpha" not in lora.model_fields_set:
            self._scale = earlier.scale

        adapter, new_head = self._new_adapter(), self._new_head()
        if earlier:
            adapter, new_head = self._adopt(earlier, adapter), self._adopt_head(earlier, new_head)
        self.head_names = tuple(new_head)
        self.private = self.head_names if head == "local" else ()
        for name, tensor in (adapter | new_head).items():
            self._register(name, nn.Parameter(tensor.to(placement.dtype), name in adapter or head != "frozen"))

    @staticmethod
    def make_encoder(options: Mapping[str, Any]) -> Encoder:
        return make_encoder(find_source(options["path"], options.get("revision")), options.get("max_tokens"))

    @staticmethod
    def defaults(train: TrainSettings) -> dict[str, Any]:
        usual = {} if "optimizer" in train.model_fields_set else {"train.optimizer": "adamw", "train.lr": 3e-3}
        # Reading a client's state from disk costs nothing beside one of its steps.
        return usual | {"train.batch_size": 16, "rounds": 25, "runtime.state_memory_mb": 0}

    def load(self) -> None:
        if (source := self._design.source).commit is None:  # on a cluster's node, the folder may be another
            find_source(source.path, source.revision)
        self._backbone()

    def run(self, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
        """A causal model gives scores only where a response's token is next: (rows, longest response, vocabulary)."""
        return self.run_each([weights], [x])

    def run_each(self, weights: Sequence[Mapping[str, Tensor]], x: Sequence[Tensor]) -> Tensor:
        is_random = self.training and self.drops_out
        network, rows = self._backbone().in_mode(is_random), torch.cat(list(x)).to(self._design.device)
        layout: dict[str, Any] = {}
        if isinstance(self.encoder, ImageEncoder):
            inputs = {"pixel_values": self.encoder.pixels(rows).to(self._design.dtype)}
        else:
            inputs, layout = self._token_inputs(rows)
        training = {"dropout": self._dropout * is_random, "checkpointing": self._checkpointing} if self.training else {}
        if len(x) > 1:
            layout["rows_of_each"] = [len(own) for own in x]
            layout["tokens_of_each"] = [int(self.lengths(own).sum()) for own in x]
        call = Call([self._on_device(own) for own in weights], self._scale, **training, **layout)  # type: ignore[arg-type]
        with calling(call):
            scores: Tensor = network(**inputs).logits
        return scores.to("cpu", next(self.parameters()).dtype)

    def generate(self, weights: Mapping[str, Tensor], x: Tensor) -> list[str]:
        """Greedily, and for at most half of `max_tokens`."""
        from transformers import GenerationConfig

        encoder, network = self.encoder, self._backbone().in_mode(False)
        assert isinstance(encoder, TextEncoder)
        room = encoder.max_tokens // 2
        prompts = [
            encoder.shortened(ids[(ids != PADDING) & (marks != RESPONSE)].tolist(), encoder.limit - room)
            for ids, marks in x
        ]
        width = max(map(len, prompts))
        ids = torch.tensor(
            [[PADDING] * (width - len(prompt)) + prompt for prompt in prompts], device=self._design.device
        )
        config = GenerationConfig(
            max_new_tokens=room,
            do_sample=False,
            repetition_penalty=1.0,
            pad_token_id=encoder.padding,
            eos_token_id=self.ends(),
        )
        with calling(Call([self._on_device(weights)], self._scale)):
            is_real = ids != PADDING
            answers = network.generate(ids.where(is_real, encoder.padding), config, attention_mask=is_real.long())
        return [encoder.decode(answer[width:].tolist()) for answer in answers]

    @property
    def is_causal(self) -> bool:
        return self._design.kind == CAUSAL

    def ends(self) -> list[int]:
        """The tokens at which a response stops."""
        own = self.frozen_network().generation_config.eos_token_id
        assert isinstance(self.encoder, TextEncoder)
        return sorted({*self.encoder.ends, *(own if isinstance(own, list) else [own])} - {None})

    def frozen_network(self) -> Any:
        """transformers' own model, which the whole process shares. It runs only inside `adapted`."""
        return self._backbone().network

    def adapted(self, weights: Mapping[str, Tensor], is_real: Tensor, dropout: bool) -> AbstractContextManager[None]:
        """For one pass of `frozen_network`, with padding where `is_real` is false. Only the adapter has dropout."""
        self._backbone().in_mode(False)
        options: dict[str, Any] = {"checkpointing": self._checkpointing and torch.is_grad_enabled()}
        if (~is_real).float().mean() >= _WORTH_SKIPPING:
            options |= {"real": is_real.flatten().nonzero()[:, 0], "shape": tuple(is_real.shape)}
        return calling(Call([self._on_device(weights)], self._scale, self._dropout * dropout, **options))

    def save(self, weights: Weights, folder: Path) -> None:
        backbone, tensors = self._backbone(), dict(self.named_parameters()) | weights
        modules = [*dict.fromkeys(name.partition(".")[0] for name in self.head_names), *backbone.invented]
        others = {name: tensor for module in modules for name, tensor in backbone.tensors_under(module).items()}
        others |= {name: tensors[name] for name in self.head_names}
        adapter = Adapter(experts.merged(tensors, self.matrices), others, self._scale, self.encoder.source.path)
        folder.mkdir(parents=True)
        write_adapter(folder, adapter, self._design, self.matrices, modules, self._dropout)
        self._save_encoder(folder)
        if self.head_names:
            meaning = {"classes"} if self._preparation.classes else {"target_mean", "target_spread"}
            labels = self._preparation.model_dump(include=meaning)
            (folder / "labels.json").write_text(json.dumps(labels, indent=1) + "\n")

    def facts(self, train: TrainSettings) -> dict[str, str]:
        config, trained = self._design.config(), sum(p.numel() for p in self.parameters() if p.requires_grad)
        side = self.encoder.image_side
        tokens = (side // getattr(config, "patch_size", 16)) ** 2 + 1 if side else self._preparation.shape[-1]
        rows = min(train.batch_rows(math.ceil(self._preparation.rows_per_client)), train.micro_batch or 10**9)
        parts = estimate_memory(self._design, self._anatomy, trained, rows, tokens, self._checkpointing)
        names = dict.fromkeys(matrix.name.rpartition(".")[2] for matrix in self.matrices)
        return {
            "backbone": f"{config.model_type}: {self._anatomy.parameters:,} frozen parameters in "
            f"{len(self._anatomy.blocks)} blocks, on {self._design.device}; its weights load when the run starts",
            "adapter": f"rank {self.rank} on {', '.join(names)}: {trained / self._anatomy.parameters:.4%} as many",
            "memory": f"about {sum(parts.values()) / 1e9:.2f} GB to train on {rows} rows of {tokens} tokens at once: "
            + ", ".join(f"{name} {size / 1e9:.2f}" for name, size in parts.items()),
        }

    def _save_encoder(self, folder: Path) -> None:
        from transformers import GenerationConfig

        encoder = self.encoder
        if isinstance(encoder, ImageEncoder):
            encoder.save_as_applied(folder, self._preparation.shape)
            return
        encoder.save(folder)
        if isinstance(encoder, TextEncoder) and self.is_causal:
            GenerationConfig(eos_token_id=self.ends(), pad_token_id=encoder.padding).save_pretrained(folder)
            if self._preparation.tokenized:
                encoder.save_headings(folder)

    def _backbone(self) -> Backbone:
        return shared_backbone(self._design, self._anatomy)

    def _on_device(self, weights: Mapping[str, Tensor]) -> Weights:
        frozen = {name: self.get_parameter(name) for name in self.head_names}
        return {name: tensor.to(self._design.device) for name, tensor in (frozen | dict(weights)).items()}

    def _token_inputs(self, x: Tensor) -> tuple[dict[str, Any], dict[str, Any]]:
        """The batch, padded only to its own longest row, and where in it the work lies."""
        assert isinstance(self.encoder, TextEncoder)
        ids, marks = x[:, :, : int((x[:, 0] != PADDING).sum(dim=1).max())].long().unbind(dim=1)
        is_real = ids != PADDING
        inputs: dict[str, Any] = {
            "input_ids": ids.where(is_real, self.encoder.padding),
            "attention_mask": is_real.long(),
        }
        layout: dict[str, Any] = {}
        if (~is_real).float().mean() >= _WORTH_SKIPPING:
            layout = {"real": is_real.flatten().nonzero()[:, 0], "shape": tuple(ids.shape)}
        if self._design.kind == CAUSAL:
            is_answer = marks[:, 1:] != PROMPT
            layout["places"] = (~is_answer).argsort(dim=1, stable=True)[:, : int(is_answer.sum(dim=1).max())]
        elif self.encoder.has_segments:
            inputs["token_type_ids"] = marks
        if hasattr(self._backbone().network.config, "use_cache"):
            inputs["use_cache"] = False
        return inputs, layout

    def _new_adapter(self) -> Weights:
        adapter = {}
        for matrix in self.matrices:
            adapter[matrix.name + experts.A] = nn.Linear(matrix.inputs, self.rank, bias=False).weight.detach()
            adapter[matrix.name + experts.B] = torch.zeros(matrix.outputs, self.rank)
        return adapter

    def _new_head(self) -> Weights:
        """As transformers starts one, but from the run's seed, since runs share the backbone."""
        spread, head = getattr(self._design.config(), "initializer_range", None) or 0.02, {}
        for matrix in self._anatomy.head:
            head[f"{matrix.name}.weight"] = spread * torch.randn(matrix.outputs, matrix.inputs)
            head |= {f"{matrix.name}.bias": torch.zeros(matrix.outputs)} if matrix.has_bias else {}
        return head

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
        if earlier.base != self.encoder.source.path:
            logger.warning("The adapter in model.init was made for %s, not %s.", earlier.base, self.encoder.source.path)
        rescaled = earlier.scale / self._scale
        return adapter | {name: t * rescaled if name.endswith(experts.B) else t for name, t in earlier.factors.items()}

    def _adopt_head(self, earlier: Adapter, head: Weights) -> Weights:
        if all(name in earlier.others and earlier.others[name].shape == tensor.shape for name, tensor in head.items()):
            return {name: earlier.others[name] for name in head}
        logger.warning("The adapter in model.init has no head for these labels, so the head starts afresh.")
        return head

    def _register(self, name: str, parameter: nn.Parameter) -> None:
        """Under the backbone's own path, so that a tensor has one name here, in messages and in files."""
        *path, last = name.split(".")
        holder: nn.Module = self
        for word in path:
            if word not in dict(holder.named_children()):
                holder.add_module(word, nn.Module())
            holder = holder.get_submodule(word)
        holder.register_parameter(last, parameter)
