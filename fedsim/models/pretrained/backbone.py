"""The frozen network, held once in a process. It keeps nothing of any client: a call brings its own weights."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, linear
from torch.utils.checkpoint import checkpoint

from fedsim.common.errors import SettingError, import_optional
from fedsim.common.parts import Weights
from fedsim.common.randomness import keyed_globals
from fedsim.models.pretrained import experts
from fedsim.models.pretrained.anatomy import Anatomy, Matrix
from fedsim.models.pretrained.source import ModelSource

logger = logging.getLogger("fedsim")

CAUSAL = "CausalLM"
"""The `Design.kind` of a causal language model."""
VISION_LANGUAGE = "ImageTextToText"
"""The `Design.kind` of a model that generates text from images and text."""
TEXT_CLASSIFIER, IMAGE_CLASSIFIER, SEQ2SEQ = "SequenceClassification", "ImageClassification", "Seq2SeqLM"


@dataclass(frozen=True)
class Design:
    """Everything that determines a frozen network. It is hashable, so it can be the key of a cache.

    Args:
        source: Where the model comes from.
        kind: The end of the name of transformers' `AutoModelFor` class, such as `CAUSAL`.
        outputs: The number of a classifier's outputs, or None.
        padding: The padding token's id, or None.
        dtype: The type of the weights.
        bits: 4 or 8 to quantise the weights, or None.
        device: The device that the network runs on.
    """

    source: ModelSource
    kind: str
    outputs: int | None
    padding: int | None
    dtype: torch.dtype
    bits: int | None
    device: str

    def auto_class(self) -> Any:
        """The `AutoModelFor` class of transformers that loads the network."""
        import transformers

        return getattr(transformers, f"AutoModelFor{self.kind}")

    def config(self) -> Any:
        """The model's configuration, with this design's outputs and padding token."""
        changes = {"num_labels": self.outputs, "pad_token_id": self.padding}
        return self.source.config(**{key: value for key, value in changes.items() if value is not None})

    def anatomy(self, every_tower: bool = False) -> Anatomy:
        """Find the network's blocks, matrices and head, without loading its weights.

        Args:
            every_tower: Whether to include the blocks of image and audio towers, which text never passes through.

        Raises:
            SettingError: If the model has no form of this kind.
        """
        import transformers

        config = self.config()
        # transformers gives BERT a causal form too, which would read the response that it is to predict.
        sees_ahead = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
            config, "is_decoder", False
        )
        if self.kind == CAUSAL and (sees_ahead or config.is_encoder_decoder):
            raise SettingError(
                "model.path",
                f"the task is generation, and {config.model_type} is not a causal language model. "
                "Name one, or set data.task to classification.",
            )
        if type(config) not in self.auto_class()._model_mapping:
            raise SettingError(
                "model.path", f"transformers has no {self.kind} form of a {config.model_type} model. Name another."
            )
        with torch.device("meta"):
            network = self.auto_class().from_config(config)
        if self.kind == VISION_LANGUAGE:
            return Anatomy.of(network, has_head=False, part=network.get_decoder())
        has_towers = self.kind in (CAUSAL, TEXT_CLASSIFIER) and "text_config" in config.sub_configs
        part = network.get_decoder() if has_towers and not every_tower else None
        return Anatomy.of(network, has_head=self.kind not in (CAUSAL, SEQ2SEQ), part=part)

    def load_whole(self, **options: Any) -> Any:
        """Load the network on the CPU, frozen and in evaluation mode. `options` go to `from_pretrained`.

        Raises:
            SettingError: If the checkpoint lacks any of the network's weights.
        """
        options |= {"config": self.config(), "dtype": self.dtype, "output_loading_info": True}
        network, found = self.source.read(self.auto_class(), "weights", **options)
        if found["missing_keys"]:
            raise SettingError("model.path", f"its weights lack {min(found['missing_keys'])}. Name a whole model.")
        return network.requires_grad_(False).eval()

    def is_convolutional(self, anatomy: Anatomy) -> bool:
        """Whether it is a network for images that has no attention."""
        return self.kind == IMAGE_CLASSIFIER and not anatomy.attention


@dataclass(frozen=True)
class Call:
    """One pass through the backbone."""

    weights: Sequence[Mapping[str, Tensor]]
    """The weights of each client whose rows are in the batch, in order."""
    checkpointing: bool = False
    recomputing: Callable[[], AbstractContextManager[None]] = nullcontext
    """What a checkpointed block needs around it to run again."""
    scale: float = 1.0
    dropout: float = 0.0
    """The adapter's dropout probability. `scale` is the adapter's too."""
    real: Tensor | None = None
    """The indices of the tokens that are not padding, in the flattened batch."""
    shape: tuple[int, ...] = ()
    """(rows, tokens), where `real` is given."""
    places: Tensor | None = None
    """For each row, the tokens whose next-token scores are wanted."""
    rows_of_each: Sequence[int] = ()
    tokens_of_each: Sequence[int] = ()
    """Each client's tokens, without padding. This and `rows_of_each` are given only for several clients."""

    def by_client(self, x: Tensor, is_packed: bool, own: Callable[[Mapping[str, Tensor], Tensor], Tensor]) -> Tensor:
        """`own` on each client's weights and its share of `x`, which has a line for each row or for each token."""
        if len(self.weights) == 1:
            return own(self.weights[0], x)
        if not is_packed and len(x) != sum(self.rows_of_each):
            raise ValueError("the backbone has a layer whose inputs are not in the order of the rows")
        shares = x.split(list(self.tokens_of_each if is_packed else self.rows_of_each))
        return torch.cat([own(weights, share) for weights, share in zip(self.weights, shares, strict=True)])


# Not an attribute: threads share the backbone, and a checkpointed block runs again after the call has returned.
_call: ContextVar[Call] = ContextVar("call")


@contextmanager
def calling(call: Call) -> Iterator[None]:
    token = _call.set(call)
    try:
        yield
    finally:
        _call.reset(token)


class Backbone:
    def __init__(self, design: Design, anatomy: Anatomy) -> None:
        options: dict[str, Any] = {"config": design.config(), "dtype": design.dtype, "ignore_mismatched_sizes": True}
        if design.bits:
            options |= {"quantization_config": _quantization(design, anatomy), "device_map": design.device}
        with keyed_globals(0, "backbone"):  # for layers that the checkpoint lacks
            network, found = design.source.read(design.auto_class(), "weights", output_loading_info=True, **options)
        self.network = (network if design.bits else network.to(design.device)).requires_grad_(False)
        if design.bits == 4:
            # On some CPUs, bitsandbytes would repack the weights for inference at the first evaluation.
            for layer in network.modules():
                layer.support_avx512bf16_for_cpu = False
        mismatched = [key[0] if isinstance(key, tuple) else key for key in found["mismatched_keys"]]
        self.invented = self._invented({*found["missing_keys"], *mismatched}, design, anatomy)
        for matrix in anatomy.matrices:
            _wrap(network.get_submodule(matrix.name), partial(_adapted, matrix))
        for matrix in anatomy.head:
            _wrap(network.get_submodule(matrix.name), partial(_head, matrix))
        for block in anatomy.blocks:
            _wrap(network.get_submodule(block), _block)
        if design.kind == CAUSAL:
            _wrap(network.get_output_embeddings(), _at_places)

    def in_mode(self, training: bool) -> Any:
        if self.network.training != training:
            self.network.train(training)
            for module in self.network.modules():
                if getattr(module, "track_running_stats", False):  # they would carry one client's rows to the next
                    module.eval()
        return self.network

    def tensors_under(self, module: str) -> Weights:
        return {f"{module}.{name}": tensor for name, tensor in self.network.get_submodule(module).state_dict().items()}

    def _invented(self, missing: set[str], design: Design, anatomy: Anatomy) -> tuple[str, ...]:
        """Layers of the backbone with random values, such as BERT's pooler in some checkpoints. Exports hold them."""
        if lacking := sorted(key for key in missing if key.startswith(tuple(f"{block}." for block in anatomy.blocks))):
            raise SettingError(
                "model.path",
                f"the weights of {design.source.path} lack {lacking[0]}, or hold it in another shape. "
                "Name a whole model of this architecture.",
            )
        head = {matrix.name.partition(".")[0] for matrix in anatomy.head}
        modules = sorted({key.rpartition(".")[0] for key in missing if key.partition(".")[0] not in head})
        if modules:
            logger.warning("%s has no weights for %s, so they are random.", design.source.path, ", ".join(modules))
        return tuple(modules)


shared_backbone = lru_cache(maxsize=1)(Backbone)


def _quantization(design: Design, anatomy: Anatomy) -> Any:
    import_optional("bitsandbytes", "model.bits", extra="quantize")
    from transformers import BitsAndBytesConfig

    skipped = [matrix.name for matrix in anatomy.head] or None
    if design.bits == 8:
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=skipped)
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=design.dtype, llm_int8_skip_modules=skipped
    )


def _wrap(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """The module keeps its name and its attributes, which the model's own code may read."""
    module.forward = partial(wrapper, module.forward)


def _adapted(matrix: Matrix, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    call = _call.get()
    real = call.real if x.shape[:-1] == call.shape else None
    if real is not None:  # padding never reaches a real token, so it need not be multiplied
        x = x.flatten(0, 1).index_select(0, real)
    y = forward(x)
    if (a := call.weights[0].get(matrix.name + experts.A)) is not None:
        inputs = dropout(x.to(a.dtype), call.dropout) if call.dropout else x.to(a.dtype)
        change = call.by_client(inputs, real is not None, lambda weights, own: experts.change(weights, matrix, own))
        if matrix.name + experts.MERGED in call.weights[0]:  # it stands for frozen weights, so it has no dropout
            change = change + call.by_client(
                x.to(a.dtype), real is not None, lambda weights, own: experts.merged_change(weights, matrix, own)
            )
        y = y.add(change, alpha=call.scale).to(y.dtype)
    if real is None:
        return y
    return y.new_zeros(call.shape[0] * call.shape[1], y.shape[1]).index_copy_(0, real, y).view(*call.shape, -1)


def _head(matrix: Matrix, forward: object, x: Tensor) -> Tensor:
    def own(weights: Mapping[str, Tensor], rows: Tensor) -> Tensor:
        weight = weights[f"{matrix.name}.weight"]
        return linear(rows.to(weight.dtype), weight, weights.get(f"{matrix.name}.bias"))

    return _call.get().by_client(x, False, own)


def _block(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    call = _call.get()
    if not call.checkpointing:
        return forward(*arguments, **options)

    def repeatable(*arguments: Any) -> Any:
        with calling(call):
            return forward(*arguments, **options)

    return checkpoint(
        repeatable, *arguments, use_reentrant=False, context_fn=lambda: (nullcontext(), call.recomputing())
    )


def _at_places(forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    """Compute logits only at the call's `places`. Logits for every token would take more memory than all the rest."""
    indices = _call.get().places
    return forward(hidden if indices is None else hidden.take_along_dim(indices[..., None], dim=1))
