"""A scikit-learn estimator as a module whose weights are the arrays that it learns."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.common.errors import SettingError
from fedsim.common.parts import Weights


class Estimator(nn.Module):
    """A scikit-learn estimator as a torch module, whose parameters are the arrays that it learns.

    The estimator is fitted once to random rows, which gives those arrays their shapes.

    Args:
        estimator: A classifier or regressor that has `partial_fit`.
        inputs: The number of features.
        classes: The number of classes, or 0 for a regression.

    Raises:
        SettingError: If the estimator is of the wrong kind for the task.
    """

    def __init__(self, estimator: Any, inputs: int, classes: int) -> None:
        super().__init__()
        from sklearn.base import is_classifier, is_regressor

        if not (is_classifier if classes else is_regressor)(estimator):
            kind = "classifier" if classes else "regressor"
            raise SettingError(
                "model", f"the task needs a {kind}, and {type(estimator).__name__} is not one. Name one."
            )
        self._classes = classes
        self._primed = estimator
        x, y = np.random.rand(2 * max(classes, 1), inputs), np.arange(2 * max(classes, 1)) // 2
        estimator.partial_fit(x, y, **({"classes": np.arange(classes)} if classes else {}))
        vars(estimator).pop("_optimizer", None)  # an MLP's momentum from the random rows
        for name, array in _learned(estimator):
            start = torch.tensor(array, dtype=torch.float64)
            self.register_parameter(name, nn.Parameter(start * (name not in ("coef_", "intercept_"))))

    def fitted(self, weights: Weights | None = None) -> Any:
        """Return a scikit-learn estimator with these weights, or by default with the module's own."""
        estimator = copy.deepcopy(self._primed)
        for name, tensor in (weights or {name: getattr(self, name) for name, _ in _learned(estimator)}).items():
            attribute, _, index = name.rpartition("_")
            array = tensor.detach().double().numpy().copy()
            if index:
                getattr(estimator, f"{attribute}_")[int(index)] = array
            else:
                setattr(estimator, name, array if array.ndim else float(array))
        return estimator

    def forward(self, x: Tensor) -> Tensor:
        """A regressor's predictions, or a classifier's log-probabilities or margins."""
        estimator, rows = self.fitted(), x.flatten(1).double().numpy()
        if not self._classes:
            scores = estimator.predict(rows)
        elif hasattr(estimator, "predict_proba"):
            scores = np.log(estimator.predict_proba(rows).clip(min=1e-300))
        else:
            margins = estimator.decision_function(rows)
            scores = margins if margins.ndim == 2 else np.stack([np.zeros_like(margins), margins], axis=1)
        return torch.from_numpy(scores).to(x.dtype)

    def fit(self, weights: Weights, batches: Iterable[tuple[Tensor, Tensor]], seed: int) -> Weights:
        """Train from some weights by calling `partial_fit` on each batch.

        Args:
            weights: The weights to start from.
            batches: Pairs of inputs and labels.
            seed: The estimator's random state.

        Returns:
            The new weights.
        """
        estimator = self.fitted(weights)
        if hasattr(estimator, "random_state"):
            estimator.random_state = np.random.RandomState(seed)
        for x, y in batches:
            estimator.partial_fit(x.flatten(1).double().numpy(), y.numpy())
        return {name: torch.tensor(array, dtype=weights[name].dtype) for name, array in _learned(estimator)}


def _learned(estimator: Any) -> Iterator[tuple[str, Any]]:
    """An estimator's learned float arrays, and `t_`, the count of steps that sets a linear model's learning rate."""

    def is_float_array(value: object) -> bool:
        return isinstance(value, np.ndarray) and value.dtype.kind == "f"

    for name, value in sorted(vars(estimator).items()):
        if name.startswith("_") or not name.endswith("_") or name == "classes_":
            continue
        if is_float_array(value) or name == "t_":
            yield name, value
        elif isinstance(value, list) and all(map(is_float_array, value)):
            yield from ((f"{name}{index}", array) for index, array in enumerate(value))
