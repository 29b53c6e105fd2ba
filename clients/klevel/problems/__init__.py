"""The problems that come with fedsim."""

from fedsim.toolkit.options import Entry

PROBLEMS = {
    "weighting": Entry(f"{__name__}.weighting:Weighting", "How much each site's labelled rows help"),
    "quadratic": Entry(f"{__name__}.quadratic:Quadratic", "A chain of quadratics with a known optimum"),
    "maml": Entry(f"{__name__}.maml:Maml", "A start from which each node adapts in a few steps"),
    "portfolio": Entry(f"{__name__}.portfolio:Portfolio", "Mean return against its standard deviation"),
}
