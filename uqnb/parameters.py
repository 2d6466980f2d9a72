"""Notebook parameters. The literal defaults in the cell tagged `parameters` give their names and types."""

import ast
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from .errors import InputError, create_unknown_name_error

INJECTED_CELL_HEADER = "# Parameters\n"  # the first line of the cell that papermill adds
TYPE_DESCRIPTIONS = {bool: "true or false", int: "an integer", float: "a number"}


def validate_parameters(namespace: dict[str, Any]) -> None:
    """Convert the parameters that papermill injected to the types of their defaults, or raise InputError.

    Call it with `globals()` in the cell after the one tagged `parameters`. papermill ignores the defaults, so it
    passes `false` and `70m,160m` as strings, and accepts any name. Without an injected cell, nothing changes.
    """
    history = namespace.get("In", [])  # the source of each cell that IPython has executed
    header_indexes = [index for index, source in enumerate(history) if source.startswith(INJECTED_CELL_HEADER)]
    if not header_indexes:
        return
    defaults: dict[str, Any] = {}
    for source in history[: header_indexes[-1]]:
        defaults = read_defaults(source) | defaults
    if not defaults:  # The header is the author's own comment.
        return
    for name in re.findall(r"(?m)^(\w+) = ", history[header_indexes[-1]]):
        if not name.startswith("PAPERMILL_"):  # from --inject-paths
            namespace[name] = convert_parameter(name, namespace[name], defaults)


def convert_parameter(name: str, value: Any, defaults: Mapping[str, Any]) -> Any:
    """Return `value` as the type of `defaults[name]`. A string is parsed; a list is written a,b or ["a", "b"]."""
    if name not in defaults:
        raise create_unknown_name_error("parameter", name, defaults)
    return _convert_value(name, value, defaults[name])


def _convert_value(name: str, value: Any, default: Any) -> Any:
    if isinstance(default, list | tuple):
        return [_convert_value(name, element, default[0] if default else "") for element in _parse_list(value)]
    if isinstance(default, str):
        if not isinstance(value, str):  # The text is lost: 7 may have been typed as 007.
            raise InputError(f"{name} takes text, but papermill read {value!r}. Pass it with -r in place of -p.")
        return value
    text = str(value)
    if text.lower() in ("true", "false") and (default is None or isinstance(default, bool)):
        return text.lower() == "true"
    with suppress(ValueError, SyntaxError):
        if type(default) not in TYPE_DESCRIPTIONS:
            return ast.literal_eval(text)
        if not isinstance(default, bool):
            return type(default)(text)
    expected = TYPE_DESCRIPTIONS.get(type(default), "a number, true, false or a Python literal")
    raise InputError(f"{name} must be {expected}, got {value!r}.")


def _parse_list(value: Any) -> list[Any]:
    if not isinstance(value, str):
        return list(value) if isinstance(value, list | tuple) else [value]
    with suppress(ValueError, SyntaxError):
        if value.startswith(("[", "(")):
            literal = ast.literal_eval(value)
            return list(map(str, literal if isinstance(literal, list | tuple) else [literal]))
    return [part.strip() for part in value.strip("[]").split(",") if part.strip()]


def read_defaults(source: str) -> dict[str, Any]:
    return {name: value for name, _, value in _find_literal_assignments(source)}


def replace_defaults(source: str, values: Mapping[str, Any]) -> str:
    """Return `source` with `values` in place of its defaults, so that later lines of the same cell use them."""
    lines = source.encode().splitlines(keepends=True)  # ast counts columns in bytes
    for name, node, _ in reversed(list(_find_literal_assignments(source))):
        if name in values:
            first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
            literal = ast.unparse(ast.Constant(values[name])).encode()
            lines[first : last + 1] = [lines[first][: node.col_offset] + literal + lines[last][node.end_col_offset :]]
    return b"".join(lines).decode()


def _find_literal_assignments(source: str) -> Iterator[tuple[str, ast.expr, Any]]:
    """Yield the name, expression and value of each top-level assignment of a literal. Skip IPython magics."""
    with suppress(SyntaxError):  # Executing the cell reports it.
        for statement in ast.parse(re.sub(r"(?m)^[%!]", "#", source)).body:
            match statement:
                case ast.Assign([ast.Name(name)], node) | ast.AnnAssign(ast.Name(name), _, ast.expr() as node):
                    with suppress(ValueError):
                        yield name, node, ast.literal_eval(node)
