"""The calibration plot. Like `charts`, it needs only numpy until it is drawn."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedsim.report.charts import colour
from fedsim.report.wording import one_line

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def draw(axes: "Axes", bins: Mapping[str, NDArray[Any]], what: str) -> None:
    """`bins` has the columns of calibration.csv."""
    predicted, observed = bins["predicted"], bins["observed"]
    low, high = bins.get("low", observed), bins.get("high", observed)
    ends = min(predicted.min(), low.min()), max(predicted.max(), high.max())
    axes.plot(ends, ends, color="#8c959f", linewidth=0.8)
    reaches = np.abs([observed - low, high - observed])
    axes.errorbar(predicted, observed, reaches, color=colour(0), marker="o", ms=3.5, lw=1, elinewidth=0.7)
    axes.set(xlabel=one_line(f"predicted {what}", 48), ylabel="observed share" if "low" in bins else "observed mean")
    axes.grid()
