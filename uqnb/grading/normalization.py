"""Rewrite an answer in canonical spelling, and tokenize it. Every unknown word or symbol remains a token.

"About 5½ kg, on May 8th, 1945" has the tokens "about", "5.5", "kg", ",", "on", "8", "may" and "1945".
"""

import re
import unicodedata
from collections.abc import Callable
from decimal import Context
from fractions import Fraction
from functools import lru_cache

from text_to_num import alpha2digit

type Tokens = tuple[str, ...]
type Rewrites = list[tuple[str, str | Callable[[re.Match[str]], str]]]

PHRASE_BREAK = ","  # The token for any punctuation that ends a phrase.
# A response may have these around its answer. None can negate, restrict or extend the answer.
FUNCTION_WORDS = frozenset(
    ", is are was were be been has have had do does did can of in on at by for from to as with it its this that "
    "these there they their he his she her you about around approximately roughly circa since during called named "
    "known located answer correct think believe probably 是 的 在 为 は".split()
)
SYNONYMS = {
    **{"st": "saint", "mt": "mountain", "mount": "mountain", "uk": "united kingdom", "usa": "united state"},
    **{"grey": "gray", "aluminium": "aluminum", "the": "", "an": "", "&": "and", "×": "*", "pi": "π"},
    **{"%": "percent", "°": "degree", "$": "dollar", "usd": "dollar", "€": "euro", "eur": "euro", "£": "gbp"},
    **{"bce": "bc", "ce": "ad"},
    **{
        numeral: str(value)
        for value, numeral in enumerate(
            "ii iii iv v vi vii viii ix x xi xii xiii xiv xv xvi xvii xviii xix xx".split(), 2
        )
        if numeral[1:]
    },
}
MONTHS = "january february march april may june july august september october november december".split()
MONTH = f"(?:{'|'.join(MONTHS)})"
EXPONENTS = {
    "hundred": 2,
    "thousand": 3,
    "million": 6,
    "billion": 9,
    "trillion": 12,
    "万": 4,
    "萬": 4,
    "亿": 8,
    "億": 8,
}

ACCENTS = re.compile(r"(?<=[a-zα-ω])[\u0300-\u036f]+")  # In other scripts, marks are significant.
# Latin letters that Unicode does not decompose.
LATIN_TO_ASCII = str.maketrans(dict(zip("łøđðħŧı", "loddhti", strict=True)) | {"æ": "ae", "œ": "oe", "þ": "th"})

# NFKC would turn 2³ into 23, and 5½ into 51/2.
UNICODE_REWRITES: Rewrites = [(r"[⁻⁰¹²³⁴⁵⁶⁷⁸⁹]+", r"^\g<0>"), (r"[¼½¾⅐-⅞]", r" \g<0>"), ("º", "°"), ("´", "'")]
SPELLING_REWRITES: Rewrites = [
    # Punctuation variants
    (r"\s+", " "),
    (r"[−‐‑‒–]", "-"),
    (r"—| - (?=[a-z]{2})", ", "),
    (r"[’‘]", "'"),
    ("⁄", "/"),
    (r"<=|\\leq?\b", "≤"),
    (r">=|\\geq?\b", "≥"),
    (r"!=|\\neq?\b", "≠"),
    # LaTeX and Markdown
    (r"\{,\}", ","),
    (r"\\(?:text|textbf|mathrm|boxed)\{([^{}]*)\}", r" \1"),
    (r"\\(?:left|right|[()\[\],;! ])|\\(?=[%$])|`", ""),
    (r"(?<!\S)\$+([^$]+)(?<! )\$+(?!\d)", r"\1"),
    (r"\\[dt]?frac(?:\{(\d+)\}|(\d))(?:\{(\d+)\}|(\d))", r" \1\2/\3\4"),
    (r"- (?=\d+/)", "-"),
    (r"\^\{?\\circ\}?", "°"),
    (r"\\?sqrt", "√"),
    (r"\\(?:times|cdot)", "*"),
    (r"\\pi\b", "π"),
    (r"(?<=[√^])[{(](-?\d+|[a-z])[})]", r"\1"),
    (r"(?<=\w)\*\*(?=\d)", "^"),
    (r"\*\*|(?<!\S)\*(?=\w)|(?<=\w)\*(?!\S)|^[*•] |^- (?=[a-z]{2})", ""),
    # Prose punctuation. In mathematics, brackets, hyphens and "!" remain tokens.
    (r"(?<!\S)\((\w|[^()+*/^=]*[^\W\d]{2}[^()+*/^=]*|\d+)\)", r", \1,"),
    (r"(?<=[^\W\d]{2})!", "."),
    (r"(?:(?<=[a-zà-ÿ]{2})|(?<=(?-i:[A-Z])))-(?=\w)|(?<=\w)-(?=[^\W\d]{2})|(?<=[a-z]{3})/(?=[a-z]{3})", " "),
    # Apostrophes, abbreviations and articles
    (r"n't\b", " not"),
    (r"\b(it|that|he|she)'s\b", r"\1 is"),
    (r"(?<=\w\w)'s\b|\b(?:l|d|dell|all)'(?=\w)|(?<![\w)])'|(?<=[a-z])'(?=\w)|(?<=\w\w)'|[“”«»「」]|\"", ""),
    (r"\b([a-z]|st|mt|dr|mr|mrs|ms)\.(?= ?[^\W\d])", r"\1 "),
    (r"\bno\. ?(?=\d)", "number "),
    (r"\bunited states of america\b|\bu s(?: a)?\b|(?<=the )us\b|(?-i:\bUS\b)", "usa"),
    (r"\bu k\b", "uk"),
    (r"\bb c(?: e)?\b", "bc"),
    (r"\b(a|b|ab|o) positive\b", r"\1+"),
    (r"\b(a|b|ab|o) negative\b", r"\1-"),
    (r"\b([a-g]) sharp\b", r"\1#"),
    (r"(?:^ ?a|(?<!vitamin)(?<!hepatitis) (?-i:a)) (?!(?:major|minor|flat|is|or|and|to)\b)(?=\w\w)", " the "),
    (r"\bwill be\b", "is"),
    (r"\bi (?=think|believe)", ""),
    (r"\bnew york city\b", "new york"),
    (r"(?-i:(?<=[a-z])(?<![Tt]he) City\b)", "city"),  # Kansas City is one name, even if the question has "city".
    (r"(?<=\w)(?:입니다|이다|이에요|예요|였다|였습니다|です)\b", ""),  # Korean and Japanese copulas
    # British and American spelling
    (r"(?<=\w{3})our(?=s?\b)", "or"),
    (r"(?<=\w{2})tre(?=s?\b)", "ter"),
    (r"(?<=\w{3})is(?=e[sd]?\b|ation)", "iz"),
    ("sulph", "sulf"),
    # Number words that text2num misreads or ignores
    (r"\bno one\b", "nobody"),
    (r"(?:(?<=\d)|(?<=\bone)|(?<=\bper)) ?second\b", " seconds"),
    (r"\b(?:the|one) dozen\b", "12"),
    (r"\bthe (?=(?:hundred|thousand|million|billion)\b)", "one "),
    (r"\b(?:the|one) half\b|^half$", "1/2"),
    (r"\bone quarter\b", "1/4"),
    (r"\btwice\b", "2 times"),
    (r"(?<=[a-z]{2}) ([iv])(?=$|[,.]| of\b)", lambda match: " 1" if match[1] in "iI" else " 5"),
    *((rf"(?<=\d) ?{word}(?![a-z])", f"e{exponent}") for word, exponent in EXPONENTS.items()),
]
NUMBER_REWRITES: Rewrites = [
    (r"\b(?:minus|negative) (?=\d)", "-"),
    (r"(?<=\d) and (?=\d/\d)", " "),
    (r"\b(\d) (?:quarters|4ths)\b", r"\1/4"),
    (r"\b(\d) (\d+)(?:rd|th)s\b", r"\1/\2"),
    (r"\b1 3rd\b", "1/3"),
    (r"(?<=\d)(?:st|nd|rd|th)\b", ""),
    (r"(?<=\d) ?[x*×] ?10\^(?=-?\d)", "e"),
    (r"(?<=\d):00(?= ?[ap] ?m\b)| 00:00:00\b", ""),
    (r"(?<=\d) ?([ap]) ?m\b", lambda match: f" {match[1].lower()}m"),
    # Dates become day, month, year. An ambiguous one, such as 01/02/2024, equals only itself.
    (r"\b(jan|feb|mar|apr|jun|jul|aug|sep|oct|nov|dec)t?\.?(?= \d)", lambda match: _expand_month(match[1])),
    (r"\b(\d{4})[-/](0?[1-9]|1[0-2])[-/]0?(\d\d?)\b", lambda match: _format_date(*match.group(3, 2, 1))),
    (r"\b(1[3-9]|[23]\d)[-/.](0?[1-9]|1[0-2])[-/.](\d{4})\b", lambda match: _format_date(*match.group(1, 2, 3))),
    (r"\b(0?[1-9]|1[0-2])[-/.](1[3-9]|[23]\d)[-/.](\d{4})\b", lambda match: _format_date(*match.group(2, 1, 3))),
    (rf"\b({MONTH}) (?:the )?0?(\d\d?)\b(?:, ?(?=\d{{4}}))?", r"\2 \1 "),
    (rf"\b0?(\d\d?) (?:of )?({MONTH})\b", r"\1 \2"),
    (rf"\b({MONTH})(?:,| of) (?=\d{{4}})", r"\1 "),
    # Ranges
    (r"\bbetween (\d[\d,.]*) and (?=\d)|\b(\d[\d,.]*) ?(?:-|to|until) ?(?=\$?\d)", r"\1\2~"),
    (r"\b(\d\d)(\d\d)~(\d\d)\b", r"\1\2~\1\3"),
    # Units follow their number.
    (r"([$€£¥])(\d(?:[\d,.e]*\d)?)", r"\2\1"),
    (r"\bper cent\b", "%"),
    (r"(?:°|\bdegrees?) ?(c|f)(?:elsius|entigrade|ahrenheit)?\b", lambda match: f" deg{match[1].upper()}"),
    (r"\b(?:square|sq\.?) (k?m|ft|feet|miles?|(?:kilo|centi)?meters?)\b", r"\1^2"),
]
# A code, such as 007, 3:15, 1.2.3 or the 1990s, is not a number.
TOKEN_PATTERN = re.compile(
    r"""  (?P<code> \d+(?:[./]\d+){2,}(?!,?\d) | \d+(?::\d+)+ | 0\d+ | \d{3}0s\b | \d[\d,./]{40,} )
        | (?P<number> (?:(?<![A-Za-z\dπ)\]}])(?<!\d\ )-)?
            (?: (?:\d+\ )?\d+/[1-9]\d*(?![\d^]|\.\d)
              | (?: \d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?          # 1,250.50
                  | \d{1,3}(?:\.\d{3})+,\d+                     # 1.250,50
                  | [1-9]\d{0,2}(?:\ \d{3})+(?![,.]?\d)         # 1 250
                  | (?<![\d,(\[])\d+,\d{1,2}(?![\d)\]]|,\d)     # 2,5
                  | \d+(?:\.\d+)? | (?<![\w.])\.\d+ ) (?:e[-+]?\d{1,2}(?!\d))? ) )
        # Case distinguishes 5 mW from 5 MW, and CO from Co.
        | (?P<symbol> (?:(?<=\d)|(?<=\d\ )) (?:[mMP][A-Za-z]?|[mM][A-Z][a-z]|[kKGT][bB]|[kG][A-Z][a-z]?|[JKLNVW]|Hz)\b
                    | deg[CF]\b | \b(?!NO|IN|SO|BC|II)[BCHINPS][BCFINOSU](?![A-Za-z]) | \\[A-Za-z]+ )
        | (?P<break> [,.;:?。、] )
        | (?P<word> [\u3040-\u30ff\u3400-\u9fff]
                  | (?:[^\W\d_\u3040-\u30ff\u3400-\u9fff]|[\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0eff])+
                  | \S )""",
    re.VERBOSE,
)


def normalize_text(text: str) -> str:
    """Remove case and accents."""
    return ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold().translate(LATIN_TO_ASCII))


def normalize_answer(text: str) -> str:
    """Rewrite `text` in canonical spelling: "Twenty-one **square metres**" becomes "21 meters^2"."""
    text = text.encode(errors="backslashreplace").decode()  # text2num raises on a lone surrogate.
    text = apply_rewrites(unicodedata.normalize("NFKC", apply_rewrites(text, UNICODE_REWRITES)), SPELLING_REWRITES)
    return apply_rewrites(alpha2digit(text, "en", threshold=0), NUMBER_REWRITES)


def apply_rewrites(text: str, rewrites: Rewrites) -> str:
    for pattern, replacement in rewrites:
        text = re.sub(pattern, replacement, text.strip(), flags=re.IGNORECASE)
    return text


def _expand_month(abbreviation: str) -> str:
    return next((month for month in MONTHS if month.startswith(abbreviation.casefold())), abbreviation)


def _format_date(day: str, month: str, year: str) -> str:
    return f"{day} {MONTHS[int(month) - 1]} {year}"


@lru_cache(maxsize=2**16)
def tokenize_answer(text: str) -> Tokens:
    tokens = [PHRASE_BREAK]
    for match in TOKEN_PATTERN.finditer(normalize_answer(text)):
        if match["number"]:
            follows_name = tokens[-1].isalpha() and tokens[-1] not in FUNCTION_WORDS
            is_version = follows_name and re.fullmatch(r"\d+\.\d+0", match[0])  # Python 3.10
            tokens.append(match[0] if is_version else _normalize_number(match[0]))
        elif match["word"]:
            # Accents distinguish short words, such as "año" and "ano", but not the first word of São Paulo.
            is_short_last_word = len(match[0]) <= 3 and not re.match(r" \w", match.string[match.end() :])
            word = unicodedata.normalize("NFC", match[0].casefold() if is_short_last_word else normalize_text(match[0]))
            tokens += SYNONYMS.get(word, _stem_plural(word)).split()
        else:
            tokens.append(PHRASE_BREAK if match["break"] else match[0])
    return tuple(tokens[1:])


def _stem_plural(word: str) -> str:
    """Return the stem that a regular plural and its singular have in common."""
    if len(word) < 4 or word in FUNCTION_WORDS:
        return word
    word = re.sub(r"(?<=\w[^aeiou])ies?$", "y", word)
    return re.sub(r"(?:(?<=ss)|(?<=[cs]h)|(?<=x)|(?<=to))es$|(?<![su])s$", "", word)


def _normalize_number(text: str) -> str:
    """Return the value of `text` as a decimal. A reducible improper fraction, such as 120/80, is not a value."""
    if re.search(r"\.\d+,|,\d\d?(?!\d)|^-?0,", text):  # A decimal comma.
        text = text.replace(".", "").replace(",", ".")
    parts = text.lstrip("-").split() if "/" in text else [re.sub("[-, ](?<!e-)", "", text)]
    value = sum(map(Fraction, parts), Fraction(0)) * (-1 if text.startswith("-") else 1)
    if re.fullmatch(r"\d+/\d+", text) and value >= 1 and str(value) != text:
        return text
    context = Context(prec=50)
    return f"{context.divide(value.numerator, value.denominator).normalize(context):f}"


def is_numeric(token: str) -> bool:
    return bool(re.fullmatch(r"-?(?!0\d)\d{1,100}(?:\.\d{1,150})?", token))
