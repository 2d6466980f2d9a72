"""The default rule: a response matches when it is a gold answer, or a shorter form of one, among allowed words.

A word outside the gold answer must be a function word or come from the question, so an unknown word, unit or symbol
always prevents a match. The word lists hold nouns in the singular.
"""

import re
from collections import defaultdict
from functools import lru_cache
from itertools import product

from .normalization import FUNCTION_WORDS, MONTH, PHRASE_BREAK, SYNONYMS, Tokens, normalize_text, tokenize_answer
from .values import are_expressions_equal, are_quantities_equal

# These change an answer's meaning, so a response may not borrow them from the question, nor a short form omit them.
QUALIFIERS = frozenset(
    "not no non never neither nor except without or than before after over under above below "
    "不 没 非 或 nicht pas".split()
)
# A gold answer that starts with one of these needs it: Virginia is not West Virginia, nor Red the Red Sea.
NAME_PREFIXES = frozenset(
    "north south east west northern southern eastern western central new old upper lower great little equatorial "
    "papua democratic vice red white blue black green yellow dead".split()
)
TITLES = frozenset(
    "sir dame lord lady dr doctor professor mr mrs ms president king queen emperor pope general captain senator".split()
)
# A response may omit these from a name: the Narva is the Narva River.
CATEGORY_NOUNS = TITLES | frozenset(
    "river lake mountain sea ocean island desert county province empire dynasty planet language company corporation "
    "inc ltd fc club team band tree gas gland muscle bone system region area period surname origin".split()
)
# A question with one of these asks for a person, whose surname is then enough.
PERSON_CUES = frozenset(
    "who whom whose person man woman author writer novelist poet playwright painter artist sculptor architect composer "
    "singer musician actor actress director scientist physicist chemist biologist mathematician astronomer philosopher "
    "economist inventor explorer astronaut president minister leader founder player athlete character".split()
)
# These distinguish a person from a relative of the same name.
GENERATIONAL_NAMES = frozenset("jr sr junior senior elder younger quincy".split())
BOOLEAN_SYNONYMS = {"yes": "true", "true": "yes", "no": "false", "false": "no"}
DATE = re.compile(rf"(?:\d\d? )?{MONTH} \d{{3,4}}")
# The parts of a gold answer that suffice, each with the word that the question must have.
COARSER_PARTS = [
    # 8 legs
    ("many", r"^([\d,.]+|two|three|four|five|six|seven|eight|nine|ten) (?!hundred|thousand|\w+illion|dozen)[a-z -]+$"),
    ("", r"^[$€£₹₱] ?(\d.*)"),  # $39 million
    ("when", r"^(?:[a-z]+ )?(\d{4}) ?(?:[-–]|to|until) ?\d{2,4}$"),  # 1985–1993
    ("who", r"(?:^|, |\band )([A-Z][\w.]+(?: [A-Z][\w.]+)+)(?=,? and |, [A-Z]\w+ [A-Z]|$)"),  # One of several people
    ("where", r"^([^,\d]+),[^,\d]+$"),  # Baltimore, Maryland
    ("where", r"^[^,\d]+,([^,\d]+)$"),
    ("", r"^((?:[Tt]he |an? |in |during )?+[^\W\d]+ [\w ]+?) (?:in|of|at|on) "),  # Wembley Stadium in London
    # the British band Argent
    ("", r"^(?!.*\b(?:of|and|by|to|from|near|outside)\b).*(?:\b[a-z]{4,}(?<!ern)|President) ((?:[A-Z][\w.]++ ?)+)$"),
    ("", r"^(.*\w{2}.*) \([^()]*\)$"),  # copper (Cu)
]
MAX_SENTENCE_LENGTH = 80  # In tokens. A longer response must be the gold answer and nothing more.
# Text that normalization may respell from its first letters on: symbols, abbreviations and numbers.
RESPELLED = re.compile(
    r"[^a-z ,-]|\b(?:zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twel|twen|thir|fif|fort[yi]|hundred"
    r"|thousand|[mb]illion|first|second|half|twice|dozen|yes|no|true|false"
    rf"|(?:us|[a-z]|{'|'.join(filter(str.isalpha, SYNONYMS))})\b)"
)


def _join_tokens(tokens: Tokens) -> str:
    """Concatenate words, so that "ice skater" equals "iceskater". Numbers stay separate."""
    return re.sub(r"(?<=[^\W\d]) (?=[^\W\d])", "", " ".join(token for token in tokens if token != PHRASE_BREAK))


def _is_word(token: str) -> bool:
    """Return False for a number, a symbol or a variable."""
    return token.isalpha() and (len(token) > 1 or token > "\u3000")


def _strip_words(tokens: Tokens, words: frozenset[str]) -> Tokens:
    indices = [index for index, token in enumerate(tokens) if token not in words]
    return tokens[indices[0] : indices[-1] + 1] if indices else ()


# The gold answer's forms


@lru_cache(maxsize=2**16)
def get_short_forms(text: str, question: str) -> tuple[Tokens, ...]:
    """Return the answer in `text`, then its shorter forms that name the same thing: "Narva" for the Narva River."""
    question_tokens = frozenset(tokenize_answer(question))
    answer = _strip_words(tokenize_answer(text), FUNCTION_WORDS)
    question_words = frozenset(filter(_is_word, question_tokens)) - QUALIFIERS - NAME_PREFIXES
    forms = [_strip_words(answer, FUNCTION_WORDS | words) for words in (question_words, CATEGORY_NOUNS)]
    name = _strip_words(answer, TITLES)
    if not PERSON_CUES.isdisjoint(question_tokens) and _is_personal_name(name, text):
        initials = tuple(word[0] for word in name[:-1])
        forms += [name[-1:], (*initials, name[-1]), (name[0], *initials[1:], name[-1]), (name[0], name[-1])]
    return answer, *(form for form in forms if not (question_tokens | NAME_PREFIXES).issuperset(form))


def _is_personal_name(name: Tokens, text: str) -> bool:
    other_words = FUNCTION_WORDS | QUALIFIERS | GENERATIONAL_NAMES | {"and"}
    is_name = 2 <= len(name) <= 5 and all(token.isalpha() and token not in other_words for token in name)
    ends_in_common_noun = re.search(r" [a-z]+\W*$", text)
    return is_name and name[0] not in NAME_PREFIXES and _is_word(name[-1]) and not ends_in_common_noun


def _get_coarser_forms(text: str, question: str) -> list[Tokens]:
    """Return the less specific parts of a gold answer that still answer `question`: 1945 for 8 May 1945."""
    cues, answer = frozenset(tokenize_answer(question)), get_short_forms(text, question)[0]
    if not question:  # It may ask for a person.
        return list(get_short_forms(text, "who"))
    if DATE.fullmatch(" ".join(answer)):
        return [answer[-1:], answer[-2:]] if cues & {"when", "year"} and not cues & {"date", "day", "month"} else []
    if not QUALIFIERS.isdisjoint(answer):
        return []
    parts = [part for cue, pattern in COARSER_PARTS if not cue or cue in cues for part in re.findall(pattern, text)]
    return [form for part in parts if not cues.issuperset(form := get_short_forms(part, question)[0])]


# The response's spans


@lru_cache(maxsize=2**12)
def _get_answer_spans(response: str, context: frozenset[str]) -> list[tuple[Tokens, bool]]:
    """Return each span of `response` that has only allowed tokens around it, and whether a noun precedes it."""
    tokens, allowed = tokenize_answer(response), FUNCTION_WORDS | context
    if len(tokens) > MAX_SENTENCE_LENGTH:
        return []
    # An adjacent number, symbol or "and" would be part of the answer, even if the question has it.
    neighbors = {token for token in allowed if _is_word(token)} - {"and"}
    starts, stops = [], []
    for index in range(len(tokens) + 1):
        before, after = (
            [token for token in side if token != PHRASE_BREAK] for side in (tokens[:index], tokens[index:])
        )
        is_calculation = before[-1:] == ["="] and all(
            token in allowed or re.fullmatch(r"[-+*/^()=\d.]+|[a-z]", token) for token in before
        )
        if is_calculation or (allowed.issuperset(before) and neighbors.issuperset(before[-1:])):
            starts.append(index)
        if allowed.issuperset(after) and neighbors.issuperset(after[:1]):
            stops.append(index)
    return [
        (tokens[start:stop], start > 0 and tokens[start - 1] not in FUNCTION_WORDS | TITLES | {"="})
        for start, stop in product(starts, stops)
        if start < stop and PHRASE_BREAK not in (tokens[start], tokens[stop - 1])
    ]


def _get_context(answer: Tokens, question: str) -> frozenset[str]:
    """Return the tokens besides function words that may surround `answer`."""
    tokens = tokenize_answer(question)
    if "or" in tokens and _contains_tokens(tokens, answer):  # The question's other alternatives are other answers.
        stem = tokens[: tokens.index(PHRASE_BREAK)] if PHRASE_BREAK in tokens else ()
        tokens = () if "or" in stem else stem
    extra_words = {"not"} if answer in (("no",), ("false",)) else set()  # "No, it is not."
    return frozenset(tokens) - QUALIFIERS | extra_words | (TITLES if PERSON_CUES.intersection(tokens) else set())


def _contains_tokens(tokens: Tokens, part: Tokens) -> bool:
    return bool(part) and f" {' '.join(part)} " in f" {' '.join(tokens)} "


def _remove_detail(span: Tokens) -> list[Tokens]:
    """Return `span`, and `span` without a day, a month, a year or a middle initial."""
    if DATE.fullmatch(" ".join(span)):
        return [span, span[-2:], span[-1:], span[:-1] if len(span) == 3 else span]
    has_initial = len(span) == 3 and _is_word(span[0]) and re.fullmatch("[b-w]", span[1]) and _is_word(span[2])
    return [span, span[::2]] if has_initial else [span]


# Matching


def is_same_text(first: str, second: str) -> bool:
    """Return whether two texts are equal after normalization, or as quantities or mathematical expressions."""
    tokens = [_strip_words(tokenize_answer(text), frozenset(PHRASE_BREAK)) for text in (first, second)]
    if not all(tokens):  # Such as "The" or "?".
        return first.casefold().split() == second.casefold().split()
    return _are_tokens_equal(*tokens) or are_expressions_equal(first, second)


def _are_tokens_equal(first: Tokens, second: Tokens) -> bool:
    return bool(second) and (_join_tokens(first) == _join_tokens(second) or are_quantities_equal(first, second))


def matches_answer(response: str, text: str, question: str, is_gold: bool) -> bool:
    """Return whether `response` gives the answer in `text`. Only for a gold answer may its precision differ."""
    answer, *forms = get_short_forms(text, question)
    if is_gold:
        forms += [*_get_coarser_forms(text, question), tuple(BOOLEAN_SYNONYMS.get(" ".join(answer), "").split())]
    for span, follows_noun in _get_answer_spans(response, _get_context(answer, question)):
        if any(_are_tokens_equal(variant, answer) for variant in (_remove_detail(span) if is_gold else [span])):
            return True
        # If the question names Janet, "Janet Jackson" is still not a form of Michael Jackson.
        if not follows_noun and any(_are_tokens_equal(span, form) for form in forms):
            return True
    return is_same_text(response, text)


def mentions_answer(response: str, text: str, question: str) -> bool:
    return any(_contains_tokens(tokenize_answer(response), form) for form in get_short_forms(text, question))


# An index, so that a question with thousands of gold answers tokenizes only a few.


def select_candidates(response: str, answers: tuple[str, ...]) -> list[str]:
    """Return the `answers` that can match `response`: those with a word that starts like one of its words."""
    index = _index_answers(answers)
    return list({answer: None for key in _get_index_keys(response) for answer in index.get(key, ())})


@lru_cache(maxsize=64)
def _index_answers(answers: tuple[str, ...]) -> dict[str, list[str]]:
    index = defaultdict(list)
    for answer in answers:
        for key in _get_index_keys(answer):
            index[key].append(answer)
    return index


def _get_index_keys(text: str) -> set[str]:
    """Return the first three letters of each word. Numbers, symbols, letters and booleans have the key ""."""
    folded = normalize_text(text) if not text.isascii() else text.lower()
    words = tokenize_answer(text) if RESPELLED.search(folded) else folded.replace("-", " ").split()
    keys = {
        word[:3].lower() if _is_word(word) and word not in BOOLEAN_SYNONYMS else "" for word in words if word != ","
    }
    return keys | {"".join(words)[:3].lower()}
