"""How each family of vision-language models turns an image into visual tokens, and what goes in beside them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_QWEN_TOKENS = 576
"""The most tokens per image, as in LLaVA. Qwen's own limit of 16,384 is too many for the gate's attention."""


class Features(NamedTuple):
    """The frozen vision tower's output for one image."""

    main: Tensor
    """The input of the family's `project`."""
    beside: tuple[Tensor, ...] = ()
    """What the family's `feeding` needs. Each has a row for each visual token."""

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self.main, *self.beside))


class _Arrived(Exception):
    """Ends a pass at the projector, with its input."""


@dataclass(frozen=True)
class Family:
    """Models like LLaVA, whose visual tokens simply replace their placeholders."""

    projector: str
    """The module that makes the visual tokens."""

    def processor_class(self) -> Any:
        from transformers import AutoProcessor

        return AutoProcessor

    def set_tiles(self, image_processor: Any, tiles: bool) -> None:
        if hasattr(image_processor, "do_image_splitting"):
            image_processor.do_image_splitting = tiles

    def features(self, network: Any, inputs: Any) -> Features:
        """Run the vision tower on the processor's tensors for one image."""

        def stop(_: object, given: tuple[Tensor, ...]) -> None:
            raise _Arrived(given[0])

        try:
            with network.get_submodule(self.projector).register_forward_pre_hook(stop):
                network(**inputs)
        except _Arrived as arrived:
            return Features(arrived.args[0].to("cpu", copy=True))
        raise AssertionError("the image never reached the projector")

    def project(self, projector: Callable[[Tensor], Tensor], features: Sequence[Tensor]) -> Tensor:
        """(tokens, width), image after image."""
        batches = [torch.cat(list(features))] if len({own.shape[1:] for own in features}) == 1 else features
        return torch.cat([projector(batch).flatten(0, -2) for batch in batches])

    @contextmanager
    def feeding(
        self, network: Any, ids: Tensor, beside: Sequence[Tensor], inputs: dict[str, Any]
    ) -> Iterator[dict[str, Any]]:
        """The inputs of one pass over `ids`, in which the visual token -1 has the first row of each of `beside`."""
        yield inputs


@dataclass(frozen=True)
class Qwen(Family):
    """Qwen-VL gives a visual token a position in time, height and width. Qwen3-VL also adds features from inside its
    tower to the first layers of the language model (DeepStack)."""

    processor: str

    def processor_class(self) -> Any:
        """Qwen's processor without its video part, which would need torchvision."""
        import transformers

        parts = classmethod(lambda cls: ["image_processor", "tokenizer"])
        return type(self.processor, (getattr(transformers, self.processor),), {"get_attributes": parts})

    def set_tiles(self, image_processor: Any, tiles: bool) -> None:
        if not tiles:
            most = _QWEN_TOKENS * (image_processor.patch_size * image_processor.merge_size) ** 2
            for limit in ("shortest_edge", "longest_edge"):  # in spite of their names, both count pixels
                image_processor.size[limit] = min(image_processor.size[limit], most)

    def features(self, network: Any, inputs: Any) -> Features:
        """Run the vision tower, which in Qwen includes the projector."""
        seen = network.model.visual(inputs["pixel_values"], grid_thw=inputs["image_grid_thw"])
        rows, columns = (inputs["image_grid_thw"][0, 1:] // network.config.vision_config.spatial_merge_size).tolist()
        deep = (each.cpu() for each in seen.get("deepstack_features", ()))
        return Features(seen.pooler_output.cpu(), (position_shifts(rows, columns), *deep))

    def project(self, projector: Callable[[Tensor], Tensor], features: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(features))

    @contextmanager
    def feeding(
        self, network: Any, ids: Tensor, beside: Sequence[Tensor], inputs: dict[str, Any]
    ) -> Iterator[dict[str, Any]]:
        is_visual = ids < 0
        shifts, *deep = (each.to(ids.device)[-1 - ids[is_visual]] for each in beside)
        moved = ids.new_zeros((*ids.shape, 3)).index_put((is_visual,), shifts)
        # The text before an image moves as far as the image's first token, which moves furthest in time.
        moved += (is_visual.cumsum(dim=1) == 0)[..., None] * moved[..., :1].amax(dim=1, keepdim=True)
        stacked = {"visual_pos_masks": is_visual, "deepstack_visual_embeds": deep} if deep else {}

        def with_deepstack(_: nn.Module, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            return arguments, options | stacked

        with network.get_decoder().register_forward_pre_hook(with_deepstack, with_kwargs=True):
            yield inputs | {"position_ids": inputs["position_ids"] + moved.permute(2, 0, 1)}


def position_shifts(rows: int, columns: int) -> Tensor:
    """Each visual token's position in time, height and width, minus its index in the sequence: (tokens, 3).

    An image takes up only as many positions as its longer side has tokens. Qwen closes the gap by moving the later text
    back. We move the image and the earlier text forward, which rotary attention cannot tell apart. Each generated
    token's position then equals its index, so nothing must be remembered between steps.
    """
    indices = torch.arange(rows * columns)
    within = torch.stack([torch.zeros_like(indices), indices // columns, indices % columns], dim=1)
    return within - indices[:, None] + len(indices) - max(rows, columns)


FAMILIES = {
    "llava": Family("model.multi_modal_projector"),
    "idefics3": Family("model.connector"),
    "smolvlm": Family("model.connector"),
    "qwen2_vl": Qwen("model.visual.merger", "Qwen2VLProcessor"),
    "qwen2_5_vl": Qwen("model.visual.merger", "Qwen2_5_VLProcessor"),
    "qwen3_vl": Qwen("model.visual.merger", "Qwen3VLProcessor"),
}
"""By transformers' `model_type`."""
