"""AdamW-style Shampoo, after Li, Dong and Lin 2026 (arXiv:2601.07326). The step is our reading of the abstract."""

import math
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

Side = Annotated[
    Literal["both", "left", "right"] | Annotated[float, Field(ge=0, le=0.5)],
    Field(description="Which sides to precondition, or the left exponent: `both` is 0.25, `left` 0.5 and `right` 0."),
]
_LEFT_EXPONENTS = {"both": 0.25, "left": 0.5, "right": 0.0}
_RANGES = {
    **dict.fromkeys(("lr", "weight_decay", "eps"), (0, math.inf)),
    **dict.fromkeys(("momentum", "beta_2"), (0, 1.0)),
    **dict.fromkeys(("interval", "max_side"), (1, math.inf)),
}


class Shampoo(torch.optim.Optimizer):
    """AdamW-style Shampoo, as a torch optimiser (after Li, Dong and Lin 2026, arXiv:2601.07326).

    For a matrix X with gradient G, and exponents a + b = 1/2, a step is:

        M <- momentum M + (1 - momentum) G
        L <- beta_2 L + (1 - beta_2) G G'        R <- beta_2 R + (1 - beta_2) G' G
        X <- (1 - lr weight_decay) X - lr (L + eps I)^-a M (R + eps I)^-b

    The state starts at zero and has no bias correction. It is float64, because L or R is singular at first, and its
    root would magnify the rounding errors of float32.

    Args:
        params: The parameters or parameter groups. A vector is one row, and a kernel has one row per output channel.
        lr: The learning rate. Good values are about ten times AdamW's.

    Examples:
        >>> import torch
        >>> from fedsim.clients.optimization.shampoo import Shampoo
        >>> matrix = torch.eye(2, requires_grad=True)
        >>> optimizer = Shampoo([matrix], lr=0.1, momentum=0, beta_2=0)
        >>> matrix.square().sum().backward()
        >>> optimizer.step()
        >>> [round(value, 3) for value in matrix.diagonal().tolist()]
        [0.9, 0.9]
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.01,
        weight_decay: Annotated[float, Field(ge=0, description="Decoupled weight decay, as in AdamW.")] = 0.0,
        side: Side = "both",
        momentum: Annotated[float, Field(ge=0, lt=1, description="The decay of the mean gradient.")] = 0.9,
        beta_2: Annotated[float, Field(ge=0, lt=1, description="The decay of the preconditioners.")] = 0.9,
        eps: Annotated[float, Field(ge=0, description="What is added to the preconditioners' eigenvalues.")] = 1e-12,
        interval: Annotated[int, Field(ge=1, description="Steps between two computations of their eigenvectors.")] = 1,
        max_side: Annotated[
            int, Field(ge=1, description="The longest side of a matrix that is preconditioned.")
        ] = 1024,
    ) -> None:
        settings = {"lr": lr, "weight_decay": weight_decay, "side": side, "momentum": momentum, "beta_2": beta_2}
        super().__init__(params, settings | {"eps": eps, "interval": interval, "max_side": max_side})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of parameters, after checking its options."""
        group = self.defaults | param_group
        exponent = _LEFT_EXPONENTS.get(group["side"], group["side"])
        if isinstance(exponent, str) or not 0 <= exponent <= 0.5:
            raise ValueError(f"side is {exponent!r}. Make it both, left, right, or from 0 to 0.5")
        for name, (least, limit) in _RANGES.items():
            if not least <= group[name] < limit:
                raise ValueError(f"{name} is {group[name]!r}. Make it at least {least}, and below {limit}")
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, and return the loss from `closure` if one is given."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for tensor in group["params"]:
                if tensor.grad is None or not tensor.numel():
                    continue
                if tensor.is_complex():
                    raise TypeError("Shampoo takes real parameters only")
                direction = _direction(as_matrix(tensor.grad.to_dense()).double(), self.state[tensor], group)
                tensor.mul_(1 - group["lr"] * group["weight_decay"])
                tensor.sub_((group["lr"] * direction).reshape(tensor.shape).to(tensor.dtype))
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the state in float64. torch's own method would round it to each parameter's precision."""
        super().load_state_dict(state_dict)
        numbers = (number for group in state_dict["param_groups"] for number in group["params"])
        tensors = (tensor for group in self.param_groups for tensor in group["params"])
        for number, tensor in zip(numbers, tensors, strict=True):
            for name, value in state_dict["state"].get(number, {}).items():
                self.state[tensor][name] = value.to(tensor.device, copy=True) if isinstance(value, Tensor) else value


def as_matrix(tensor: Tensor) -> Tensor:
    """A vector is one row, and a convolution's kernel has a row for each output channel."""
    return tensor.reshape(len(tensor) if tensor.ndim > 1 else 1, -1)


def left_exponent(rows: int, columns: int, side: str | float, max_side: int) -> float:
    """The exponent of the left side. For a vector, or if a side is too long, the shorter side gets all of it."""
    if rows == 1 or max(rows, columns) > max_side:
        return 0.5 if rows <= columns else 0.0
    return _LEFT_EXPONENTS[side] if isinstance(side, str) else side


def _direction(gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
    state["step"] = state.get("step", 0) + 1
    state["mean"] = direction = torch.lerp(gradient, state.get("mean", torch.zeros_like(gradient)), group["momentum"])
    left = left_exponent(len(gradient), gradient.shape[1], group["side"], group["max_side"])
    # The right side is the left side of the transpose, and two transposes end where they began.
    for name, exponent in (("left", left), ("right", 0.5 - left)):
        if exponent:
            blocks = list(direction.split(size := group["max_side"]))
            for number, own in enumerate(gradient.split(size)):
                values, vectors = _spectrum(own, state, f"{name} {number}", group)
                values = values.clamp(min=0) + group["eps"]
                scales = torch.where(values == 0, 0, values**-exponent)
                blocks[number] = vectors @ (scales[:, None] * (vectors.mT @ blocks[number]))
            direction = torch.cat(blocks)
        gradient, direction = gradient.mT, direction.mT
    return direction


def _spectrum(gradient: Tensor, state: dict[str, Any], key: str, group: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Update one preconditioner with a gradient, and return its eigenvalues and eigenvectors."""
    if key not in state:
        state[key] = gradient.new_zeros(len(gradient), len(gradient))
    decay, interval = group["beta_2"], group["interval"]
    moment = state[key].addmm_(gradient, gradient.mT, beta=decay, alpha=1 - decay)
    if (state["step"] - 1) % interval and f"{key} values" in state:
        # Only the vectors may be old. An old value of 0 would magnify a gradient in a new direction without bound.
        vectors = state[f"{key} vectors"]
        values = torch.lerp((vectors.mT @ gradient).square().sum(dim=1), state[f"{key} values"], decay)
    elif moment.isfinite().all():
        values, vectors = torch.linalg.eigh(moment)
    else:  # eigh would raise, where other optimisers pass the NaN on
        values, vectors = moment.diagonal(), torch.full_like(moment, math.nan)
    if interval > 1:
        # One layout, so that a state that was saved and loaded rounds alike.
        vectors = state[f"{key} vectors"] = vectors.contiguous()
        state[f"{key} values"] = values
    return values, vectors
