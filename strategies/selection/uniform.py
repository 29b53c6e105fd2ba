"""The default way to choose, by name."""

from fedsim import Strategy, Wrapper


class Uniform(Wrapper):
    """It leaves the choice to the strategy. Here `base` is the scenario's own, and so no option."""

    def __init__(self, base: Strategy) -> None:
        super().__init__(base)
