"""No federation: what each client reaches on its own rows."""

from fedsim import Strategy, Updates


class Local(Strategy):
    """Each client trains its own copy of the starting weights whenever it is in the cohort. Nothing travels."""

    client = "local"
    personalised = True
    has_global_model = False

    def aggregate(self, updates: Updates) -> None:
        return None
