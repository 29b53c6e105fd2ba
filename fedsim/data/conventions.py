"""How people write tables: the words, codes and forms that the readers of cells, rows and columns look for.

Everything is in lower case. To teach fedsim another unit, month name or word for "missing", add it here.
"""

import re
from functools import lru_cache


def _words(text: str) -> tuple[str, ...]:
    return tuple(word.replace("_", " ") for word in text.split())


def _first_of_each(groups: str) -> dict[str, str]:
    """Each spelling in `a b, c d`, with the first of its group."""
    return {word: _words(group)[0] for group in groups.split(",") for word in _words(group)}


# Missing values

MISSING = (*_words("? na n/a #n/a nan null <na> #div/0! #value! #ref! #num! #name? #null!"), r"\n")
"""Gaps in any column."""
NO_NUMBER = MISSING + _words(
    "none nat - -- --- . .. \N{EN DASH} \N{EM DASH} n.a. n.a n/d missing unknown unk not_available not_applicable "
    "not_measured not_recorded not_reported not_known not_done no_data refused 0000-00-00 0000-00-00_00:00:00"
)
"""Gaps among numbers and dates. Among words they may be answers."""
SURE_CODES = (-99, -99.9, -99.99, -999, -999.9, -999.99, -9999, -9999.9, -99999, -999999, -9999999)
"""Missing wherever they lie apart from a column's other numbers."""
DOUBTFUL_CODES = (
    *(-1, -7, -8, -9, -77, -88, -97, -98, -777, -888, -997, -998, -8888),
    *(9, 77, 88, 97, 98, 99, 99.9, 99.99, 777, 888, 997, 998, 999, 999.9, 999.99),
    *(7777, 8888, 9997, 9998, 9999, 9999.9, 88888, 99998, 99999, 999999, 9999999, 99999999, 999999999),
)
"""Where these lie apart, the user is asked."""
PLACEHOLDER_DATES = _words(
    "0001-01-01 1582-10-14 1753-01-01 1800-01-01 1899-12-30 1899-12-31 1900-01-01 1970-01-01 "
    "2099-12-31 2999-12-31 9999-01-01 9999-09-09 9999-12-31"
)
"""What databases write for no date."""

# Numbers

CURRENCIES = _first_of_each(
    "$ usd us$ dollars, € eur euro euros, £ gbp, ¥ jpy, cny rmb, ₹ inr rs, ₩ krw, ₽ rub, ₺ try, ₪ ils, r$ brl, "
    "c$ ca$ cad, a$ au$ aud, nz$ nzd, hk$ hkd, s$ sgd, chf, kr, sek, nok, dkk, zł pln, kč czk, huf, mxn, zar"
)
UNITS = CURRENCIES | _first_of_each(
    "% percent pct, ‰, kg kgs, g, mg, μg ug mcg, ng, lb lbs, oz, t, km, m, cm, mm, μm um, nm, mi miles, ft feet, "
    "in inch inches, m2 sqm, sqft, cm2, cm3 cc, m3, l, dl, ml, fl, pg, mol, mmol, iu, u units, "
    "years year yrs yr y yo y/o yearsold, months month mo mos, weeks week wk wks w, days day d, hours hour h hr hrs, "
    "min mins minutes, s sec secs seconds, ms, °c c, °f f, °, mmhg, kpa, hpa, pa, psi, bar, bpm, hz, khz, mhz, ghz, "
    "kcal, kj, kwh, kw, v, mv, gy, db, ppm, mph, kph, kb, mb, gb, tb"
)
"""Anything with a slash, such as mg/dL, is a unit too, and so is any one word that follows most of a column."""
UNIT_SIZES = (
    {"kg": 1000, "g": 1, "mg": 1e-3, "μg": 1e-6, "lb": 453.59237, "oz": 28.349523125},
    {"km": 1000, "m": 1, "cm": 0.01, "mm": 0.001, "mi": 1609.344, "ft": 0.3048, "in": 0.0254},
    {"l": 1, "dl": 0.1, "ml": 0.001},
    {"g/l": 1, "g/dl": 10, "mg/l": 0.001, "mg/dl": 0.01},
    {"years": 365.25, "months": 30.4375, "weeks": 7, "days": 1, "hours": 1 / 24, "min": 1 / 1440, "s": 1 / 86400},
)
"""Within each group, one can be converted into another."""
FACTORS = (1 / 0.45359237, 2.54, 7, 12, 18, 24, 30.4375, 60, 365.25)
"""Between units in common use, beside the powers of ten."""
FRACTIONS = {"%": 0.01, "‰": 0.001}
"""A workbook stores 27% as 0.27."""
MAGNITUDES = {"k": 1e3, "thousand": 1e3, "mn": 1e6, "mio": 1e6, "million": 1e6, "bn": 1e9, "billion": 1e9}
MAGNITUDES_OF_MONEY = {"m": 1e6, "b": 1e9}
BOUNDS = _first_of_each(
    "< <= =< ≤ under below less_than up_to or_less or_fewer, "
    "> >= => ≥ + over above more_than greater_than at_least or_more and_over"
)
LIKE_AN_AMOUNT = r"^[-+(<>~]?\d{1,4}([.,]\d+)?([ /:x'±]|[a-z]{1,4}\b)"
"""Matches cells such as 120/80, 5'11" or 1h 30m. Hardly any id begins like that."""
SEVERAL_NUMBERS = r"^[^a-z]*\d ?[a-z]{0,7} ?[^a-z]+[a-z/]{0,7}$"
"""Such as `12.3 ± 0.4` or `5 ft 11 in`, which have as many words as a short text."""
BAND = r"^\d+ ?(-|to) ?\d+\D*$"

# Dates

MONTHS = tuple(
    map(
        _words,
        (
            "january januar jänner janvier enero gennaio janeiro januari",
            "february februar février fevrier febrero febbraio fevereiro februari",
            "march märz maerz mrz mars marzo março maart mrt",
            "april avril abril aprile",
            "may mai mayo maggio maio mei",
            "june juni juin junio giugno junho",
            "july juli juillet julio luglio julho",
            "august août aout agosto augustus",
            "september septembre septiembre settembre setembro",
            "october oktober octobre octubre ottobre outubro",
            "november novembre noviembre novembro",
            "december dezember décembre decembre diciembre dicembre dezembro",
        ),
    )
)
"""The first three or more letters of a name will do."""
_DAY, _WORD, _YEAR = (
    r"(?P<day>\d\d?)(?:st|nd|rd|th|er)?",
    r"(?P<month>[^\d\s[:punct:]]{3,10})\.?",
    r"(?P<year>\d{4}|\d\d)",
)
DATE_FORMS = (
    r"(?P<year>\d{4})[-/.年] ?(?P<month>\d\d?)[-/.月] ?(?P<day>\d\d?)日?",
    rf"(?P<first>\d\d?)(?P<mark>[-/.]) ?(?P<second>\d\d?)[-/.] ?{_YEAR}",
    rf"{_DAY}\.?[-/ ]?(?:of |de )?{_WORD}[-/, ]*(?:de )?{_YEAR}",
    rf"{_WORD}[-/ ]{_DAY}[-/, ]+{_YEAR}",
    rf"(?P<year>\d{{4}})[-/ ]{_WORD}[-/ ]{_DAY}",
)
WEAK_DATE_FORMS = (
    r"(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)",
    r"(?P<year>(?:19|20)\d\d)[-/](?P<month>\d\d)",
    r"(?P<month>\d\d?)[-/](?P<year>(?:19|20)\d\d)",
    rf"{_WORD}[-, ]+(?P<year>\d{{4}})",
    r"",  # a time of day alone
)
"""Other things look like these, such as the season 2011-12, so every cell of the column has to fit."""
WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
TIME = (
    r"(?:(?:^|[t:, ]+(?:at )?)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<seconds>\d\d)(?:[.,]\d+)?)?"
    r" ?(?P<half>[ap]\.?m\.?)?"
    r" ?[a-z]{0,5} ?(?:(?P<zone_sign>[-+])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?)?"
)

# Categories

SYNONYMS = _first_of_each(
    "yes y true t 1 ja oui si sí sim positive pos present, no n false f 0 nein non não nee negative neg absent, "
    "male m man men männlich homme masculino, female woman women weiblich femme femenino"
)
SHORT_WORDS = (*SYNONYMS, *_words("ok on up hi lo mr ms dr"))
"""Short words that are not codes, so their letter case means nothing."""
REGIONS = _words("eu emea apac latam")
"""Beside these, NA is North America."""

# Labels

EVENTS = _words(
    "yes true ja oui si sí sim tak да wahr vrai verdadero 是 positive pos positiv positif positivo present event "
    "events case died dead death deceased expired verstorben sick ill krank disease diseased malignant abnormal"
)
"""Words that make one of two labels the positive one."""
NON_EVENTS = _words(
    "control censored alive living survived survive survivor lebend healthy well gesund benign normal show"
)
"""Words that make the other label the positive one."""
NEGATIONS = _words(
    "no not non none never without free false nein nicht kein keine ohne falsch sans faux não nao nee nej nie нет "
    "falso 否 negative neg negativ négatif negativo absent"
)
"""Alone, each is a non-event. Beside other words it reverses their meaning, as in `no event` and `non-survivor`."""

# Rows

_TOTAL = r"(grand |sub-? ?)?totals?|totaal|totale|sum|summe|gesamt|insgesamt|zwischensumme|overall|all|合計|合计|итого"
_SUMMARY = r"average|avg|mean|median|mittelwert|moyenne|sd|std|min|max|minimum|maximum|count"
SUM_ROW = rf"^(.{{0,30}} )?({_TOTAL})([ :(].{{0,30}})?$"
SUMMARY_ROW = rf"^(.{{0,30}} )?({_SUMMARY})([ :(].{{0,30}})?$"

# Columns. These match a header whose words are set apart by single spaces: `PatientID` as `patient id`.

_PERSON = (
    "patient|person|subject|subj|participant|respondent|individual|proband|donor|user|customer|client|member|"
    "student|employee|animal|paciente"
)
_NUMBER = "no|nr|num|nbr|number|#|key"
PERSON_ID = re.compile(
    rf"(.* )?({_PERSON}|pat|pt) ?(id|identifier|code|name|{_NUMBER})|id ({_PERSON})|id|pid|eid|mrn|ssn|usubjid|"
    rf"(nhs|medical record) ?({_NUMBER})"
)
PERSON = re.compile(rf"{_PERSON}|(full )?name")
"""These may also be other things, such as a school subject."""
ID = re.compile(r"(.* )?(id|uid|uuid|guid|identifier)|id .*")
NUMBERING = re.compile(rf"(.* )?({_NUMBER}|serial|accession|phone)|index|idx|row|record|obs|case|chart|level 0")
UNNAMED = re.compile(r"column 1|unnamed \d+( \d+)?")
"""What an index is called that was saved with no name."""
PLACE_CODE = re.compile(r"(.* )?(zip ?\d?|zip ?code|post(al)? ?code|postal|plz|postleitzahl|pin ?code|fips)")
CODE = re.compile(r"(.* )?((?<!of )code|icd ?\d*|cpt|drg|naics|sic|snomed)")
TIME_AXIS = re.compile(r"(.* )?(year|yr|month|week|day|hour|time|period|age|step|epoch|t)s?( .*)?")
"""These may count up row by row, and still be inputs."""
CLASS_OR_SCALE = re.compile(r"(.* )?(class|category|type|species|intent|topic|cluster|rating|grade|likert|scale)")
"""A label with such a name is no count."""
AGE = re.compile(r"(.* )?(age|alter|edad|âge)( .*)?")
TEMPERATURE = re.compile(r"(.* )?(temp|temperat\w*|température|fever|fieber)( .*)?")
FACTORS_OF_ONE_QUANTITY = tuple(
    (factor, re.compile(rf"(.* )?({names})( .*)?"))
    for factor, names in (
        (1 / 0.45359237, "weight|wt|mass|gewicht|poids|peso"),
        (2.54, "height|ht|length|waist|hip|größe|taille"),
        (7.50062, r"pa?c?o2"),
        (12, "age|alter|edad|âge"),
        (17.1, r"bili\w*"),
        (18, r"glu\w*|sugar"),
        (38.67, r"chol\w*|[hl]dl"),
        (88.4, r"[ck]rea\w*"),
        (88.57, r"trig\w*"),
    )
)
"""The likeliest factor between two units of a column with such a name."""
CENSORING = re.compile(r"(.* )?(cens|censor|censored|censoring|cnsr)( .*)?")


def is_named(header: str, *patterns: re.Pattern[str]) -> bool:
    return any(pattern.fullmatch(_spaced(header)) for pattern in patterns)


@lru_cache(maxsize=1024)
def _spaced(header: str) -> str:
    return " ".join(re.findall(r"[^\W_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", header).lower()))
