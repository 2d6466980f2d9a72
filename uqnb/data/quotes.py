"""Keep a benchmark's text out of records, even where a model quotes it.

A run of at least MIN_QUOTE_WORDS words from the item is stored as its character span in the item: ⟦start:stop⟧.
"""

import re
from typing import Any

MIN_QUOTE_WORDS = 8
PLACEHOLDER = re.compile(r"⟦(?:(\d+):(\d+))?⟧")  # An empty placeholder is the escape for a literal "⟦".


def redact_text(text: Any, source: str) -> Any:
    """Replace each quote of `source` in `text`, a string or a list of strings, with a placeholder."""
    if not isinstance(text, str):
        return [redact_text(element, source) for element in text]
    word_spans = [word.span() for word in re.finditer(r"\w+", text)]
    parts, copied_length, first_word = [], 0, 0
    while first_word + MIN_QUOTE_WORDS <= len(word_spans):
        start, end_word = word_spans[first_word][0], first_word + MIN_QUOTE_WORDS - 1
        while end_word < len(word_spans) and text[start : word_spans[end_word][1]] in source:
            end_word += 1
        if end_word - first_word < MIN_QUOTE_WORDS:
            first_word += 1
            continue
        stop = word_spans[end_word - 1][1]
        offset = source.index(text[start:stop])
        parts += [text[copied_length:start].replace("⟦", "⟦⟧"), f"⟦{offset}:{offset + stop - start}⟧"]
        copied_length, first_word = stop, end_word
    return "".join(parts) + text[copied_length:].replace("⟦", "⟦⟧")


def restore_text(text: Any, source: str) -> Any:
    """Invert `redact_text`."""
    if not isinstance(text, str):
        return [restore_text(element, source) for element in text]
    return PLACEHOLDER.sub(lambda match: source[int(match[1]) : int(match[2])] if match[1] else "⟦", text)


def describe_redactions(text: str) -> str:
    """Replace each placeholder with a note, for display without the benchmark's text."""
    return PLACEHOLDER.sub(lambda match: "[quotes the item]" if match[1] else "⟦", text)
