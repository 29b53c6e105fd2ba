"""FedIT as one function, for people who hold every site's arrays."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from numbers import Integral
from typing import Any, Literal, get_args

import numpy as np

from fedsim.clients.independence.moments import Basis, correlation, permutation_p, site_moments
from fedsim.clients.independence.sample import (
    FEWEST_FOR_A_TREND,
    FEWEST_ROWS,
    Floats,
    Prepared,
    Sample,
    prepare,
    reason,
    site_key,
)
from fedsim.clients.independence.trends import count_trends, site_trends, trend_names
from fedsim.strategies.fedit.arrays import column_names, described, read_sites
from fedsim.strategies.fedit.combination import combined
from fedsim.strategies.fedit.effect import effects, strongest
from fedsim.strategies.fedit.weighting import MOST_SITES_FOR_M, SELECTING, Variant, choose_weights, too_many_for_m

NanPolicy = Literal["raise", "omit"]


@dataclass(frozen=True)
class IndependenceResult:
    """The result of `independence_test`. It unpacks as `statistic, pvalue`.

    Attributes:
        statistic: The test statistic. It does not measure the strength of the dependence.
        pvalue: The one-sided permutation p-value.
        null_distribution: The statistic of each permutation.
        weights: The weight of each site that took part, by name.
        left_out: The reason why each other site was left out, by name.
        missing_rows: How many rows were left out for a missing value.
        effect: Spearman's correlation within sites, for the strongest trend. Only the variant `combined` has one.
        effect_interval: The 95% interval of `effect`.
        effect_of: That trend's columns and categories, such as "x and y = yes".
    """

    statistic: float
    pvalue: float
    null_distribution: Floats = field(repr=False)
    weights: dict[str, float]
    left_out: dict[str, str]
    missing_rows: int
    effect: float | None = None
    effect_interval: tuple[float, float] | None = None
    effect_of: str | None = None

    def __iter__(self) -> Iterator[float]:
        return iter((self.statistic, self.pvalue))


def independence_test(
    sites: Iterable[Sequence[Any]] | Mapping[Any, Sequence[Any]],
    *,
    variant: Variant = "combined",
    permutations: int = 999,
    selection: float = 0.2,
    basis: Basis = "sine",
    nan_policy: NanPolicy = "raise",
    seed: int = 0,
) -> IndependenceResult:
    """Test whether x and y are independent within every site, with FedIT, on arrays that you hold.

    The p-value equals that of a run with the same rows, options, seed and site names. A site that is too small, or has
    a constant column, is left out with a warning.

    Args:
        sites: `(x, y)` or `(x, y, given)` for each site, as a dict by name or as a list. Each is an array, list, Series
            or DataFrame with a row for each case. Text and pandas categoricals count as categories. The sites of a list
            are named "0", "1" and so on.
        variant: `combined`, which adds trends and an effect size, or the paper's `S`, `M` or `ML`.
        permutations: How many times each site's rows are shuffled.
        selection: The share of each site's rows on which `M` and `ML` choose the sites' weights.
        basis: The features of the ranks. `cosine` detects fast oscillations, and has less power otherwise.
        nan_policy: `raise` to refuse missing values, or `omit` to leave their rows out.
        seed: The seed of the shuffles.

    Returns:
        The statistic, the p-value and the effect size.

    Raises:
        ValueError: If the input is malformed, or no site remains.

    Examples:
        >>> import numpy as np
        >>> from fedsim.strategies.fedit import independence_test
        >>> x = np.arange(30.0)
        >>> result = independence_test({"north": (x, x), "south": (x, -x)}, permutations=99)
        >>> result.pvalue, round(abs(result.effect), 2)  # opposite trends: dependent, with no shared direction
        (0.01, 0.0)
    """
    named = list(sites.items() if isinstance(sites, Mapping) else enumerate(sites))
    _check_options(variant, permutations, selection, basis, nan_policy, seed)
    if not named or len({str(name).casefold() for name, _ in named}) < len(named):
        raise ValueError("give at least one site, and names that differ in more than letter case.")
    if variant == "M" and len(named) > MOST_SITES_FOR_M:
        raise ValueError(too_many_for_m(len(named)))

    read, categories = read_sites({str(name): arrays for name, arrays in named})
    fewest = FEWEST_FOR_A_TREND if variant == "combined" else FEWEST_ROWS
    prepared: dict[str, Prepared] = {}
    left_out = {}
    for name, (x, y, given) in read.items():
        site = prepared[name] = prepare(x, y, given, selection if variant in SELECTING else 0, name, fewest=fewest)
        if site.missing and nan_policy == "raise":
            raise ValueError(
                f"site {name}: {site.missing:,} of its rows hold NaN or another missing value. "
                "Pass nan_policy='omit' to leave them out."
            )
        if not site.tested:
            left_out[name] = reason(site.standing, [*column_names("x", x), *column_names("y", y)], fewest)
    _tell_of(left_out, len(prepared))

    tested = {name: site.tested for name, site in prepared.items() if site.tested}
    keys, weights = {name: site_key(int(seed), name) for name in tested}, dict.fromkeys(tested, 1.0)
    if selecting := [site_moments(s.selecting, 0, basis, keys[n]) for n, s in prepared.items() if s.selecting]:
        weights = dict(zip(weights, choose_weights(variant, np.array(selecting)).tolist(), strict=True))
    trends = _summed_trends(tested, permutations, keys) if variant == "combined" else None
    moments = (
        weights[n] * site_moments(rows, permutations, basis, keys[n]) for n, rows in tested.items() if weights[n]
    )
    t, missing = correlation(reduce(np.add, moments)), sum(site.missing for site in prepared.values())
    statistics = combined(t, trends) if variant == "combined" else t
    result = IndependenceResult(
        float(statistics[0]), permutation_p(statistics), statistics[1:], weights, left_out, missing
    )
    if trends is None:
        return result
    like = next(iter(tested.values()))
    names = trend_names(described("x", like.x, categories), described("y", like.y, categories))
    effect = strongest(effects(trends), names)
    return replace(result, effect=effect.estimate, effect_interval=(effect.low, effect.high), effect_of=effect.of)


def _summed_trends(sites: dict[str, Sample], permutations: int, keys: dict[str, int]) -> Floats | None:
    """The sum of the sites' trends, or None if the columns and categories make too many trends."""
    (first, like), *others = sites.items()
    for name, rows in others:
        if (rows.x.categories, rows.y.categories) != (like.x.categories, like.y.categories):
            raise ValueError(
                f"sites {first} and {name} differ in their number of columns, or in which hold categories, so their "
                "trends cannot be added up. Give them the same columns, or pass variant='S'."
            )
    if not count_trends(like.x.categories, like.y.categories):
        return None
    return reduce(np.add, (site_trends(rows, permutations, keys[name]) for name, rows in sites.items()))


def _check_options(variant: str, permutations: Any, selection: float, basis: str, nan_policy: str, seed: Any) -> None:
    choices = ("variant", variant, Variant), ("basis", basis, Basis), ("nan_policy", nan_policy, NanPolicy)
    for name, value, kind in choices:
        if value not in get_args(kind):
            raise ValueError(f"{name} is {value!r}. Make it one of {', '.join(map(repr, get_args(kind)))}.")
    for name, number, least in ("permutations", permutations, 1), ("seed", seed, 0):
        if not isinstance(number, Integral) or int(number) < least:
            raise ValueError(f"{name} is {number!r}. Make it a whole number, {least} or more.")
    if not 0 < selection < 1:
        raise ValueError(f"selection is {selection!r}. Make it a share between 0 and 1, such as 0.2.")


def _tell_of(left_out: dict[str, str], sites: int) -> None:
    reasons = " ".join(f"Site {name} is left out: {why}." for name, why in list(left_out.items())[:10])
    if len(left_out) == sites:
        raise ValueError(f"no site remains. {reasons}")
    if left_out:
        warnings.warn(reasons, stacklevel=3)
