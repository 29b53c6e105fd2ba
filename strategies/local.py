"""No federation: what each client reaches on its own rows."""

from fedsim import Strategy, Updates


class Local(Strategy):
    """A baseline without federation: each client in the cohort trains its own model, and sends nothing."""

    client = "local"
    personalised = True
    has_global_model = False

    def aggregate(self, updates: Updates) -> None:
        return None
