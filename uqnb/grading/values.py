"""Compare quantities with pint, and mathematical expressions with Math-Verify. Each is imported on first use."""

import logging
import math
import re
from dataclasses import replace
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

lazy import math_verify
lazy import pint

from .normalization import Rewrites, Tokens, apply_rewrites, is_numeric

UNIT = re.compile(r"[^\W\d]+(?: \^ -?\d)?(?: (?:/|per) [^\W\d]+(?: \^ -?\d)?)?")
# Math-Verify discards text that it does not know, so it receives only these symbols. Its timeouts need signals, which
# only the main thread has, so they are off: the limits on length and exponents bound its work instead.
EXPRESSION = re.compile(
    r"""(?! .*[)}]\s*\^.*[)}]\s*\^ | .*\)\s*\^\{?\d\d )
        (?: \\(?:[dt]?frac|sqrt|pi|cdot|times|sin|cos|tan|log|ln|leq?|geq?)(?![a-z])
          | \^(?:\d\d?|[a-z]|\{[-+/\w]{1,3}(?<!\d{3})\})(?![\d^])
          | (?<![a-z])[a-z](?![a-z]) | [-+*/=<>(){}.\d\ ] ){1,80}""",
    re.VERBOSE,
)
LATEX_REWRITES: Rewrites = [
    (r"\\(?:left|right|[()\[\],;!])|^\s*\$+|\$+\W*$|\.\s*$", ""),
    (r"(?:√|(?<!\\)sqrt)(?:\(([^()]*)\)|(\d+|[a-z]))", r"\\sqrt{\1\2}"),
    (r"π|(?<![\\a-z])pi\b", r"\\pi "),
    # Math-Verify rounds a decimal to six places, but compares a fraction exactly.
    (r"(\d{0,30})\.(\d{1,30})", lambda match: f"({Fraction(match[0])})"),
]


def are_quantities_equal(first: Tokens, second: Tokens) -> bool:
    """Return whether both are a number and a unit, and are equal after conversion. 50% also equals 0.5."""
    units = [" ".join(tokens[1:]) for tokens in (first, second)]
    has_units = all(map(UNIT.fullmatch, units)) or set(units) == {"", "percent"}
    if not (has_units and is_numeric(first[0]) and is_numeric(second[0])) or units[0] == units[1]:
        return False
    try:
        converted = _load_unit_registry().Quantity(float(first[0]), units[0]).to(units[1])
    except pint.PintError, ValueError, TypeError:  # An unknown unit, or two dimensions.
        return False
    tolerance = 1e-9 if units[1] in ("degC", "degF") else 0  # An offset leaves a rounding error at zero.
    return math.isclose(converted.magnitude, float(second[0]), rel_tol=1e-12, abs_tol=tolerance)


@cache
def _load_unit_registry() -> Any:
    return pint.UnitRegistry()


@lru_cache(maxsize=2**12)
def are_expressions_equal(first: str, second: str) -> bool:
    """Return whether both are mathematical expressions, and are equal."""
    if not re.search(r"[\\^√π+*<>]|sqrt|\b[a-z] ?-", f"{first} {second}") or first.count("=") != second.count("="):
        return False
    expressions = [apply_rewrites(text, LATEX_REWRITES) for text in (first, second)]
    if not all(map(EXPRESSION.fullmatch, expressions)):
        return False
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its timeouts are off.
    config = math_verify.LatexExtractionConfig()
    config = replace(config, normalization_config=replace(config.normalization_config, units=False))
    parsed = [math_verify.parse(f"${text}$", [config], "no_fallback", parsing_timeout=None) for text in expressions]
    return bool(math_verify.verify(*parsed, timeout_seconds=None))
