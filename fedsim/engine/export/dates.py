"""Reading dates inside the graph, by the same forms as `fedsim.data.dates`."""

import re
from collections.abc import Callable
from functools import cache, partial, reduce

import numpy as np

from fedsim.data import cells
from fedsim.data.conventions import DATE_FORMS, MONTHS, TIME, WEAK_DATE_FORMS, WEEKDAY
from fedsim.data.dates import number_of
from fedsim.data.notation import Notation
from fedsim.engine.export.graph import Graph, Value

_GROUP = re.compile(r"\(\?P<(\w+)>((?:[^()]|\([^()]*\))*)\)")
_VALUES = {
    "century": range(102),  # 0 for no year, 1 for a year of two digits, and otherwise 2 more than its first two
    "year": range(100),
    "month": range(1, 13),
    "day": range(1, 32),
    "hour": range(25),
    "minute": range(60),
    "seconds": range(61),
    "half": range(3),  # 1 for am, 2 for pm
    "zone_sign": range(2),  # 1 for a minus
    "zone_hours": range(100),
    "zone_minutes": range(100),
}
_OF_DATE = "century", "year", "month", "day"
_TWO_DIGITS = [f"{number:02}" for number in range(100)]
_DAY = 86_400


def read_dates(graph: Graph, texts: Value, notation: Notation) -> tuple[Value, Value]:
    """Days since 1970, and whether each text is a date at all."""
    forms = [_split_year(form, notation) for form in _forms(notation)]

    def pattern(field: str, is_wanted: Callable[[int], object]) -> str:
        """For the dates in which this field is written, with a wanted value."""

        def fill(group: re.Match[str]) -> str:
            name, body = group.groups()
            if name not in _VALUES or (name != field and field and name not in ("month", "century")):
                return f"(?:{body})"
            own = [text for text, value in _spellings(name, body) if name != field or is_wanted(value)]
            return f"(?:{'|'.join(own)})" if own else r"[^\s\S]"

        date, time = "|".join(form for form in forms if f"<{field}>" in form or field not in _OF_DATE), TIME
        if f"<{field}>" in TIME:  # otherwise a date without this part would match as well
            time = _with_required(field)
        return rf"(?i)\s*{WEEKDAY}" + _GROUP.sub(fill, f"(?:{date}){time}") + r"(?:\.0)?\s*"

    def read(field: str) -> Value:
        """ONNX cannot extract part of a text, so each bit of the field has an expression of its own."""
        bits = [1 << power for power in range(_VALUES[field][-1].bit_length())]
        terms = [graph("Where", graph.matches(texts, pattern(field, bit.__and__)), bit, 0) for bit in bits]
        return reduce(partial(graph, "Add"), terms)

    fields = {field: read(field) for field in _VALUES}
    day, exists = _day(graph, fields, notation.first_year or 0)
    seconds = graph.cast(graph("Add", graph("Mul", day, _DAY), _seconds(graph, fields)), np.float64)
    return graph("Div", seconds, float(_DAY)), graph("And", graph.matches(texts, pattern("", bool)), exists)


def _with_required(field: str) -> str:
    """`TIME`, in which the optional parts that hold this field are no longer optional."""
    position, opened, optional = TIME.index(f"(?P<{field}>"), [], []
    for index, character in enumerate(TIME):
        if character == "(":
            opened.append(index)
        elif character == ")" and opened.pop() <= position < index and TIME[index + 1 : index + 2] == "?":
            optional.append(index + 1)
    return "".join(character for index, character in enumerate(TIME) if index not in optional)


def _forms(notation: Notation) -> list[str]:
    """A form such as 01/02/2024 counts only if the run knows its order."""
    found = []
    for form in (*DATE_FORMS, *WEAK_DATE_FORMS):
        if "<first>" not in form:
            found.append(form)
        elif notation.dates == "year-first":
            found.append(r"(?P<year>\d\d)[-/.] ?(?P<month>\d\d?)[-/.] ?(?P<day>\d\d)")
        elif notation.dates:
            first, second = ("<day>", "<month>") if notation.dates == "day-first" else ("<month>", "<day>")
            found.append(form.replace("<first>", first).replace("<second>", second))
    return found


def _split_year(form: str, notation: Notation) -> str:
    """Into its century and its last two digits. Two digits alone count only if the run knows their century."""

    def split(group: re.Match[str]) -> str:
        if group[1] != "year":
            return group[0]
        centuries = [""] * bool(notation.first_year) + _TWO_DIGITS
        allowed = "|".join(century for century in centuries if re.fullmatch(group[2], century + "00"))
        return rf"(?P<century>{allowed})(?P<year>\d\d)"

    return _GROUP.sub(split, form)


@cache
def _spellings(field: str, body: str) -> list[tuple[str, int]]:
    """A pattern for each way to write each value of a field, among those that its group takes."""
    if field == "century":
        return [(text, int(text) + 2 if text else 1) for text in body.split("|")]
    if field == "half":
        return [(r"a\.?m\.?", 1), (r"p\.?m\.?", 2)]
    if field == "zone_sign":
        return [(r"\+", 0), ("-", 1)]
    words = {name[:length] for names in MONTHS for name in names for length in range(3, len(name) + 1)}
    texts = [*"0123456789", *_TWO_DIGITS, *sorted(words)]
    fitting = np.array(texts)[cells.matching(cells.as_texts(texts), f"^(?:{body})$")].tolist()
    values = {text: float(text) if text.isdigit() else number_of(text) for text in fitting}
    return [(text, int(value)) for text, value in values.items() if value in _VALUES[field]]


def _day(graph: Graph, fields: dict[str, Value], first_year: int) -> tuple[Value, Value]:
    """And whether the month has so many."""
    century, last_digits = fields["century"], fields["year"]
    short = graph("Add", graph("Mod", graph("Add", last_digits, 100 - first_year % 100), 100), first_year)
    full = graph("Add", graph("Mul", graph("Sub", century, 2), 100), last_digits)
    year = graph("Where", graph("Equal", century, 0), 1970, graph("Where", graph("Equal", century, 1), short, full))
    # The calendar repeats every 400 years, so a table of that many serves.
    starts = np.arange(np.datetime64("2000-01"), np.datetime64("2400-02")).astype("datetime64[D]").astype(np.int64)
    month = graph(
        "Add", graph("Mul", graph("Mod", year, 400), 12), graph("Clip", graph("Sub", fields["month"], 1), 0, 11)
    )
    table = graph("Identity", starts)
    day = graph("Add", graph("Gather", table, month), graph("Max", graph("Sub", fields["day"], 1), 0))
    cycles = graph("Mul", graph("Sub", graph("Div", year, 400), 5), int(starts[-1] - starts[0]))
    return graph("Add", day, cycles), graph("Less", day, graph("Gather", table, graph("Add", month, 1)))


def _seconds(graph: Graph, fields: dict[str, Value]) -> Value:
    """Since midnight in UTC."""
    by_halves = graph("Add", graph("Mod", fields["hour"], 12), graph("Mul", graph("Sub", fields["half"], 1), 12))
    hour = graph("Where", graph("Equal", fields["half"], 0), fields["hour"], by_halves)
    zone = graph("Add", graph("Mul", fields["zone_hours"], 60), fields["zone_minutes"])
    ahead = graph("Mul", zone, graph("Sub", 1, graph("Mul", fields["zone_sign"], 2)))
    minutes = graph("Sub", graph("Add", graph("Mul", hour, 60), fields["minute"]), ahead)
    return graph("Add", graph("Mul", minutes, 60), fields["seconds"])
