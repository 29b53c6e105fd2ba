"""The report's list of what a run releases despite its privacy options."""

from collections.abc import Iterator, Sequence

from fedsim.common.exhibits import Exhibit, Note
from fedsim.core.round import Round
from fedsim.core.spec import TELLING_HOOKS, MethodSpec
from fedsim.data.preprocessor import Preprocessor
from fedsim.scenario.transforms import PrivacySettings
from fedsim.transforms.transform import BuiltIn

_NAMED_AT_MOST = 8


class Disclosure(BuiltIn):
    name = "disclosure"

    def __init__(self, settings: PrivacySettings, preparation: Preprocessor) -> None:
        self._settings, self._preparation = settings, preparation

    def check(self, spec: MethodSpec) -> None:
        self._own_hooks = [hook for hook in TELLING_HOOKS if hook in spec.client_hooks]

    def report(self, round: Round) -> Sequence[Exhibit]:
        released = "; ".join([*self._of_the_data(), *self._of_the_run()])
        return [Note(f"Also released, exactly and outside these protections: {released}.")]

    def _of_the_data(self) -> Iterator[str]:
        found = self._preparation
        is_scaled = any(feature.kind in ("numeric", "date") and not feature.is_raw for feature in found.features)
        if is_scaled or found.array_mean or found.task == "regression":
            yield (
                "the scaling statistics, which are means and standard deviations over all training rows, and which "
                "training takes as public"
            )
        if found.follow_up and found.follow_up.intervals:
            yield "unless data.intervals lists their ends, the mean and the standard deviation of the times"
        if names := [repr(feature.name) for feature in found.features if feature.kind == "categorical"]:
            more = f" and {len(names) - _NAMED_AT_MOST:,} more columns" if len(names) > _NAMED_AT_MOST else ""
            yield f"the names of the categories in {', '.join(names[:_NAMED_AT_MOST])}{more}"
        if found.features:
            yield "each column's name, type and notation, and whether it has missing values"
            yield "where the clients are sites, rough sums by which they compare their units and codes"
        if found.features and not self._settings.level:
            yield "without a stated train.lr, the length of the rows or the classes' counts, as powers of two"
        if found.subgroups:
            yield "the names of the subgroups"
        if found.characters:
            yield "the characters that occur in the text"
        if found.classes:
            yield f"the names of the labels{', their weights' if found.class_weights else ''} and their mix"
        yield "each client's number of rows"

    def _of_the_run(self) -> Iterator[str]:
        if self._settings.level != "example":
            by_client = "" if self._settings.secure_sum else ", which the server has from each client"
            yield f"each round's mean training loss{by_client}"
        yield "the evaluation on test and validation rows, client by client"
        if self._own_hooks:
            yield f"whatever the client's own hooks send ({', '.join(self._own_hooks)})"
        if self._settings.audit:
            yield "the audit's metrics"
        yield "the size of each cohort, and the name and error of any client that fails"
        yield "whatever the choice of these settings has taken from earlier runs on the same rows"
