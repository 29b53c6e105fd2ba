"""`predict --threshold`: a number, or a rule that chooses one from the run's curves.csv."""

import logging
import math
from contextlib import suppress

import torch

from fedsim.common.csv_text import Columns
from fedsim.common.errors import InputError, brief
from fedsim.data.preprocessor import Preprocessor
from fedsim.store.folder import CURVES
from fedsim.store.result import Run
from fedsim.tasks.columns import chosen_labels

logger = logging.getLogger("fedsim")

_TARGETS = "sensitivity", "specificity", "precision"
_ROUNDING = 1e-9
"""A probability and the threshold that was made from it may differ by this share."""


def resolve_threshold(run: Run, wanted: float | str) -> float:
    if run.preparation.positive is None:
        fix = "Train with data.positive, or leave it out." if run.preparation.classes else "Leave it out."
        raise InputError(f"threshold: {run.path} has no positive label for it to apply to. {fix}")
    name, _, text = str(wanted).replace(" ", "").rpartition("=")
    value = math.nan
    with suppress(ValueError):
        value = float(text)
    if wanted != "youden" and not (0 <= value <= 1 and name in ("", *_TARGETS)):
        raise InputError(
            f"threshold: it is {brief(wanted)}. Give a probability from 0 to 1, youden, or a target such as "
            "sensitivity=0.9, specificity=0.9 or precision=0.9."
        )
    return _from_curve(run, name, value) if name or wanted == "youden" else value


def _from_curve(run: Run, target: str, least: float) -> float:
    """Of the thresholds that meet the target, the one that is best on the other side. The curve's thresholds fall."""
    if not {"threshold", *_TARGETS} <= set((curve := run.table(CURVES)).columns):
        raise InputError(f"threshold: {run.path} has no {CURVES} to choose one from. Give a number, such as 0.3.")
    if target:
        if (met := curve[curve[target] >= least - _ROUNDING]).empty:
            best = f"{curve[target].max():.4g}"
            raise InputError(f"threshold: none in {run.path / CURVES} has {target} {least:g}. Ask for {best} or less.")
        merit = met["specificity" if target == "sensitivity" else "sensitivity"]
    else:
        merit = curve["sensitivity"] + curve["specificity"]
    row = curve.to_dict("index")[merit.idxmax()]
    message = "The threshold is %.6g. On the test rows it had sensitivity %.4f, specificity %.4f and precision %.4f."
    logger.info(message, row["threshold"], *(row[name] for name in _TARGETS))
    return float(row["threshold"])


def at_threshold(predicted: Columns, preparation: Preprocessor, threshold: float) -> Columns:
    """A row is positive from the threshold on. Below it, it has the likeliest of the other classes."""
    classes, positive = preparation.classes, preparation.positive
    if positive is None or not all(f"p_{label}" in predicted for label in classes):
        raise InputError("threshold: this model gives no probability for each class. Leave it out.")
    chances = [torch.as_tensor(predicted[f"p_{label}"], dtype=torch.float64) for label in classes]
    chances[positive] = torch.where(chances[positive] >= threshold * (1 - _ROUNDING), 2, -1).double()
    return predicted | {"prediction": chosen_labels(classes, torch.stack(chances).argmax(dim=0))}
