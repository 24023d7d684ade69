"""Breaks long statements where a reader would."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

_LINE_LENGTH = 100
_CONTINUED = " " * 4
_HEAD = re.compile(r" *(?:if|UNROLL for|for) \(")
# Template arguments, which stay whole; then brackets, and the places to break.
_TOKEN = re.compile(r"(?<=\w)<[\w, ]+>|[()\[\]{}]|, | \+?= | (?=([-+*/%?:<>=!&|^]+) )")
# What a break costs: before or after each of these, for each bracket around it, and for its line.
_COSTS = {"?": 2, ":": 0, ",": 3, "||": 4, "&&": 4, "=": 5, "+=": 5, "(": 4, "+": 6, "-": 6}
_TIGHT_OPERATOR, _BRACKET, _LINE = 14, 10, 12
_EACH_COLUMN_OVER = 100


def wrap(line: str, indent: int) -> list[str]:
    width, margin = _LINE_LENGTH - indent, line[: len(line) - len(line.lstrip())]
    if len(line) <= width or line.lstrip().startswith("//"):
        return [line]
    if _HEAD.match(line) and line.endswith(";"):
        end = next(place for place, depth, token in _tokens(line) if (depth, token) == (0, ")"))
        body = f"{margin}  {line[end:].lstrip()}"
        return [*wrap(f"{line[:end]} {{", indent), *wrap(body, indent), f"{margin}}}"]
    return _cheapest_lines(line, width, margin + _CONTINUED)


def _tokens(line: str) -> Iterator[tuple[int, int, str]]:
    """Where each ends, how many brackets are then open, and its text or the operator after it."""
    depth = 0
    for match in _TOKEN.finditer(line):
        token = match[1] or match[0].strip()
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        yield match.end(), depth, token


def _breaks(line: str) -> Iterator[tuple[int, int]]:
    """Each place where a line may start, with the cost."""
    for place, depth, token in _tokens(line):
        opens_call = token == "(" and line[place - 2] not in " (" and line[place] != ")"
        if opens_call or (line[place - 1] == " " and token):
            yield place, _LINE + _BRACKET * depth + _COSTS.get(token, _TIGHT_OPERATOR)


def _cheapest_lines(line: str, width: int, margin: str) -> list[str]:
    places = [(0, 0), *_breaks(line), (len(line), 0)]
    # For each place, the least cost of all that follows it, and where its line then ends.
    best = [(math.inf, 0)] * (len(places) - 1) + [(0, 0)]
    for first in reversed(range(len(places) - 1)):
        start = places[first][0]
        for last in range(first + 1, len(places)):
            end, cost = places[last]
            over = len(line[start:end].rstrip()) + (len(margin) if first else 0) - width
            total = cost + best[last][0] + _EACH_COLUMN_OVER * max(over, 0)
            if total <= best[first][0]:
                best[first] = (total, last)
            if over > 0:
                break
    lines, first = [], 0
    while first < len(places) - 1:
        last = best[first][1]
        lines.append((margin if first else "") + line[places[first][0] : places[last][0]].rstrip())
        first = last
    return lines
