"""Escape text from users and models for each output format, so that it is never read as markup."""

import re

LATEX_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    **{character: f"${character}$" for character in "<>|"},
    **{character: f"{{{character}}}" for character in "[]"},  # Otherwise an optional argument of a preceding \\.
    "−": "$-$",
    **{
        sign: f"$\\{name}$"
        for sign, name in zip("≈≥≤γδρ", ["approx", "geq", "leq", "gamma", "delta", "rho"], strict=True)
    },
    "*": "{*}",  # Otherwise the starred form of a preceding \\.
    "'": r"\textquotesingle{}",
    "`": r"\textasciigrave{}",
}
MARKDOWN_INLINE_MARKER = re.compile(r"[\\`*_|~$]|(?<=\])[(:]")
# At the start of a line: a block quote, heading, bullet, horizontal rule or heading underline.
MARKDOWN_BLOCK_MARKER = re.compile(r"(?m)^(?:>|#(?=#*(?:\s|$))|[-+](?=\s)|[-+=](?=[-= ]*$))")
MARKDOWN_LIST_NUMBER = re.compile(r"(?m)^(\d+)([.)])(?=\s|$)")
FORMULA_START = re.compile(r"'*\s*[-=+@]")
FORMATTED_NUMBER = re.compile(r"[-+]?[\d.]+%?( \[[-+\d.%, ]*\]| \(no interval: [\w ]*\))?")


def escape_markdown(text: str) -> str:
    """Escape inline and block syntax, and remove indentation, which would start a code block."""
    text = "\n".join(line.lstrip() for line in text.splitlines())
    text = text.replace("&", "&amp;").replace("<", "&lt;")
    text = MARKDOWN_INLINE_MARKER.sub(r"\\\g<0>", text)
    text = MARKDOWN_BLOCK_MARKER.sub(r"\\\g<0>", text)
    return MARKDOWN_LIST_NUMBER.sub(r"\1\\\2", text)


def escape_latex(text: str) -> str:
    """Escape special characters, typeset the minus of a negative number, and break dash ligatures."""
    text = re.sub(r"(?<!\w)-(?=\d)", "−", escape_controls(text))
    return re.sub("-(?=-)", "-{}", "".join(LATEX_ESCAPES.get(character, character) for character in text))


def escape_formula(text: str) -> str:
    """Prefix an apostrophe to a CSV cell that a spreadsheet would evaluate as a formula.

    A cell that already looks escaped gets another apostrophe, so that `unescape_formula` is the exact inverse.
    """
    return f"'{text}" if FORMULA_START.match(text) and not FORMATTED_NUMBER.fullmatch(text) else text


def unescape_formula(text: str) -> str:
    """Remove the apostrophe that `escape_formula` added, and no other."""
    unescaped = text.removeprefix("'")
    return unescaped if escape_formula(unescaped) == text else text


def escape_controls(text: str) -> str:
    """Replace control characters with their Python escape sequences."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def escape_terminal(text: str) -> str:
    """Collapse whitespace to give one line, and escape control characters."""
    return escape_controls(" ".join(text.split()))


def excerpt(text: str, width: int) -> str:
    """Escape control characters, and truncate to `width` characters."""
    text = escape_controls(text)
    return text if len(text) <= width else text[: width - 1] + "…"


def figure(text: str, width: int) -> str:
    """Truncate to `width` characters, and escape dollar signs, which start matplotlib's mathtext."""
    return excerpt(text, width).replace("$", r"\$")
