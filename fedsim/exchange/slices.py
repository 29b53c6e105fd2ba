"""A smaller model as the leading corner of each of a larger one's tensors."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from fedsim.parts import Weights, own

Shapes = Mapping[str, Sequence[int]]


def corner(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A view, so that it can be written into."""
    return tensor[tuple(map(slice, shape))]


def sliced(weights: Weights, shapes: Shapes) -> Weights:
    return {name: own(corner(weights[name], shape)) for name, shape in shapes.items()}


def padded(corners: Weights, like: Weights) -> Weights:
    whole = {name: tensor.new_zeros(like[name].shape) for name, tensor in corners.items()}
    for name, tensor in corners.items():
        corner(whole[name], tensor.shape).copy_(tensor)
    return whole
