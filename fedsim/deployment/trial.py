"""What would leave a site, worked out with no other site and without sending it."""

from collections.abc import Iterator, Sequence

from fedsim.common.errors import InputError
from fedsim.common.parts import part_bytes, tensors_of
from fedsim.core.round import Op
from fedsim.data.federated_statistics import Summaries
from fedsim.data.mapping_advice import for_names, worded
from fedsim.data.spelling import name_key
from fedsim.deployment import kit
from fedsim.deployment.kit import Kit
from fedsim.deployment.own_rows import OwnRows, columns_read
from fedsim.deployment.wire import Terms
from fedsim.report.wording import count, size_in_bytes
from fedsim.runtimes.federation import Federation
from fedsim.transforms.disclosure_floor import DisclosureFloor

_OF_SUMMARIES = "  the names of the columns, labels and categories, each category's count, and each column's sums"
_ABOUT_SQUARES = "  (squares are about the mean of all sites; here they are about this site's)"
_OF_THE_REPORT = "At the end:", "  what its client adds to the report"


class Trial:
    def __init__(self, own: Kit, rows: OwnRows) -> None:
        self._kit, self._rows, name = own, rows, own.manifest.site
        self.federation = federation = rows.federation(Terms(run="", sites=own.manifest.sites), is_alone=True)
        self.train_rows, *self._held_out = federation.partition.row_counts(name)
        # Choosing the rows for an evaluation adds what that would withhold to the floor's list.
        data = federation.partition.data_of(name, 0)
        DisclosureFloor(rows.floor, federation.client, federation.spec, data).view(Op.EVALUATE)

    def compare_columns(self) -> None:
        """Refuse a file whose columns differ from those that the coordinator's simulation read."""
        _compare_columns(self._kit, self._rows, columns_read(self.federation))

    def shares(self) -> list[str]:
        """The summaries before round 1, with their numbers."""
        return [] if self._rows.only_tests else [*_summaries(self._rows.pool.shares), _ABOUT_SQUARES]

    def description(self, shares: Sequence[str] = (_OF_SUMMARIES,)) -> list[str]:
        federation, rows, floor, (validation, test) = self.federation, self._rows, self._rows.floor, self._held_out
        of_training = [
            "Before round 1, this would leave the site: those numbers of rows, with 0 for held-out ones "
            f"under {floor.min_count}, and",
            *shares,
            *["  Under secure aggregation the server sees only the names and all sites' totals."] * rows.is_masked,
            "In a round that it takes part in:",
            *_replies(federation),
        ]
        others = "" if rows.only_tests else f"{self.train_rows:,} training, {validation:,} validation and "
        data = federation.settings.data
        outcomes = list(filter(None, [data.label, data.time, *data.targets]))
        subgroups = federation.data.preparation.subgroups
        return [
            f"Data: {others}{test:,} test rows in {rows.origin}.",
            f"Columns read: {', '.join(map(repr, columns_read(federation))) or 'none'}.",
            *([f"Outcome: {', '.join(map(repr, outcomes))}."] if outcomes else ()),
            *(f"Mapped: {line}." for line in rows.mapping.describe()),
            *(["This site only tests the model of the others."] if rows.only_tests else of_training),
            "In an evaluation:",
            "  its metrics, such as the accuracy, and the sums behind them, such as its test rows' counts by label",
            "For the final model:",
            "  further sums for its intervals and calibration"
            + "".join(f", and for each subgroup of {column!r}" for column in subgroups),
            *(_OF_THE_REPORT if "report" in federation.spec.client_hooks else ()),
            f"Each of these needs {floor.min_count} rows behind it." + " Withheld:" * bool(floor.withheld),
            *(f"  {what}" for what in floor.withheld),
        ]


def describe_site(own: Kit, rows: OwnRows) -> str:
    """Write the output of `fedsim deploy site --check`."""
    (trial := Trial(own, rows)).compare_columns()
    ending = f"None of this was sent. {own.path / kit.LIMITS} can narrow it."
    return "\n".join([*trial.description(trial.shares()), "", ending])


def _compare_columns(own: Kit, rows: OwnRows, read: list[str]) -> None:
    here, expected = ({name_key(name): name for name in names} for names in (read, own.manifest.columns))
    extra = [name for key, name in here.items() if key not in expected]
    if missing := [name for key, name in expected.items() if key not in here]:
        advice = worded((rows.mapping, own) for own in for_names(missing, extra))
        raise InputError(
            f"{rows.origin}: it has no column {missing[0]!r} with values, which the model needs. Add it.{advice}"
        )
    if expected and extra:
        raise InputError(
            f"{rows.origin}: the model does not use its column {extra[0]!r}. Remove it, or leave it out of `columns` "
            f"in {own.path / kit.LIMITS}."
        )


def _summaries(shares: Summaries) -> Iterator[str]:
    for topic, counts in shares.counts.items():
        yield f"  {topic}: {', '.join(f'{value!r} ({number:,})' for value, number in counts.items()) or 'none'}"
    for topic, total in shares.sums.items():
        yield f"  {topic}: {total:.10g}"


def _replies(federation: Federation) -> Iterator[str]:
    strategy, privacy = federation.strategy, federation.settings.privacy
    yield "  its number of training rows" + ", and its mean loss" * (not privacy or privacy.level != "example")
    for name, part in strategy.expects(federation.round(1, federation.initial_weights())).items():
        tensors, size = tensors_of(part.like), size_in_bytes(part_bytes(name, part.like))
        form = f"{count(len(tensors), 'tensor')}, {size}" if tensors else "JSON"
        yield f"  {name!r}: {form} in round 1"
    if description := federation.client.reply_description:
        yield f"  over all the steps: {description}"
    for transform in federation.transforms:
        yield from (f"  under {name}: {text}" for name, text in transform.facts().items())
    for topic in federation.spec.queries:
        yield f"  its answer to the method's query {topic!r}"
