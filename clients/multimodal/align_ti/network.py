"""The model `student`: a causal or vision-language model whose trained tensors are changes to it, and its teacher."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from fedsim import SettingError, TrainSettings, Weights
from fedsim.clients.multimodal.align_ti import demo
from fedsim.clients.multimodal.align_ti.attention import blocks_of
from fedsim.clients.multimodal.answering import MaxTokens, Tiles, find_model, refuse_prepared_rows
from fedsim.clients.multimodal.families import Qwen
from fedsim.clients.multimodal.feeding import Fed
from fedsim.clients.multimodal.questions import QuestionEncoder, question_encoder
from fedsim.toolkit.options import NameOrPath, OptionalNameOrPath
from fedsim.toolkit.pretrained import (
    CAUSAL,
    VISION_LANGUAGE,
    Design,
    Encoder,
    ModelSource,
    Placement,
    PretrainedModel,
    quietly,
)

Part = Literal["blocks", "projector", "embeddings"]
_CHANGES, _A, _B = "changes.", ":A", ":B"


class Pairing(QuestionEncoder):
    """The encoder of a teacher and a student. Both use the student's chat template, but their own image processors."""

    def __init__(self, teacher: ModelSource, student: ModelSource, max_tokens: int | None, tiles: bool) -> None:
        super().__init__(student, max_tokens, tiles)
        self.teacher = _of_teacher(question_encoder, teacher, None, tiles)
        for key, encoder in {"model.teacher": self.teacher, "model.path": self}.items():
            if isinstance(encoder.family, Qwen):
                problem = f"{encoder.source.path} is a Qwen-VL, whose projector and blocks a student cannot change."
                raise SettingError(key, f"{problem} Name a llava, idefics3 or smolvlm model.")
        theirs, ours = self.teacher.processor.get_vocab(), self.processor.get_vocab()
        if theirs != ours:
            raise SettingError(
                "model.path",
                f"the teacher's tokenizer has {len(theirs):,} tokens and the student's {len(ours):,}, and they are not "
                "the same. Name two models of one family, or remove this and set model.blocks.",
            )
        if self.teacher.placeholder != self.placeholder:
            raise SettingError("model.path", "only one of the two models reads images. Name two of one family.")
        self.limit_to(self.teacher.limit, max_tokens)

    def pinned(self) -> dict[str, Any]:
        return super().pinned() | {"teacher_revision": self.teacher.source.revision}


_pairing = lru_cache(maxsize=2)(Pairing)


class Student(PretrainedModel):
    output = "student"
    encoder: Pairing

    def __init__(
        self,
        encoder: Pairing,
        placement: Placement,
        teacher: Annotated[
            NameOrPath, Field(description="A causal or vision-language model: its name, or its folder.")
        ],
        path: Annotated[
            OptionalNameOrPath,
            Field(description="The student, of the same vocabulary. Default: a copy of the teacher."),
        ] = None,
        blocks: Annotated[
            list[NonNegativeInt] | None,
            Field(min_length=1, description="The indices of the blocks that the student keeps. Default: all."),
        ] = None,
        trains: Annotated[
            list[Part] | None,
            Field(
                min_length=1,
                description="What trains. `embeddings` includes the head. Default: the blocks and any projector.",
            ),
        ] = None,
        rank: Annotated[
            int | None, Field(ge=1, le=1024, description="Train a change of this rank to each matrix, as LoRA does.")
        ] = None,
        max_tokens: MaxTokens = None,
        tiles: Tiles = False,
        dtype: Annotated[
            Literal["bfloat16", "float16"] | None,
            Field(description="The teacher's type. Default: `runtime.precision`."),
        ] = None,
        revision: Annotated[str | None, Field(description="A branch, tag or commit of the student.")] = None,
        teacher_revision: Annotated[str | None, Field(description="A branch, tag or commit of the teacher.")] = None,
    ) -> None:
        super().__init__()
        kind = VISION_LANGUAGE if encoder.projector else CAUSAL
        self.encoder, self._design = (
            encoder,
            Design(encoder.source, kind, None, None, placement.dtype, None, placement.device),
        )
        precision = getattr(torch, dtype) if dtype else placement.dtype
        self._teacher = replace(self._design, source=encoder.teacher.source, dtype=precision)
        self._taught_by = _of_teacher(self._teacher.anatomy)
        self.teacher_layers, count = len(self._taught_by.blocks), len(self._design.anatomy().blocks)
        if blocks and (max(blocks) >= count or len(set(blocks)) < len(blocks)):
            raise SettingError("model.blocks", f"it is {blocks}. Name each at most once, from 0 to {count - 1}.")
        self._blocks = tuple(sorted(blocks or range(count)))
        with torch.device("meta"):
            outline = _keeping(self._design.auto_class().from_config(self._design.config()), self._blocks)
        self._size = sum(tensor.numel() for tensor in outline.parameters())
        self.changes = nn.ParameterDict()
        for name, tensor in _trained(outline, encoder.projector, trains).items():
            key = name.replace(".", "/")
            if not rank:
                self.changes[key] = nn.Parameter(torch.zeros(tensor.shape))
            elif tensor.ndim == 2:
                self.changes[key + _A] = nn.Linear(tensor.shape[1], rank, bias=False).weight
                self.changes[key + _B] = nn.Parameter(torch.zeros(len(tensor), rank))

    @staticmethod
    def make_encoder(options: Mapping[str, Any]) -> Encoder:
        named = options["teacher"], options.get("teacher_revision"), demo.teacher
        teacher = student = _of_teacher(find_model, "model.teacher", *named)
        if options.get("path"):
            student = find_model("model.path", options["path"], options.get("revision"), demo.student)
        elif not options.get("blocks"):
            raise SettingError(
                "model.path",
                "there is no student. Name one here, or the teacher's blocks that it keeps in model.blocks.",
            )
        return _pairing(teacher, student, options.get("max_tokens"), options.get("tiles", False))

    @staticmethod
    def defaults(options: Mapping[str, Any], train: TrainSettings) -> dict[str, Any]:
        usual = {} if "optimizer" in train.model_fields_set else {"train.optimizer": "adamw", "train.lr": 2e-5}
        return usual | {"train.batch_size": 4, "runtime.state_memory_mb": 0}

    @property
    def window(self) -> int | None:
        """The tokens that a layer of either model looks back over, if it is not all."""
        configs = (design.config().get_text_config() for design in (self._teacher, self._design))
        return min(filter(None, (getattr(config, "sliding_window", None) for config in configs)), default=None)

    def load(self) -> None:
        self.teacher()
        self.under({})

    def teacher(self) -> Fed:
        return Fed(_of_teacher(_shared, self._teacher, None).network)

    def under(self, weights: Mapping[str, Tensor]) -> Fed:
        """The student with these changes, which a gradient reaches. It has no dropout."""
        loaded, tensors = _shared(self._design, self._blocks), Weights()
        for key in filter(lambda key: not key.endswith(_A), weights):
            change = weights[key] @ weights[key.removesuffix(_B) + _A] if key.endswith(_B) else weights[key]
            start = loaded.start[key.removeprefix(_CHANGES).removesuffix(_B).replace("/", ".")]
            tensors |= dict.fromkeys(loaded.names[start], start + change.to(start.device))
        return Fed(loaded.network, tensors=tensors)

    def run(self, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
        refuse_prepared_rows(self.output)

    def generate(self, weights: Mapping[str, Tensor], x: Tensor) -> list[str]:
        refuse_prepared_rows(self.output)

    def save(self, weights: Weights, folder: Path) -> None:
        student = self.under(weights)
        with quietly():
            student.network.save_pretrained(folder, state_dict=student.network.state_dict() | student.tensors)
        self.encoder.save(folder)

    def facts(self, train: TrainSettings) -> dict[str, str]:
        return {
            "teacher": f"{self._taught_by.parameters:,} frozen parameters, with {self.teacher_layers} blocks",
            "student": f"{self._size:,} parameters, with {len(self._blocks)} blocks, on {self._design.device}",
        }


class _Loaded(NamedTuple):
    network: Any
    start: Weights
    """The network's original tensors, which another thread's call may have swapped out."""
    names: dict[Tensor, list[str]]
    """The names of each tensor. A tied tensor has two."""


@lru_cache(maxsize=2)
def _shared(design: Design, blocks: tuple[int, ...] | None) -> _Loaded:
    """Load a network once per process. Without `blocks` it is a teacher, which must expose its attention."""
    shows_attention = blocks is None and design.kind == VISION_LANGUAGE
    network = design.load_whole(**{"attn_implementation": {"text_config": "eager"}} if shows_attention else {})
    network = (_keeping(network, blocks) if blocks else network).to(design.device)
    loaded = _Loaded(network, dict(network.named_parameters(remove_duplicate=False)), {})
    for name, tensor in loaded.start.items():
        loaded.names.setdefault(tensor, []).append(name)
    return loaded


def _keeping(network: Any, kept: tuple[int, ...]) -> Any:
    blocks, config = blocks_of(network), network.config.get_text_config()
    for number in sorted(set(range(len(blocks))) - set(kept), reverse=True):
        del blocks[number]
    for number, block in enumerate(blocks):
        for module in filter(lambda module: hasattr(module, "layer_idx"), block.modules()):
            vars(module)["layer_idx"] = number  # its index in the cache
    for name, values in vars(config).items():
        if name.endswith(("layer_types", "rope_layers")) and values:
            setattr(config, name, [values[number] for number in kept])
    config.num_hidden_layers = len(kept)
    return network


def _trained(outline: Any, projector: str | None, parts: list[Part] | None) -> dict[str, Tensor]:
    """The tensors that train. `blocks` includes the last norm, and `embeddings` includes position embeddings."""
    language = set(outline.get_decoder().parameters())
    tables = [module for module in outline.get_decoder().modules() if isinstance(module, nn.Embedding)]
    embeddings = {tensor for module in (*tables, outline.get_output_embeddings()) for tensor in module.parameters()}
    members = {
        "blocks": language - embeddings,
        "embeddings": embeddings,
        "projector": set(outline.get_submodule(projector).parameters()) if projector else set(),
    }
    if not (chosen := set().union(*(members[part] for part in parts or ("blocks", "projector")))):
        raise SettingError("model.trains", "a model of text has no projector. Name blocks or embeddings.")
    return {name: tensor for name, tensor in outline.named_parameters() if tensor in chosen}


def _of_teacher(load: Any, *arguments: Any) -> Any:
    """Call a loader, and report its errors at the teacher's keys instead of `model.path` and `model.revision`."""
    try:
        return load(*arguments)
    except SettingError as error:
        key = {"model.path": "model.teacher", "model.revision": "model.teacher_revision"}.get(error.key, error.key)
        raise SettingError(key, str(error).removeprefix(f"{error.key}: ")) from error
