"""Dates as tables write them.

An export copies this file, so it needs only the standard library.
"""

import re
from datetime import UTC, datetime

_MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_FORMS = (
    r"(?P<year>[0-9]{4})[-/.](?P<month>[0-9]{1,2})[-/.](?P<day>[0-9]{1,2})",
    r"(?P<year>[0-9]{4})[-/](?P<month>[0-9]{2})",
    r"(?P<month>[0-9]{1,2})/(?P<year>(?:19|20)[0-9]{2})",
    r"(?P<month>[A-Za-z]{3,9})\.?[- ](?P<year>(?:19|20)[0-9]{2})",
    r"(?P<one>[0-9]{1,2})[-/.](?P<two>[0-9]{1,2})[-/.](?P<year>[0-9]{4})",
    r"(?P<one>[0-9]{1,2})/(?P<two>[0-9]{1,2})/(?P<year>[0-9]{2})",
    r"(?P<one>[0-9]{2})\.(?P<two>[0-9]{2})\.(?P<year>[0-9]{2})",  # but no version, such as 1.2.10
    r"(?P<day>[0-9]{1,2})[- ](?P<month>[A-Za-z]{3,9})\.?[- ](?P<year>[0-9]{4}|[0-9]{2})",
    r"(?P<month>[A-Za-z]{3,9})\.? (?P<day>[0-9]{1,2}),? (?P<year>[0-9]{4})",
)
_TIME = (
    r"(?:,? (?P<h>[0-9]{1,2}):(?P<m>[0-9]{2})(?::(?P<s>[0-9]{2}(?:\.[0-9]+)?))?"
    r"\s?(?P<half>[AaPp][Mm])?)?"
)
_PATTERNS = [re.compile(form + _TIME) for form in _FORMS]
USUAL_LAST_YEAR = 2068


def date_parts(text: str) -> dict[str, str] | None:
    """As written. `one` and `two` are a day and a month, in an order that the form leaves open."""
    match = next(filter(None, (pattern.fullmatch(text) for pattern in _PATTERNS)), None)
    return match and {"day": "1", **match.groupdict("")}


def seconds_of(text: str, day_first: bool, last_year: int = USUAL_LAST_YEAR) -> float | None:
    """Since 1970. A time with no zone counts as UTC, so that its hour stays as written.

    A year of two digits is one of the hundred that end with `last_year`.
    """
    try:
        if text[4:5] == "-":
            moment = datetime.fromisoformat(text.removesuffix(" UTC"))
            return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except ValueError:
        pass
    if (parts := date_parts(text)) is None:
        return None
    if "one" in parts:
        parts["day"], parts["month"] = (parts["one"], parts["two"])[:: 1 if day_first else -1]
    named = (n for n, name in enumerate(_MONTHS, 1) if name.startswith(parts["month"].lower()))
    month = int(parts["month"]) if parts["month"].isdigit() else next(named, 0)
    year, hour = int(parts["year"]), int(parts["h"] or 0)
    if len(parts["year"]) == 2:
        year = last_year - (last_year - year) % 100
    if parts["half"]:
        hour = hour % 12 + 12 * (parts["half"].lower() == "pm")
    try:
        moment = datetime(year, month, int(parts["day"]), hour, int(parts["m"] or 0), tzinfo=UTC)
    except ValueError:
        return None
    return moment.timestamp() + float(parts["s"] or 0)
