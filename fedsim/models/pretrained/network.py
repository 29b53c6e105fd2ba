"""The model `pretrained`: a network from transformers, of which an adapter, the head or every layer trains."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from fedsim.common.errors import SettingError
from fedsim.common.parts import Weights
from fedsim.data.preprocessor import Preprocessor
from fedsim.data.tokens import PADDING, PROMPT, RESPONSE, Encoder
from fedsim.models.pretrained.backbone import (
    CAUSAL,
    IMAGE_CLASSIFIER,
    SEQ2SEQ,
    TEXT_CLASSIFIER,
    Backbone,
    Call,
    Design,
    calling,
)
from fedsim.models.pretrained.base import Placement, PretrainedModel
from fedsim.models.pretrained.encoders import ImageEncoder, Seq2SeqEncoder, SourceEncoder, TextEncoder, make_encoder
from fedsim.models.pretrained.full import FullTuning
from fedsim.models.pretrained.lora import Lora, LoraTuning
from fedsim.models.pretrained.memory import describe_memory
from fedsim.models.pretrained.source import find_source
from fedsim.models.pretrained.tuning import Tuning
from fedsim.scenario.options import NameOrPath
from fedsim.scenario.train import TrainSettings

_WORTH_SKIPPING = 0.1
"""The share of padding from which leaving it out of the products saves more than the copies cost."""
_TOKENS_IN_A_PASS = {"cpu": 768, "accelerator": 16384}
_GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "min_length": 0}
"""Stated, because a model's own settings fill in whatever is left out."""


class Pretrained(PretrainedModel):
    """The model `pretrained`: a network from transformers, fine-tuned with LoRA, in full, or only in its head.

    A client reaches it as `self.model.pretrained`.

    Args:
        encoder: The model's tokenizer or image processor.
        preparation: The data's `Preprocessor`, which gives the task.
        placement: The precision and device.

    Attributes:
        matrices: The matrices that have a LoRA adapter.
        rank: The adapter's rank, or 0 without LoRA.
        head_names: The names of a classifier head's tensors.
    """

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
            Field(description="`rank` (4; 8 for generation), `alpha` (16), `dropout` (0.05), `targets` and `merged`."),
        ] = None,
        head: Annotated[
            Literal["frozen", "shared", "local"],
            Field(description="Whether a classifier's head stays untrained, is averaged, or is each client's own."),
        ] = "shared",
        init: Annotated[Path | None, Field(description="A LoRA adapter in peft's format to start from.")] = None,
        dtype: Annotated[
            Literal["bfloat16", "float16"] | None,
            Field(description="The frozen backbone's type. Default: `runtime.precision`."),
        ] = None,
        bits: Annotated[Literal[4, 8] | None, Field(description="Quantise the backbone with bitsandbytes.")] = None,
        checkpointing: Annotated[bool, Field(description="Recompute each block's activations to save memory.")] = False,
        tune: Annotated[
            Literal["lora", "head", "full"] | None,
            Field(
                description="What trains: a LoRA adapter and the head, the head alone, or every layer. "
                "Default: `lora`, or `head` for a convolutional network."
            ),
        ] = None,
    ) -> None:
        super().__init__()
        self.encoder, self._preparation, self._checkpointing = encoder, preparation, checkpointing
        generates = preparation.task == "generation"
        if generates:
            kind = SEQ2SEQ if isinstance(encoder, Seq2SeqEncoder) else self.generating_kind
        else:
            kind = IMAGE_CLASSIFIER if encoder.image_side else TEXT_CLASSIFIER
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
        if tune is None:
            tune = "head" if self._design.is_convolutional(self._anatomy) and not (lora or init) else "lora"
        _refuse_unfit(tune, generates, head, lora=lora, init=init, dtype=dtype, bits=bits)
        self._tuning = tuning = self._make_tuning(tune, lora, init)
        self.matrices, self.rank, self.fallback_reason = tuning.matrices, tuning.rank, tuning.fallback_reason
        self.output = getattr(self, "output", tuning.output)  # a subclass may name its own
        if checkpointing or bits or encoder.image_side:  # the first two ask for little memory
            self.fallback_reason = self.fallback_reason or "they take turns on one backbone"

        self.head_names = self._anatomy.head_names
        self.private = self.head_names if head == "local" else ()
        for name, part in tuning.start().items():
            self._register(name, part)
        for name, parameter in self.named_parameters():
            if head == "frozen" and name in self.head_names:
                parameter.requires_grad_(False)

    def _make_tuning(self, tune: str, lora: Lora | None, init: Path | None) -> Tuning:
        if tune == "lora":
            return LoraTuning(self._design, self._anatomy, lora or Lora(), init)
        classes = [str(label) for label in self._preparation.classes]
        return (FullTuning if tune == "full" else Tuning)(self._design, self._anatomy, classes)

    @staticmethod
    def make_encoder(options: Mapping[str, Any]) -> Encoder:
        return make_encoder(find_source(options["path"], options.get("revision")), options.get("max_tokens"))

    @staticmethod
    def defaults(options: Mapping[str, Any], train: TrainSettings) -> dict[str, Any]:
        usual = {} if "optimizer" in train.model_fields_set else {"train.optimizer": "adamw", "train.lr": 3e-3}
        if options.get("tune") == "full":  # an adapter's learning rate would wipe out what the layers have learnt
            usual["train.lr"] = 1e-3 if usual.get("train.optimizer", train.optimizer) == "sgd" else 5e-5
        # Reading a client's state from disk costs nothing beside one of its steps.
        return usual | {"train.batch_size": 16, "rounds": 25, "runtime.state_memory_mb": 0}

    def require_lora(self) -> LoraTuning:
        """Raise SettingError unless the model trains LoRA adapters. A method that works on them calls it."""
        if not isinstance(self._tuning, LoraTuning):
            raise SettingError(
                "model.tune",
                f"it is {self._tuning.name}, but this method trains LoRA adapters. "
                "Use a method such as fedavg, or a transformer with `tune: lora`.",
            )
        return self._tuning

    def load(self) -> None:
        if (source := self._design.source).commit is None:  # on a cluster's node, the folder may be another
            find_source(source.path, source.revision)
        self._backbone()

    def run(self, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
        """Compute logits. For generation they cover only the responses: (rows, longest response, vocabulary)."""
        return self.run_each([weights], [x])

    def run_each(self, weights: Sequence[Mapping[str, Tensor]], x: Sequence[Tensor]) -> Tensor:
        rows = torch.cat(list(x)).to(self._design.device)
        layout: dict[str, Any] = {}
        if isinstance(self.encoder, ImageEncoder):
            inputs = {"pixel_values": self.encoder.pixels(rows).to(self._design.dtype)}
        elif self._design.kind == SEQ2SEQ:
            inputs = self._seq2seq_inputs(rows)
        else:
            inputs, layout = self._token_inputs(rows)
        if len(x) > 1:
            layout["rows_of_each"] = [len(own) for own in x]
            layout["tokens_of_each"] = [int(self.lengths(own).sum()) for own in x]
        call = Call([self._on_device(own) for own in weights], self.training and self._checkpointing, **layout)
        with self._tuning.running(call, self.training and self.drops_out) as network:
            scores: Tensor = network(**inputs).logits
        return scores.to("cpu", next(self.parameters()).dtype)

    def generate(self, weights: Mapping[str, Tensor], x: Tensor) -> list[str]:
        """Generate each row's response greedily, for at most half of `max_tokens`."""
        encoder, config = self.encoder, self._generation_config()
        assert isinstance(encoder, TextEncoder)
        ids = encoder.prompts(x).to(self._design.device)
        with self._tuning.running(Call([self._on_device(weights)]), drops_out=False) as network:
            is_real = ids != PADDING
            answers = network.generate(ids.where(is_real, encoder.padding), config, attention_mask=is_real.long())
        start = ids.shape[1] if self.is_causal else 1  # after the prompt, or the decoder's first token
        return [encoder.decode(answer[start:].tolist()) for answer in answers]

    @property
    def is_causal(self) -> bool:
        """Whether the network is a causal language model."""
        return self._design.kind == CAUSAL

    def ends(self) -> list[int]:
        """The tokens at which a response stops."""
        own = self.frozen_network().generation_config.eos_token_id
        assert isinstance(self.encoder, TextEncoder)
        return sorted({*self.encoder.ends, *(own if isinstance(own, list) else [own])} - {None})

    def frozen_network(self) -> Any:
        """The transformers model, which the whole process shares. Call it only inside `adapted`."""
        return self._backbone().network

    def adapted(self, weights: Mapping[str, Tensor], is_real: Tensor, dropout: bool) -> AbstractContextManager[None]:
        """Apply an adapter to one forward pass of `frozen_network`, within a `with` block.

        Args:
            weights: The adapter's tensors. `{}` gives the base model.
            is_real: False at padding, with shape (rows, tokens).
            dropout: Whether to apply the adapter's dropout. The backbone has none.
        """
        self._backbone().in_mode(False)
        checkpointing = self._checkpointing and torch.is_grad_enabled()
        call = Call([self._on_device(weights)], checkpointing, **_skipping_padding(is_real))
        return calling(self.require_lora().adapting(call, dropout))

    def save(self, weights: Weights, folder: Path) -> None:
        folder.mkdir(parents=True)
        self._tuning.save(dict(self.named_parameters()) | weights, folder)
        self._save_encoder(folder)
        if self.head_names:
            meaning = {"classes"} if self._preparation.classes else {"target_mean", "target_spread"}
            labels = self._preparation.model_dump(include=meaning)
            (folder / "labels.json").write_text(json.dumps(labels, indent=1) + "\n")

    def facts(self, train: TrainSettings) -> dict[str, str]:
        trained = sum(tensor.numel() for tensor in self.parameters() if tensor.requires_grad)
        rows = min(train.batch_rows(math.ceil(self._preparation.rows_per_client)), train.micro_batch or 10**9)
        size = self.encoder.image_side or self._preparation.shape[-1]
        keeps_all = self._tuning.trains_blocks and not self._checkpointing
        memory = describe_memory(self._design, self._anatomy, trained, rows, size, keeps_all)
        return self._tuning.facts(trained) | {"memory": memory}

    def _save_encoder(self, folder: Path) -> None:
        encoder = self.encoder
        if isinstance(encoder, ImageEncoder):
            encoder.save_as_applied(folder, self._preparation.shape)
            return
        encoder.save(folder)
        if self._design.kind in (CAUSAL, SEQ2SEQ):
            self._generation_config().save_pretrained(folder)
        if isinstance(encoder, TextEncoder) and self.is_causal and self._preparation.tokenized:
            encoder.save_headings(folder)

    def _generation_config(self) -> Any:
        """Greedy, with the model's own rules for tokens, such as the one that its decoder starts from."""
        from transformers import GenerationConfig

        assert isinstance(self.encoder, TextEncoder)
        own = self.frozen_network().generation_config.to_diff_dict()
        rules = {key: value for key, value in own.items() if key.endswith(("_id", "_ids", "suppress_tokens"))}
        rules |= {"pad_token_id": self.encoder.padding, "eos_token_id": self.ends()}
        return GenerationConfig(**rules, **_GREEDY, max_new_tokens=self.encoder.max_tokens // 2)

    def _backbone(self) -> Backbone:
        return self._tuning.backbone()

    def _on_device(self, weights: Mapping[str, Tensor]) -> Weights:
        """Move weights to the device, except buffers, which a pass writes into."""
        frozen, buffers = {name: self.get_parameter(name) for name in self.head_names}, dict(self.named_buffers())
        return {
            name: t if name in buffers else t.to(self._design.device) for name, t in (frozen | dict(weights)).items()
        }

    def _seq2seq_inputs(self, x: Tensor) -> dict[str, Any]:
        """The prompts for the encoder. The decoder gets each response one token late."""
        assert isinstance(self.encoder, TextEncoder)
        own, padding = self.frozen_network().generation_config, self.encoder.padding
        start = own.bos_token_id if own.decoder_start_token_id is None else own.decoder_start_token_id
        prompts = self.encoder.prompts(x)
        responses = pad_sequence([ids[marks == RESPONSE] for ids, marks in x.long()], True, padding)
        return {
            "input_ids": prompts.where(prompts != PADDING, padding),
            "attention_mask": (prompts != PADDING).long(),
            "decoder_input_ids": pad(responses[:, :-1], (1, 0), value=start),
            "use_cache": False,
        }

    def _token_inputs(self, x: Tensor) -> tuple[dict[str, Any], dict[str, Any]]:
        """The batch, padded only to its own longest row, and where in it the work lies."""
        assert isinstance(self.encoder, TextEncoder)
        ids, marks = x[:, :, : int((x[:, 0] != PADDING).sum(dim=1).max())].long().unbind(dim=1)
        is_real = ids != PADDING
        inputs: dict[str, Any] = {
            "input_ids": ids.where(is_real, self.encoder.padding),
            "attention_mask": is_real.long(),
        }
        layout = _skipping_padding(is_real)
        if self._design.kind == CAUSAL:
            is_answer = marks[:, 1:] != PROMPT
            layout["places"] = (~is_answer).argsort(dim=1, stable=True)[:, : int(is_answer.sum(dim=1).max())]
        elif self.encoder.has_segments:
            inputs["token_type_ids"] = marks
        if hasattr(self._backbone().network.config, "use_cache"):
            inputs["use_cache"] = False
        return inputs, layout

    def _register(self, name: str, part: Tensor | nn.Module) -> None:
        """Register a tensor under the backbone's own path, so that it has the same name everywhere."""
        *path, last = name.split(".")
        holder: Any = self
        for word in path:  # not `add_module`, which refuses T5's `encoder` beside the attribute of that name
            holder = holder._modules.setdefault(word, nn.Module())
        if isinstance(part, nn.Module):
            holder._modules[last] = part
        else:
            (holder._parameters if isinstance(part, nn.Parameter) else holder._buffers)[last] = part


def _skipping_padding(is_real: Tensor) -> dict[str, Any]:
    """The fields of a `Call` that leave padding out of the matrix products, if there is enough of it."""
    if (~is_real).float().mean() >= _WORTH_SKIPPING:
        return {"real": is_real.flatten().nonzero()[:, 0], "shape": tuple(is_real.shape)}
    return {}


def _refuse_unfit(tune: str, generates: bool, head: str, **options: Any) -> None:
    """Refuse what makes no sense with this value of `model.tune`."""
    if tune == "head" and generates:
        raise SettingError("model.tune", "it is head, but generation has no new head to train. Use lora or full.")
    if tune == "head" and head == "frozen":
        raise SettingError("model.head", "it is frozen, but model.tune is head, so nothing would train. Remove it.")
    for key in ("lora", "init"):
        if tune != "lora" and options[key] is not None:
            raise SettingError(f"model.{key}", f"it is for LoRA, but model.tune is {tune}. Remove one of them.")
    for key in ("dtype", "bits"):
        if tune == "full" and options[key] is not None:
            raise SettingError(
                f"model.{key}",
                "it shrinks a frozen backbone, but model.tune is full. Remove it, and see runtime.autocast.",
            )
