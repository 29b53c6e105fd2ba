"""The default selection, under a name that a scenario can give."""

from fedsim import Strategy, Wrapper


class Uniform(Wrapper):
    """Leaves the choice of clients to the strategy. `base` is the scenario's strategy, so it is not an option."""

    def __init__(self, base: Strategy) -> None:
        super().__init__(base)
