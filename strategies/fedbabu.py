"""FedBABU: Oh et al. 2022 (arXiv:2106.06042)."""

from collections.abc import Mapping
from typing import Any

from fedsim import Model
from fedsim.clients.layers import weights_of
from fedsim.strategies.fedper import SharedLayers
from fedsim.strategies.finetune import Epochs, FineTune
from fedsim.toolkit.options import Depending


class FedBABU(FineTune, SharedLayers):
    """FedBABU (Oh et al. 2022): FedAvg on the body, under a last layer that keeps its random start and is never sent.

    Before each evaluation, every client fine-tunes the whole model for `epochs`. We weight the mean by examples.
    """

    client = "fedbabu"

    def __init__(self, epochs: Epochs = 5) -> None:
        super().__init__(epochs)

    def defaults(self) -> dict[str, Any]:
        def zero_head(stated: Mapping[str, Any]) -> bool | None:
            """On a table, mlp's head would start at zero."""
            usual = "lstm" if stated.get("data.task") == "next-character" else "mlp"
            return False if (stated.get("model.name") or usual) == "mlp" else None

        return {"model.zero_head": Depending(zero_head)}

    def choose_personal(self, model: Model) -> list[str]:
        if len(model.layers) < 2:
            raise ValueError("FedBABU trains only the body, and this model has one layer. Use mlp or cnn")
        head, start = weights_of(model, model.layers[-1:]), model.initial_weights()
        if any(start[name].ndim > 1 and not start[name].any() for name in head):
            raise ValueError(
                "the last layer stays fixed and starts at zero, so the body would get no gradient. Start it at random, "
                "as model.zero_head: false does"
            )
        return head
