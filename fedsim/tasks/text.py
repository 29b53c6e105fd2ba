"""Predicting text: the next character in a window, or a response to each prompt."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedsim.tasks import IGNORED, Statistics, SummedTask


class NextCharacter(SummedTask):
    main_metric = "accuracy"
    label_smoothing: float = 0.0

    def __init__(self, characters: list[str]) -> None:
        self.outputs = len(characters)
        self._characters = characters

    def misfit(self, outputs: Tensor, x: Tensor) -> str | None:
        wanted = (*x.shape, self.outputs)
        return None if outputs.shape == wanted else f"a score for each character at each position: shape {wanted}"

    def criterion(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return _losses(outputs, targets, self.label_smoothing).sum(dim=1) / (targets != IGNORED).sum(dim=1)

    def no_statistics(self) -> Statistics:
        return {"sums": torch.zeros(3, dtype=torch.float64)}

    def count(self, outputs: Tensor, targets: Tensor, statistics: Statistics) -> None:
        terms = (targets != IGNORED, outputs.argmax(dim=2) == targets, _losses(outputs, targets))
        statistics["sums"] += torch.stack([term.double().sum() for term in terms])

    def metrics_from(self, statistics: Statistics) -> dict[str, float]:
        tokens, hits, loss = statistics["sums"]
        if not tokens:
            return {}
        return {
            "accuracy": float(hits / tokens),
            "loss": float(loss / tokens),
            "perplexity": float((loss / tokens).exp()),
        }

    def predictions(self, outputs: Tensor) -> dict[str, Any]:
        """`outputs` holds the scores after each text's last character."""
        probability, number = outputs.double().softmax(dim=1).max(dim=1)
        return {"prediction": [self._characters[best] for best in number.tolist()], "p": probability.numpy()}


def _losses(outputs: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
    scores, answers = outputs.flatten(0, 1), targets.flatten()
    losses = cross_entropy(scores, answers, ignore_index=IGNORED, reduction="none", label_smoothing=smoothing)
    return losses.view(targets.shape)


ROUGES = ("rouge1", "rouge2", "rougeL")
# The library's own words are ASCII only, which would score most languages 0. Chinese and Japanese have no spaces.
_WORD = re.compile(
    r"[\u3040-\u30ff\u3400-\u9fff]|(?:(?![\u3040-\u30ff\u3400-\u9fff])[^\W_]|[\u0300-\u036f\u0900-\u0dff])+"
)


class _Words:
    def tokenize(self, text: str) -> list[str]:
        return _WORD.findall(text.lower())


class Generation(NextCharacter):
    """A response is scored token by token, and by ROUGE on what the model writes itself.

    `outputs` covers only the batch's longest response, so the targets are cut to it.
    """

    main_metric = "rouge1"

    def __init__(self) -> None:
        super().__init__([])

    def criterion(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return super().criterion(outputs, targets[:, : outputs.shape[1]])

    def no_statistics(self) -> Statistics:
        return super().no_statistics() | {"rouge": torch.zeros(1 + len(ROUGES), dtype=torch.float64)}

    def count(self, outputs: Tensor, targets: Tensor, statistics: Statistics) -> None:
        super().count(outputs, targets[:, : outputs.shape[1]], statistics)

    def count_texts(self, written: Sequence[str], references: Sequence[str], statistics: Statistics) -> None:
        from rouge_score.rouge_scorer import RougeScorer

        scorer = RougeScorer(ROUGES, tokenizer=_Words())
        for text, reference in zip(written, references, strict=True):
            scores = scorer.score(reference, text)
            statistics["rouge"] += torch.tensor([1, *(scores[name].fmeasure for name in ROUGES)], dtype=torch.float64)

    def metrics_from(self, statistics: Statistics) -> dict[str, float]:
        rows, *sums = statistics["rouge"].tolist()
        by_token = super().metrics_from(statistics)
        rouges = {name: total / rows for name, total in zip(ROUGES, sums, strict=True) if rows}
        return rouges | {"token_accuracy" if name == "accuracy" else name: value for name, value in by_token.items()}

    def predictions(self, outputs: Tensor) -> dict[str, Any]:
        raise NotImplementedError("a response is generated, not read from scores")
