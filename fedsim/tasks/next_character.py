"""The next character at each place in a window of text."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedsim.tasks import IGNORED, Statistics, Task


class NextCharacter(Task):
    main_metric = "accuracy"

    def __init__(self, characters: list[str]) -> None:
        self.outputs = len(characters)
        self._characters = characters

    def misfit(self, outputs: Tensor, x: Tensor) -> str | None:
        wanted = (*x.shape, self.outputs)
        return None if outputs.shape == wanted else f"a score for each character at each place: shape {wanted}"

    def criterion(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return _losses(outputs, targets).sum(dim=1) / (targets != IGNORED).sum(dim=1)

    def no_statistics(self) -> Statistics:
        return {"sums": torch.zeros(3, dtype=torch.float64)}

    def count(self, outputs: Tensor, targets: Tensor, statistics: Statistics) -> None:
        terms = (targets != IGNORED, outputs.argmax(dim=2) == targets, _losses(outputs, targets))
        statistics["sums"] += torch.stack([term.double().sum() for term in terms])

    def metrics_from(self, statistics: Statistics) -> dict[str, float]:
        places, hits, loss = statistics["sums"]
        if not places:
            return {}
        return {
            "accuracy": float(hits / places),
            "loss": float(loss / places),
            "perplexity": float((loss / places).exp()),
        }

    def predictions(self, outputs: Tensor) -> dict[str, Any]:
        """`outputs` holds the scores after each text's last character."""
        probability, number = outputs.double().softmax(dim=1).max(dim=1)
        return {"prediction": [self._characters[best] for best in number.tolist()], "p": probability.numpy()}


def _losses(outputs: Tensor, targets: Tensor) -> Tensor:
    losses = cross_entropy(outputs.flatten(0, 1), targets.flatten(), ignore_index=IGNORED, reduction="none")
    return losses.view(targets.shape)
