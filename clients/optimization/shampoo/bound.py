"""The paper's rate. Its constant, and the settings that go with it, are our choices."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Constants:
    """The constants of a problem over a matrix, and of the noise in its gradients."""

    rows: int
    columns: int
    smoothness: float
    variance: float
    """The mean squared Frobenius norm of a gradient's noise."""
    gap: float
    """The first loss minus the lowest."""

    def bound(self, steps: int) -> float:
        """sqrt(m + n) C / K^(1/4), with C = (variance smoothness gap)^(1/4), for the mean nuclear norm."""
        return math.sqrt(self.rows + self.columns) * math.pow(self.variance * self.smoothness * self.gap / steps, 0.25)

    def tuned_for(self, steps: int) -> dict[str, float]:
        """Shampoo's arguments for a run of so many steps."""
        decay = max(1 - math.sqrt(self.smoothness * self.gap / (steps * self.variance)), 0)
        eps = self.variance / (self.rows + self.columns)
        lr = math.sqrt(eps * self.gap / (4 * self.smoothness * steps * self.variance))
        return {"lr": lr, "momentum": decay, "beta_2": decay, "eps": eps, "weight_decay": 0.0}
