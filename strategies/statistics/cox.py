"""Cox's proportional hazards."""

from fedsim import Round
from fedsim.clients.statistics.regression import COX, PAIRS
from fedsim.strategies.statistics.base import Asking, Totals, require_events
from fedsim.strategies.statistics.coefficients import Fit
from fedsim.strategies.statistics.regression import Regression


class Cox(Regression):
    """Cox's proportional hazards model (Cox 1972), stratified by site, with Efron's treatment of ties.

    Each site sums over its own risk sets, and the server takes Newton steps on the totals.
    """

    def setup(self, round: Round) -> None:
        super().setup(round)
        self.require_time()

    def family_of(self, counts: Totals, round: Round) -> str:
        require_events(float(counts["label"][0]), "the event", round.floor)
        self.require_small_offset(counts)
        return COX

    def finish(self, fit: Fit, round: Round) -> Asking[None]:
        concordant, comparable = (yield from self.total(PAIRS, fit.instruction(), {"pairs": (2,)}))["pairs"]
        events = float(fit.counts["label"][0])
        if not round.floor.are_rare(fit.counts["rows"] - events):
            round.record(events=events)
        round.record(log_likelihood=fit.likelihood.value)
        if comparable:  # the evaluation gives `c_index` where there are test rows
            round.record(**{"train_c_index" if fit.counts["has_test_rows"] else "c_index": concordant / comparable})
        fit.description = f"of {self._preparation.label!r}" + ", stratified by site" * (len(round.clients) > 1)
