"""What the sites' checks on test rows say about the global table."""

from dataclasses import dataclass, field

from fedsim import Weights
from fedsim.clients.explaining.tables import Array, normalise

LEVEL = 0.01
"""The chance that any column of pure noise is found to help."""
_LARGE_SHARE, _TIMES_TABLE = 0.1, 2


@dataclass(frozen=True)
class Mean:
    value: float
    error: float
    """Its standard error."""
    count: float

    @classmethod
    def of(cls, count: float, total: float, squares: float) -> "Mean | None":
        if count < 2:
            return None
        return cls(total / count, (max(squares - total**2 / count, 0) / (count - 1) / count) ** 0.5, count)

    def margin(self, tail: float = 0.025) -> float:
        from scipy.special import stdtrit

        return float(self.error * stdtrit(self.count - 1, 1 - tail))

    def is_positive(self, tail: float = 0.025) -> bool:
        return self.value > self.margin(tail)


@dataclass(frozen=True)
class Check:
    """The checks' results. The defaults stand for a table that no site could check."""

    shares: dict[int, float] = field(default_factory=dict)
    """Each shuffled column's share of the model's response."""
    harms: dict[int, Mean] = field(default_factory=dict)
    """How much the squared error rises when it is shuffled."""
    table_gain: Mean | None = None
    """Insertion minus deletion AUC of the table's maps, minus the same for a random ranking."""
    reasons_gain: Mean | None = None

    @classmethod
    def of(cls, columns: list[int], sums: Weights) -> "Check":
        shares = normalise(sums["shares"].numpy(), empty=0.0).tolist()
        harms = {column: Mean.of(*row) for column, row in zip(columns, sums["harms"].tolist(), strict=True)}
        table_gain, reasons_gain = (Mean.of(*row) for row in sums["gains"].tolist())
        known = {column: harm for column, harm in harms.items() if harm}
        return cls(dict(zip(columns, shares, strict=True)), known, table_gain, reasons_gain)

    def helping(self) -> list[int]:
        """The columns without which the model does worse on test rows, by one-sided t-tests with Bonferroni's rule."""
        return [column for column, harm in self.harms.items() if harm.is_positive(LEVEL / len(self.harms))]

    def understated(self, overall: Array) -> dict[int, float]:
        """The helping columns with a large share that a table more than halves, each with its share there."""
        stated = dict(zip(self.shares, normalise(overall[list(self.shares)], empty=0.0).tolist(), strict=True))
        return {
            column: stated[column]
            for column in sorted(self.helping(), key=lambda column: -self.shares[column])
            if self.shares[column] > max(_LARGE_SHARE, _TIMES_TABLE * stated[column])
        }

    def metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for name, gain in {"table_gain": self.table_gain, "reasons_gain": self.reasons_gain}.items():
            if gain:
                metrics |= {name: gain.value, f"{name}_margin": gain.margin()}
        return metrics
