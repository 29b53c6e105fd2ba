"""The built-in networks. Each names its last layer `head`. ResNet-18 is that of He et al. 2016 (arXiv:1512.03385)."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from fedsim.common.errors import SettingError
from fedsim.scenario.block import Count

Norm = Annotated[Literal["batch"] | None, Field(description="`batch` puts BatchNorm before each ReLU.")]
ZeroHead = Annotated[
    bool | None,
    Field(description="Whether the last layer starts at zero. Default: only on a table with no stated `train.lr`."),
]
HeadBias = Annotated[
    list[float] | None,
    Field(description="The last layer's starting biases. Default with the automatic `train.lr`: log class shares."),
]


def none() -> nn.Module:
    return nn.Identity()


def linear(inputs: int, outputs: int, zero_head: ZeroHead = None, head_bias: HeadBias = None) -> nn.Module:
    return mlp(inputs, outputs, hidden=(), zero_head=zero_head, head_bias=head_bias)


def mlp(
    inputs: int,
    outputs: int,
    hidden: Annotated[tuple[Count, ...], Field(description="The widths of the hidden layers.")] = (64,),
    norm: Norm = None,
    zero_head: ZeroHead = None,
    head_bias: HeadBias = None,
) -> nn.Module:
    """Build fully connected layers with ReLU. The input is flattened, and the last layer is called `head`.

    Args:
        inputs: The number of values in a row.
        outputs: The number of outputs.

    Examples:
        >>> import torch
        >>> from fedsim.toolkit.training import mlp
        >>> tuple(mlp(4, 2, hidden=(8,))(torch.zeros(5, 4)).shape)
        (5, 2)
    """
    layers = _dense_layers(inputs, hidden, outputs, norm)
    if zero_head:
        for tensor in layers["head"].parameters():
            nn.init.zeros_(tensor)
    if head_bias:
        if len(head_bias) != outputs:
            raise SettingError("model.head_bias", f"it has {len(head_bias)} numbers for {outputs} outputs. Remove it.")
        layers["head"].get_parameter("bias").data = torch.tensor(head_bias)
    return nn.Sequential(layers)


def cnn(
    shape: tuple[int, ...],
    outputs: int,
    channels: Annotated[tuple[Count, ...], Field(description="The channels of each convolution.")] = (16, 32),
    kernel: Annotated[Count, Field(description="The side of each kernel.")] = 5,
    dense: Annotated[tuple[Count, ...], Field(description="The widths of the hidden layers that follow.")] = (128,),
    norm: Norm = None,
) -> nn.Module:
    """A convolution, ReLU and 2 x 2 pooling for each of `channels`. Only small images are padded."""
    depth, *sides = image_shape(shape, "cnn")
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for number, width in enumerate(channels, start=1):
        padding = kernel // 2 if min(sides) < 2 * kernel else 0
        sides = [(side + 2 * padding - kernel + 1) // 2 for side in sides]
        if min(sides) < 1:
            raise SettingError(
                "model.channels",
                f"images of {shape[1]} x {shape[2]} are too small for {len(channels)} poolings. "
                f"List at most {number - 1}.",
            )
        layers[f"conv{number}"] = nn.Conv2d(depth, width, kernel, padding=padding)
        if norm:
            layers[f"conv{number}_norm"] = nn.BatchNorm2d(width)
        layers[f"conv{number}_relu"] = nn.ReLU()
        layers[f"conv{number}_pool"] = nn.MaxPool2d(2)
        depth = width
    return nn.Sequential(layers | _dense_layers(depth * sides[0] * sides[1], dense, outputs, norm))


def image_shape(shape: tuple[int, ...], model: str) -> tuple[int, ...]:
    """Check that a row is an image, and return its shape.

    Args:
        shape: The shape of one row, which must be (channels, height, width).
        model: The model's name, for the error message.

    Raises:
        SettingError: If the shape does not have three axes.
    """
    if len(shape) != 3:
        raise SettingError("model", f"{model} needs images, but a row has shape {shape}. Use mlp or linear.")
    return shape


def _dense_layers(inputs: int, hidden: tuple[int, ...], outputs: int, norm: Norm) -> OrderedDict[str, nn.Module]:
    layers: OrderedDict[str, nn.Module] = OrderedDict(flatten=nn.Flatten())
    for number, width in enumerate(hidden, start=1):
        layers[f"hidden{number}"] = nn.Linear(inputs, width)
        if norm:
            layers[f"hidden{number}_norm"] = nn.BatchNorm1d(width)
        layers[f"hidden{number}_relu"] = nn.ReLU()
        inputs = width
    layers["head"] = nn.Linear(inputs, outputs)
    return layers


class CharacterLstm(nn.Module):
    """The defaults are those of the Shakespeare model of McMahan et al. 2017."""

    def __init__(
        self,
        task: str,
        outputs: int,
        embedding: Annotated[Count, Field(description="The size of a character's embedding.")] = 8,
        width: Annotated[Count, Field(description="The width of each LSTM layer.")] = 256,
        layers: Annotated[Count, Field(description="How many LSTM layers there are.")] = 2,
    ) -> None:
        super().__init__()
        if task != "next-character":
            raise SettingError("model", "lstm predicts characters. Set data.task to next-character, or use mlp.")
        self.embedding = nn.Embedding(outputs, embedding)
        self.lstm = nn.LSTM(embedding, width, layers, batch_first=True)
        self.head = nn.Linear(width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        scores: Tensor = self.head(self.lstm(self.embedding(x))[0])
        return scores


_SMALL = 64
MakeNorm = Callable[[int], nn.Module]


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, norm: MakeNorm) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            *_convolution(inputs, width, 3, stride, norm), nn.ReLU(), *_convolution(width, width, 3, 1, norm)
        )
        self.shortcut = nn.Sequential(*_convolution(inputs, width, 1, stride, norm)) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.residual(x) + self.shortcut(x)
        return total.relu()


def _convolution(inputs: int, width: int, kernel: int, stride: int, norm: MakeNorm) -> list[nn.Module]:
    return [nn.Conv2d(inputs, width, kernel, stride, kernel // 2, bias=False), norm(width)]


def resnet18(
    shape: tuple[int, ...],
    outputs: int,
    norm: Annotated[
        Literal["batch", "group"], Field(description="`group` keeps no statistics, as differential privacy needs.")
    ] = "batch",
    stem: Annotated[
        Literal["auto", "small", "standard"],
        Field(description="The first layers. `small` does not downsample, and is used up to 64 pixels."),
    ] = "auto",
) -> nn.Module:
    """ResNet-18. The small stem is one 3 x 3 convolution, as the standard one shrinks 32 x 32 images to 8 x 8."""
    channels, *sides = image_shape(shape, "resnet18")
    make_norm: MakeNorm = nn.BatchNorm2d if norm == "batch" else lambda width: nn.GroupNorm(2, width)
    if stem == "small" or (stem == "auto" and max(sides) <= _SMALL):
        first = nn.Sequential(*_convolution(channels, 64, 3, 1, make_norm), nn.ReLU())
    else:
        first = nn.Sequential(*_convolution(channels, 64, 7, 2, make_norm), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    layers: OrderedDict[str, nn.Module] = OrderedDict(stem=first)
    for number, (inputs, width) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], start=1):
        blocks = _Block(inputs, width, width // inputs, make_norm), _Block(width, width, 1, make_norm)
        layers[f"stage{number}"] = nn.Sequential(*blocks)
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), head=nn.Linear(512, outputs))
    return nn.Sequential(layers)
