"""Paper A's rule: two answers match when their token F1 reaches a threshold.

It is lenient: "30 days" matches "7 days". The reproduction's records depend on every detail of this module.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache

from .normalization import normalize_text

THRESHOLD = 0.25  # The paper's value, for both grading and clustering.
ARTICLES = {"a", "an", "the"}
# French, Spanish, Italian, Portuguese, German and Dutch. They may be words in English too, and so are not dropped.
OTHER_ARTICLES = re.compile("le|la|les|un|une|el|los|las|una|il|lo|gli|o|os|um|uma|der|die|das|ein|eine|de|het|een")
CJK_CHARACTER = re.compile(r"[\u1100-\u11ff\u3040-\u30ff\u3400-\u9fff]")  # Hangul jamo, kana and Han.
# Punctuation that changes the value: 3.5, 1/2, 3:15, 2-1, -40, .5, C++ and C#.
SIGNIFICANT_PUNCTUATION = re.compile(r"((?<=\d)[./:-](?=\d)|(?<![\w.])[-.](?=\d)|(?<=[a-z])[+#]+(?!\w))")


@lru_cache(maxsize=2**16)
def tokenize_words(text: str) -> tuple[str, ...]:
    """Split `text` on whitespace, without case, accents, punctuation or articles."""
    parts = SIGNIFICANT_PUNCTUATION.split(re.sub("[−–]", "-", normalize_text(text)))
    parts[::2] = map(_remove_punctuation, parts[::2])  # The odd indices hold the significant punctuation.
    return tuple(word for word in "".join(parts).split() if word not in ARTICLES)


def _remove_punctuation(text: str) -> str:
    return "".join(character for character in text if unicodedata.category(character)[0] not in "PS")


def _get_tokens(text: str) -> tuple[str, ...]:
    """Return the words of `text`, or `text` itself if it has none, as for "A" or "+"."""
    return tokenize_words(text) or (text.strip().casefold().removesuffix("."),)


def _are_tokens_equal(first: Sequence[str], second: Sequence[str]) -> bool:
    """Compare token sequences, ignoring spacing in Korean, Chinese and Japanese."""
    joined = "".join(first)
    return first == second or (joined == "".join(second) and bool(CJK_CHARACTER.search(joined)))


def _compute_token_f1(first: Sequence[str], second: Sequence[str]) -> float:
    if first and _are_tokens_equal(first, second):
        return 1.0
    if not (shared := set(first).intersection(second)):
        return 0.0
    if first[1:] and second[1:] and shared == {first[0]} == {second[0]} and OTHER_ARTICLES.fullmatch(first[0]):
        return 0.0  # "la Seine" is not "la Loire"
    return 2 * (Counter(first) & Counter(second)).total() / (len(first) + len(second))


def compute_f1(first: str, second: str) -> float:
    """Return the token F1 of two strings, counting repeated words."""
    return _compute_token_f1(_get_tokens(first), _get_tokens(second))


def is_exact_match(response: str, labels: Iterable[str]) -> bool:
    return any(_are_tokens_equal(_get_tokens(response), _get_tokens(label)) for label in labels)


def compute_best_f1(response: str, labels: Iterable[str], ignored_text: str = "") -> float:
    """Return the highest F1 of `response` with any label, without the words of `ignored_text`."""
    ignored_words = tokenize_words(ignored_text)

    def filter_tokens(text: str) -> list[str]:
        return [token for token in _get_tokens(text) if token not in ignored_words]

    response_tokens = filter_tokens(response)
    return max((_compute_token_f1(response_tokens, filter_tokens(label)) for label in labels), default=0.0)


def cluster_responses(responses: Sequence[str], tau: float = THRESHOLD, ignored_text: str = "") -> list[int]:
    """Return each response's cluster index: that of the first representative with an F1 of at least `tau`.

    Order `responses` by descending probability. The words of `ignored_text` are removed, unless no others remain.
    """
    if ignored_words := tokenize_words(ignored_text):
        responses = [
            " ".join(word for word in tokenize_words(response) if word not in ignored_words) or response
            for response in responses
        ]
    representatives: list[str] = []
    cluster_indices = []
    for response in responses:
        matches = (index for index, other in enumerate(representatives) if compute_f1(response, other) >= tau)
        cluster_index = next(matches, len(representatives))
        if cluster_index == len(representatives):
            representatives.append(response)
        cluster_indices.append(cluster_index)
    return cluster_indices
