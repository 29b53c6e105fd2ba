"""The disclosure floor at a real site. All that its client sends beside model updates passes here.

The summaries of the data pass the same `Floor` as they are made, in `data/withholding.py`.
"""

import sys
from dataclasses import replace
from typing import Any

from fedsim.common.floor import Floor
from fedsim.common.parts import Parts
from fedsim.core.client import Client
from fedsim.core.replies import WITHHELD, Reply
from fedsim.core.round import Op
from fedsim.core.scores import METRICS, STATISTICS, VALIDATION, blank_statistics
from fedsim.core.spec import MethodSpec
from fedsim.core.validation import Validator
from fedsim.data.federated import ClientData, Rows
from fedsim.training.minibatches import count_steps, rows_in_steps
from fedsim.transforms.transform import BuiltIn, ClientContext, Refusal


class DisclosureFloor(BuiltIn):
    """Withholds what rests on too few rows. It is a site's first transform, and is made for each request."""

    name = "floor"
    ops = tuple(Op)

    def __init__(self, floor: Floor, client: Client, spec: MethodSpec, data: ClientData) -> None:
        self._floor = floor
        self._client, self._spec = client, spec
        self._data = data.under_floor(floor)
        # A client that loads its own data says how much it has.
        self._rows = len(data.train) if client.model.preparation.has_rows else sys.maxsize
        self.metrics: dict[str, Any] = {}
        """The evaluation's metrics before any was withheld, for the site's own results."""

    def before_client(self, context: ClientContext) -> None:
        context.data = self.view(context.op)

    def view(self, op: Op) -> ClientData:
        """Return the data as hooks see it. Outside training, held-out splits that could expose a person are removed."""
        if op.kind in ("train", "finish"):
            return self._data
        splits = {"test": self._data.test, "validation": self._data.validation}
        return self._data.without_splits([name for name, rows in splits.items() if not self._may_score(name, rows)])

    def on_client(self, reply: Reply, context: ClientContext, state: Parts) -> Reply:
        if context.op.kind == "train":
            return self._screen_training(context.instruction, reply)
        if context.op is Op.VALIDATE:
            return self._screen_validation(context.data, reply)
        if context.op.kind == "evaluate":
            return self._screen_evaluation(context.op, reply)
        if not self._has_enough_rows("its answers to the method's queries"):
            raise Refusal(WITHHELD)
        return reply

    def screen_report(self, report: Any) -> Any:
        return report if report is None or self._has_enough_rows("what its client adds to the report") else None

    def _screen_training(self, instruction: Parts, reply: Reply) -> Reply:
        is_update = reply.parts.keys() & set(self._spec.update_parts) or self._client.model.parameters
        is_summary = reply.parts and not is_update
        rows = min(self._rows, int(reply.examples))
        if is_summary and not self._floor.admits(rows, "the method's statistics"):
            raise Refusal(WITHHELD)
        if reply.loss is None:
            return reply
        train = self._client.train.with_steps(self._client.local_steps(instruction, self._data))
        seen = min(rows, rows_in_steps(count_steps(rows, train), rows, train))
        return reply if self._floor.admits(seen, "its training loss") else replace(reply, loss=None)

    def _screen_evaluation(self, op: Op, reply: Reply) -> Reply:
        task, metrics, statistics = self._client.model.task, reply.parts[METRICS], dict(reply.parts[STATISTICS])
        self.metrics = metrics
        is_methods_own = op is Op.MEASURE or (op is Op.EVALUATE and "evaluate" in self._spec.client_hooks)
        if is_methods_own and metrics and not self._has_enough_rows("the method's own metrics"):
            blank = blank_statistics(task) | {"clients": statistics["clients"]}
            return replace(reply, parts={METRICS: {}, STATISTICS: blank})
        view = self.view(op)
        for prefix, split, rows in (("", "test", view.test), (VALIDATION, "validation", view.validation)):
            own = {name: statistics[prefix + name] for name in task.no_statistics()}
            if names := task.metrics_to_withhold(rows.held.y, own, self._floor):
                self._floor.withhold(f"a label's count and metrics on its {split} rows")
                metrics = {name: value for name, value in metrics.items() if name not in [prefix + n for n in names]}
            statistics |= {prefix + name: sums for name, sums in task.disclosable(own, self._floor).items()}
        return replace(reply, parts={METRICS: metrics, STATISTICS: statistics})

    def _screen_validation(self, data: ClientData, reply: Reply) -> Reply:
        validator = Validator(self._client.model.task, self._client.model.preparation.subgroups)
        is_methods_own = self._spec.personalised and "evaluate" in self._spec.client_hooks
        if not data.test or (is_methods_own and not self._has_enough_rows("the method's own metrics")):
            return replace(reply, parts={METRICS: {}, STATISTICS: validator.packed({})})
        sums = validator.unpacked(reply.parts[STATISTICS])
        sums = validator.with_safe_subgroups(sums, data.test.held.y, data.subgroups, self._floor)
        told = {number: validator.disclosable(own, self._floor) for number, own in sums.items()}
        return replace(reply, parts={METRICS: {}, STATISTICS: validator.packed(told)})

    def _may_score(self, split: str, rows: Rows) -> bool:
        if not self._floor.admits(len(rows), f"the number of its {split} rows, and every metric on them"):
            return False
        if is_telling := self._client.model.task.has_telling_target(rows.held.y, self._floor):
            self._floor.withhold(f"every metric on its {split} rows, among which a label stands out")
        return not is_telling

    def _has_enough_rows(self, what: str) -> bool:
        return self._floor.admits(self._rows, what)
