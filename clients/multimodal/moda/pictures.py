"""Pictures of what the gate turns down."""

import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from fedsim import Exhibit, Images, Table
from fedsim.clients.multimodal.answering import as_square, in_grey
from fedsim.clients.multimodal.questions import Picture


class Shown(NamedTuple):
    picture: Picture
    questions: list[str]
    """The row's own, and another if there is one."""
    masks: Tensor
    """(questions, tokens, channels)"""

    @property
    def turned_down(self) -> Tensor:
        return (1 - self.masks).clamp(min=0)


def exhibits(shown: Sequence[Shown]) -> list[Exhibit]:
    if not shown:
        return []
    panels: dict[str, Sequence[Sequence[float]]] = {}
    for number, each in enumerate(shown, start=1):
        down = each.turned_down[0]
        panels |= {
            f"{number} image": in_grey(each.picture),
            f"{number} by position": as_square(down.mean(dim=1)),
            f"{number} by channel": as_square(down.mean(dim=0)),
            f"{number} if swapped": as_square((each.masks[0] - each.masks[-1]).abs().mean(dim=0)),
        }
    columns = {
        "image": range(1, len(shown) + 1),
        "question": [each.questions[0] for each in shown],
        "other question": [each.questions[-1] for each in shown],
        "mean mask": [each.masks[0].mean() for each in shown],
        "mean change if swapped": [(each.masks[0] - each.masks[-1]).abs().mean() for each in shown],
    }
    caption = (
        "Brighter is turned down more. The last panel shows how far each channel's mask moves when the gate reads the "
        "other question. Each panel has its own scale; the pictures in turned-down/ share one."
    )
    return [Images("What the gate turns down", panels, caption), Table("The questions in those pictures", columns)]


def draw(shown: Shown, path: Path) -> None:
    """Draw a row for each question: the image, and the share turned down by position and by token and channel."""
    from matplotlib.figure import Figure

    figure = Figure((10, 2.9 * len(shown.questions)), layout="constrained")
    lines = figure.subplots(len(shown.questions), 3, squeeze=False, width_ratios=[1, 1, 2])
    image, shading = shown.picture.open().convert("RGB"), {"cmap": "magma", "vmin": 0, "vmax": 1}
    image.thumbnail((512, 512))
    for (seen, by_place, by_channel), question, down in zip(lines, shown.questions, shown.turned_down, strict=True):
        seen.imshow(image)
        seen.set_title(textwrap.fill(question, 32, max_lines=3), fontsize=9, parse_math=False)
        by_place.imshow(as_square(down.mean(dim=1)), **shading)
        by_place.set_title("By position", fontsize=9)
        shaded = by_channel.imshow(down.float(), aspect="auto", interpolation="nearest", **shading)
        by_channel.set(xlabel="channel", ylabel="visual token", yticks=[0, len(down) - 1])
        seen.set_axis_off()
        by_place.set_axis_off()
    figure.colorbar(shaded, ax=lines, label="share turned down")
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # for letters that the font lacks
        figure.savefig(path, dpi=100)
