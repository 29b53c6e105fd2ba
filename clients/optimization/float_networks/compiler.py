"""Compiling a table into a network, and checking the network on that table."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.clients.optimization.float_networks.activations import Activation, construction_of
from fedsim.clients.optimization.float_networks.network import check_size, concatenate
from fedsim.clients.optimization.float_networks.point import Block, Point
from fedsim.clients.optimization.float_networks.targets import Floats, RowError, Targets

_ROWS_AT_ONCE = 1024


def compile_network(
    inputs: Any, values: Any, gradients: Any, upstream: Any = 1.0, activation: Activation = "relu"
) -> nn.Sequential:
    """Build a network whose values and autograd gradients are exactly those of a table, in float32.

    Args:
        inputs: The inputs, with shape (rows,) or (rows, d). Rows may share an input if their `upstream` differs.
        values: The output for each row.
        gradients: The gradient that autograd must return for each input.
        upstream: The loss's derivative at each value, or one for all rows. See `upstream_of`.
        activation: `relu`, `elu`, `gelu`, `swish`, `sigmoid` or `tanh`.

    Returns:
        Linear layers and activations, already checked on every row.

    Raises:
        ValueError: If a row cannot be matched, or the network would be too large.

    Examples:
        >>> import torch
        >>> from fedsim.clients.optimization.float_networks import compile_network
        >>> x = torch.tensor([[1.0]], requires_grad=True)
        >>> y = compile_network([1.0], values=[7.0], gradients=[-2.0])(x)
        >>> y.item(), torch.autograd.grad(y, x)[0].item()
        (7.0, -2.0)
    """
    return concatenate(compile_blocks(Targets.of(inputs, values, gradients, upstream), activation), activation)


def compile_blocks(targets: Targets, activation: Activation) -> list[Block]:
    """A network for each distinct input."""
    points, size = targets.by_point(), targets.inputs.shape[1]
    check_size([size, 3 * size * len(points), (1 + size) * len(points)])
    blocks = [construction_of(activation).block(Point.of(targets, rows)) for rows in points]
    values, gradients = answers(concatenate(blocks, activation), targets)
    for row in np.flatnonzero((values != targets.values) | (gradients != targets.gradients).any(axis=1)).tolist():
        if (torch.tensor(2.0**-126) / 2).item() == 0:
            raise ValueError("subnormal numbers are flushed to zero. Call torch.set_flush_denormal(False).")
        found = f"{values[row]} with the gradient {gradients[row].tolist()}"
        raise RowError(row, "value", f"came out as {found}, which is not exact. Rescale or remove the row.")
    return blocks


def differentiate(network: Callable[[Tensor], Tensor], inputs: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs for (rows, d) inputs, and autograd's gradient of each row's loss with respect to its input."""
    with torch.enable_grad(), torch.autocast(inputs.device.type, enabled=False):
        outputs = network(x := inputs.detach().requires_grad_())[:, 0]
        return outputs.detach(), torch.autograd.grad(outputs, x, upstream)[0]


def answers(network: nn.Sequential, targets: Targets) -> tuple[Floats, Floats]:
    """`differentiate` on a table, in the network's precision, and then rounded to float32."""
    inputs, upstream = (
        torch.from_numpy(each).to(next(network.parameters())) for each in (targets.inputs, targets.upstream)
    )
    parts = [
        differentiate(network, *part)
        for part in zip(inputs.split(_ROWS_AT_ONCE), upstream.split(_ROWS_AT_ONCE), strict=True)
    ]
    values, gradients = (torch.cat(pieces).float().numpy() for pieces in zip(*parts, strict=True))
    return values, gradients


def upstream_of(loss: Callable[[Tensor], Tensor], values: Any) -> Tensor:
    """The derivative of a loss at some values, rounded as autograd rounds it, for `compile_network`.

    Args:
        loss: An elementwise function of the network's outputs.
        values: The outputs.

    Examples:
        >>> from fedsim.clients.optimization.float_networks import upstream_of
        >>> upstream_of(lambda y: y**2, [1.0, 3.0]).tolist()
        [2.0, 6.0]
    """
    outputs = torch.as_tensor(values, dtype=torch.float32).detach().requires_grad_()
    with torch.enable_grad():
        return torch.autograd.grad(loss(outputs).sum(), outputs)[0]
