"""Errors that a user can act on, and validators that raise them."""

import math
from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral, Real


class UqnbError(Exception):
    """An error whose message gives the cause and the next step. It is shown without a traceback."""

    def _render_traceback_(self) -> list[str]:
        """Return the lines that IPython shows in place of the traceback."""
        return [f"{type(self).__name__}: {self}"]


class InputError(UqnbError, ValueError):
    """A parameter, question or prompt is invalid."""


class ModelError(UqnbError, RuntimeError):
    """A model cannot be loaded, or returned unusable output."""


class PromptError(ModelError):
    """A model gave no response to one prompt, and may still respond to others."""


class RecordError(UqnbError):
    """A record cannot be read or extended."""


class NotMeasured(UqnbError):
    """Rows are missing in a mode that does not measure."""


def create_unknown_name_error(kind: str, name: str, known_names: Iterable[str]) -> InputError:
    """Return the error for a misspelt `name`, suggesting the closest of `known_names`."""
    known_names = list(known_names)
    close_matches = get_close_matches(name, known_names, n=1, cutoff=0.4)
    suggestion = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
    return InputError(f"Unknown {kind} {name!r}.{suggestion} Choose from: {', '.join(known_names)}.")


def require_count(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, got {value!r}.")


def require_between(name: str, value: object, low: float, high: float = math.inf) -> None:
    if not isinstance(value, Real) or not low <= float(value) <= high:
        valid_range = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise InputError(f"{name} must be {valid_range}, got {value!r}.")


def require_fraction(name: str, value: object, example: float) -> None:
    """Require `value` to be strictly between 0 and 1."""
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise InputError(f"{name} must be strictly between 0 and 1, such as {example}, got {value!r}.")
