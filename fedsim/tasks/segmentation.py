"""A class for each pixel or voxel."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from fedsim.common.floor import Floor
from fedsim.tasks import IGNORED, Statistics, SummedTask, Targets
from fedsim.tasks.columns import as_lists

VOID = 255
"""In a mask of class numbers it marks unlabelled pixels, as in Pascal VOC. Beside 0 alone it is the foreground."""


class Segmentation(SummedTask):
    """Cross-entropy over the channels or, with one channel or a mask for each, a sigmoid for each.

    An image's `dice` and `iou` are means over the foreground classes that its mask or its prediction has. One with
    none is left out of them.
    """

    main_metric = "dice"

    def __init__(self, targets: Targets) -> None:
        self.outputs, self._has_white = len(targets.names), targets.names == ["0", str(VOID)]
        self._form = 1 + len(targets.shape), targets.shape[0]

    def misfit(self, outputs: Tensor, x: Tensor) -> str | None:
        fits = outputs.ndim > 2 and (outputs.shape[1] == 1 or outputs.shape[1] >= self.outputs)
        return None if fits else f"a score for each class at each pixel: shape ({len(x)}, {self.outputs}, ...)"

    def could_be_scores(self, output: Tensor) -> bool:
        return output.ndim > 2 and output.shape[1] in (1, self.outputs)

    def criterion(self, outputs: Tensor, targets: Tensor) -> Tensor:
        masks, is_known = self._masks(outputs, targets)
        if masks.ndim == outputs.ndim:
            losses = binary_cross_entropy_with_logits(outputs, masks.to(outputs.dtype), reduction="none")
        else:
            losses = cross_entropy(outputs, masks.long(), reduction="none")
        return (losses * is_known).flatten(1).sum(dim=1) / is_known.flatten(1).sum(dim=1).clamp(min=1)

    def _masks(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """In the outputs' shape for sigmoids, and else without the channels. Also which pixels are labelled."""
        fitting = outputs.shape if outputs.shape[1] == 1 else outputs.shape[:1] + outputs.shape[2:]
        if targets.shape != outputs.shape and targets.numel() != fitting.numel():
            raise ValueError(f"the masks have shape {tuple(targets.shape)}, and the outputs {tuple(outputs.shape)}")
        masks = targets if targets.shape == outputs.shape else targets.reshape(fitting)
        masks = masks if masks.is_floating_point() else masks.long()
        if self._has_white:
            masks = (masks > 0).long()
        is_known = (masks != IGNORED) & ((masks != VOID) | (outputs.shape[1] > VOID))
        return masks * is_known, is_known

    def no_statistics(self) -> Statistics:
        return {name: torch.zeros(3, dtype=torch.float64) for name in ("totals", "overlaps")}

    def count(self, outputs: Tensor, targets: Tensor, statistics: Statistics) -> None:
        """`totals` holds the images, their shares of right pixels and their losses. `overlaps` holds the images with
        a foreground, their Dice and their IoU."""
        masks, is_known = self._masks(outputs, targets)
        if masks.ndim == outputs.ndim:
            truth, guess = masks > 0.5, (outputs > 0) & is_known
            is_right, pairs = truth == guess, zip(truth.unbind(1), guess.unbind(1), strict=True)
            regions = [_sizes(*pair) for pair in pairs]
        else:
            is_right = (guess := outputs.argmax(dim=1) * is_known) == masks
            regions = [_sizes(masks == label, guess == label) for label in range(1, outputs.shape[1])]
        shared, both = torch.stack(regions, dim=2)
        dice, iou = (2 * shared / both).nanmean(dim=1), (shared / (both - shared)).nanmean(dim=1)
        right = _pixels(is_right & is_known) / _pixels(is_known).clamp(min=1)
        losses = self.criterion(outputs, targets).double()
        statistics["totals"] += torch.stack([torch.ones_like(right), right, losses]).sum(dim=1)
        statistics["overlaps"] += torch.stack([dice.isfinite(), dice, iou]).nansum(dim=1)

    def metrics_from(self, statistics: Statistics) -> dict[str, float]:
        (rows, right, loss), (marked, dice, iou) = statistics["totals"].tolist(), statistics["overlaps"].tolist()
        overlaps = {"dice": dice / marked, "iou": iou / marked} if marked else {}
        return overlaps | {"accuracy": right / rows, "loss": loss / rows} if rows else {}

    def disclosable(self, statistics: Statistics, floor: Floor) -> Statistics:
        is_told = not floor.are_rare(statistics["overlaps"][0].numpy())
        return statistics | {"overlaps": statistics["overlaps"] * is_told}

    def metrics_to_withhold(self, labels: Tensor, statistics: Statistics, floor: Floor) -> tuple[str, ...]:
        return ("dice", "iou") if floor.are_rare(statistics["overlaps"][0].numpy()) else ()

    def predictions(self, outputs: Tensor) -> dict[str, Any]:
        has_mask_for_each = outputs.shape[1] == 1 or (outputs.ndim, outputs.shape[1]) == self._form
        masks = (outputs > 0).long().squeeze(1) if has_mask_for_each else outputs.argmax(dim=1)
        return {"prediction": as_lists(masks)}


def _pixels(is_so: Tensor) -> Tensor:
    return is_so.flatten(1).sum(dim=1).double()


def _sizes(truth: Tensor, guess: Tensor) -> Tensor:
    """For each image, the pixels that two regions share, and the sum of their sizes."""
    return torch.stack([_pixels(truth & guess), _pixels(truth) + _pixels(guess)])
