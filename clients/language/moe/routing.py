"""Forcing and disabling the experts of a mixture-of-experts model of transformers 5."""

import re
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedsim.clients.language.causal import Causal, Layout

Subset = tuple[int, ...]
Route = Mapping[tuple[int, int], Subset]
"""By (layer, position), the experts that must be used there. Everywhere else the router chooses."""
Disabled = Mapping[int, Collection[int]]
"""By layer, the experts that are never used."""


@dataclass(frozen=True)
class Routers:
    names: dict[int, str]
    """By the number of its block, each router's path in the network."""
    experts: int
    k: int

    @classmethod
    def of(cls, network: nn.Module) -> "Routers":
        names, shapes = {}, set()
        for name, module in network.named_modules():
            weight, numbers = getattr(module, "weight", None), re.findall(r"\.(\d+)\.", name)
            if type(module).__name__.endswith("Router") and hasattr(module, "top_k") and weight is not None and numbers:
                names[int(numbers[0])] = name
                shapes.add((len(weight), module.top_k))
        if len(shapes) != 1:
            raise ValueError(
                f"{type(network).__name__} has no top-k routers of one size. "
                "Name a mixture of experts, such as Mixtral, OLMoE, Qwen-MoE or DeepSeek-V2"
            )
        return cls(names, *shapes.pop())


@dataclass(frozen=True)
class Mixture:
    """A causal mixture-of-experts model whose routers can be forced or masked.

    Create one with `Mixture.of`. No method changes a weight or leaves a hook behind.

    Args:
        causal: The model.
        routers: Its routers' names, its number of experts, and k, the number that a token uses.
        ends: The tokens at which a reply stops.
        disabled: The experts that are never used, by layer.

    Raises:
        ValueError: If a disabled expert does not exist, or a layer would keep fewer than k.
    """

    causal: Causal
    routers: Routers
    ends: Collection[int] = ()
    """The tokens at which a reply stops."""
    disabled: Disabled = field(default_factory=dict)

    def __post_init__(self) -> None:
        for layer, experts in self.disabled.items():
            if layer not in self.routers.names or not set(experts) <= set(range(self.routers.experts)):
                raise ValueError(f"layer {layer} has no experts {sorted(experts)} to disable")
            if len(self.remaining(layer)) < self.routers.k:
                raise ValueError(f"layer {layer} must keep at least {self.routers.k} experts")

    @classmethod
    def of(cls, network: Any, disabled: Disabled | None = None) -> "Mixture":
        """Wrap a mixture-of-experts model from transformers 5.

        Args:
            network: The model, such as a Mixtral, OLMoE, Qwen-MoE or DeepSeek-V2.
            disabled: The experts that are never used, by layer.

        Raises:
            ValueError: If the model has no top-k routers of one size.
        """
        ends = network.generation_config.eos_token_id
        ends = ends if isinstance(ends, list) else [] if ends is None else [ends]
        return cls(Causal(network), Routers.of(network), ends, disabled or {})

    @property
    def layers(self) -> list[int]:
        """The indices of the layers that have a router."""
        return sorted(self.routers.names)

    def remaining(self, layer: int) -> list[int]:
        """The experts of a layer that are not disabled."""
        return [expert for expert in range(self.routers.experts) if expert not in self.disabled.get(layer, ())]

    def along(self, routes: Sequence[Route]) -> Causal:
        """The model with forced routes.

        Args:
            routes: One route for each sequence that you will pass to the result. A route maps (layer, position) to the
                k experts to use there. Elsewhere the router chooses.
        """
        tables = self._tables(routes)

        @contextmanager
        def around(layout: Layout) -> Iterator[None]:
            allowed = {}
            for layer, table in tables.items():
                # The table's last position is free: it serves padding (-1), and all that follows the route.
                positions = layout.positions.cpu().clamp(max=table.shape[1] - 1)
                allowed[layer] = table[layout.rows[:, None], positions].flatten(0, 1)
            with self.causal.around(layout), self._restricted(allowed):
                yield

        return replace(self.causal, around=around)

    @contextmanager
    def defended(self) -> Iterator[None]:
        """Mask the disabled experts within a `with` block, for any use of the network by this thread."""
        with self._restricted({layer: table[0] for layer, table in self._tables([{}]).items()}):
            yield

    def _tables(self, routes: Sequence[Route]) -> dict[int, Tensor]:
        """For each layer that needs one, (rows, positions, experts): whether an expert may be chosen."""
        forced: dict[int, list[tuple[int, ...]]] = {layer: [] for layer in self.disabled}
        for row, route in enumerate(routes):
            for (layer, position), subset in route.items():
                forced.setdefault(layer, []).append((row, position, *subset))
        tables = {}
        for layer, entries in forced.items():
            remaining = self.remaining(layer)
            for position, subset in {(entry[1], entry[2:]) for entry in entries}:
                is_sound = len(subset) == self.routers.k == len(set(subset).intersection(remaining))
                if not is_sound or position < 0 or layer not in self.routers.names:
                    raise ValueError(
                        f"layer {layer}, position {position} cannot take {subset}: "
                        f"force {self.routers.k} different experts of {remaining}, in one of the layers {self.layers}"
                    )
            indices = torch.tensor(entries, dtype=torch.int64).view(-1, 2 + self.routers.k)
            width = 2 + max((entry[1] for entry in entries), default=-1)
            table = tables[layer] = torch.zeros(len(routes), width, self.routers.experts, dtype=torch.bool)
            table[..., remaining] = True
            table[indices[:, 0], indices[:, 1]] = False
            table[indices[:, :1], indices[:, 1:2], indices[:, 2:]] = True
        return tables

    @contextmanager
    def _restricted(self, allowed: Mapping[int, Tensor]) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer, mask in allowed.items():
                router, masking = self.causal.network.get_submodule(self.routers.names[layer]), _Masking(mask)
                hooks.enter_context(router.register_forward_pre_hook(masking.start))
                hooks.enter_context(router.register_forward_hook(masking.finish, always_call=True))
            yield


class _Masking(TorchFunctionMode):
    """Puts minus infinity into a router's logits as it computes them.

    A router returns its choice and its weights along with the logits, so editing its output would be too late. This
    way each family's own code picks and weighs the experts.
    """

    def __init__(self, allowed: Tensor) -> None:
        super().__init__()
        self._allowed, self._thread, self._entered = allowed, threading.get_ident(), ExitStack()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.nn.functional.linear:
            return result.masked_fill(~self._allowed.to(result.device), -torch.inf)
        return result

    def start(self, router: nn.Module, inputs: object) -> None:
        if threading.get_ident() == self._thread:  # threads share a network
            self._entered.enter_context(self)

    def finish(self, router: nn.Module, inputs: object, outputs: tuple[Tensor, ...] | None) -> None:
        if threading.get_ident() != self._thread:
            return
        self._entered.close()
        if outputs is None:  # the router raised
            return
        chosen = next((part.cpu() for part in outputs if not part.is_floating_point()), None)
        if chosen is None or not self._allowed.expand(len(chosen), -1).gather(1, chosen).all():
            raise ValueError(f"{type(router).__name__} does not choose by its logits alone, so it cannot be forced")


def throughout(subsets: Mapping[int, Subset], length: int) -> Route:
    """One subset for each of some layers, at every position of a prompt."""
    return {(layer, position): subset for layer, subset in subsets.items() for position in range(length)}
