"""The defaults that depend on the method, the data or the rest of the scenario."""

from fedsim.data.preparation import Preparation, TrainingDefaults
from fedsim.engine.method import Method
from fedsim.scenario.document import Document
from fedsim.scenario.plugins import Plugin
from fedsim.scenario.schema import TrainSettings
from fedsim.store.identity import Identity


def leaves_rounds_open(document: Document, method: Method, stored: Identity | None) -> bool:
    """Whether neither the scenario nor its method said how long to train when the run began."""
    if stored:
        return stored.has_default_rounds
    is_stated = document.values.get("rounds") is not None or "rounds" in method.defaults()
    return not (is_stated or document.has_format_1_defaults)


def with_default_head(model: Plugin, defaults: TrainingDefaults | None) -> Plugin:
    """At a table's small rate, training would never undo the noise that a random last layer puts into predictions."""
    options = model.resolved.model_dump()
    if not defaults or not {"zero_head", "head_bias"} <= options.keys() or options["zero_head"] is not None:
        return model
    return model.pin({"zero_head": True, "head_bias": options["head_bias"] or defaults.head_bias})


def fixed_rate(preparation: Preparation) -> float:
    """The default where the rows give none: for arrays, for an estimator, and for a table of format 1."""
    is_table = bool(preparation.features) and all(feature.kind != "text" for feature in preparation.features)
    # At the usual rate a squared error can diverge.
    return 0.03 if is_table or preparation.task == "regression" else TrainSettings().lr
