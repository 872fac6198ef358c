"""How results print, in a terminal and in a notebook."""

import functools
import re
from typing import Any

import jinja2
from markupsafe import Markup, escape

from glassrun._util.terminal import printable

_LETTER = "\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\U00010800-\U00010fff\U0001e800-\U0001efff"
_RIGHT_TO_LEFT = re.compile(f"[{_LETTER}]([{_LETTER} \u200c\u200d]*[{_LETTER}])?")
_DIRECTION_MARKS = re.compile("[\u200f\u202a-\u202e\u2066-\u2069]")


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("glassrun.debug", "_pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["figure"] = lambda value: f"{value:.4g}"
    templates.filters["count"] = lambda value: f"{value:,}"
    templates.filters["text"] = _isolated
    templates.filters["marks"] = _marks_spelled
    return templates


def _isolated(text: object) -> Markup:
    """Words that run from right to left must not take the figures beside them along."""
    return Markup(_RIGHT_TO_LEFT.sub(r"<bdi>\g<0></bdi>", str(escape(_marks_spelled(text)))))


def _marks_spelled(text: object) -> str:
    return _DIRECTION_MARKS.sub(lambda mark: printable(mark[0]), str(text))


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(**values)


class Result:
    """Its lines may hold users' text, which must steer neither a terminal nor a browser."""

    def _lines(self) -> list[str]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    def _repr_html_(self) -> str:
        return render("plain.html", text=repr(self))


def first_few(numbers: list[int], most: int) -> str:
    """`3, 7 and 12 more`."""
    rest = f" and {len(numbers) - most} more" if len(numbers) > most else ""
    return ", ".join(map(str, numbers[:most])) + rest


def spans(numbers: list[int]) -> str:
    """`3,7-9`, as `--skip-steps` and `--skip-examples` take them."""
    ordered, present = sorted(set(numbers)), set(numbers)
    firsts = [number for number in ordered if number - 1 not in present]
    lasts = [number for number in ordered if number + 1 not in present]
    return ",".join(f"{a}-{b}" if b > a else str(a) for a, b in zip(firsts, lasts, strict=True))
