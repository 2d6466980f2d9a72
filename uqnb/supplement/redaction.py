"""Redact local paths and, for blind review, whatever identifies an author; then search for leaks and credentials."""

import getpass
import gzip
import html
import io
import re
import socket
import sys
import tomllib
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import unquote
from zipfile import ZipFile

import pyarrow.parquet as pq
import yaml
from kingfisher_sdk import Scanner

from ..execution.papermill_runner import ANSI_ESCAPE
from ..execution.scaffold import PACKAGE_DIRECTORY, run_git

BASE64_IMAGE = r"[A-Za-z0-9+/]{200,}"  # may contain any name by chance
MATCH_NOTHING = r"(?!)"
SYSTEM_PREFIXES = ("/", "/usr", "/usr/local")
CREDIT_FILES = ("pyproject.toml", "CITATION.cff", "LICENSE", "README.md", "CHANGELOG.md")
UNSEARCHED_SUFFIXES = (".png", ".pdf", ".jpg", "style.css")
PUBLIC_DATASET_PATH = re.compile(r"(results/records/\w+/(?!own-)|uqnb/data/).*\.parquet|site/record-(?!own-)")
# The scanner requires a key's exact format, and the secret beside an AWS key id. These prefixes suffice alone.
PREFIXED_KEY = re.compile(r"\b(?:sk-(?:proj|ant)-[\w-]{20,}|hf_[A-Za-z0-9]{30,}|A[KS]IA[A-Z0-9]{16}\b)")
PUBLIC_HOST = (
    r"localhost\b|127\.|0\.0\.0\.0|api\.openai\.com\b|(?:[\w-]+\.)*(?:example(?:\.\w+)?|test|invalid)(?!\.?[\w-])"
)
# The host of an API, of a URL with a port or no domain, or of a private network. A link to a web page is none of these.
SERVER_ADDRESS = rf"""(?x:
    (?<![\w.-]) (?! {PUBLIC_HOST} )
    (?: (?<=://) (?: [\w.-]+ (?: :\d+ | (?=/v1\b) ) | (?: [\w-]+ | [\d.]+\d ) (?! [\w:@-] | \.\w ) )
      | [\w-]+ (?: \.[\w-]+ ){{2,}} :\d{{4,5}}\b
      | (?<!==) (?: 10\.\d+ | 192\.168 | 172\.(?: 1[6-9] | 2\d | 3[01] ) ) \.\d+\.\d+\b
    )
)"""
BASE_URL = r"""(?i:base[_-]url)["']?[ =:]+["']?\w+://([\w.-]+\w)"""  # Its host is a server's, whatever its form.
ABSOLUTE_PATH = r"""(?x:
    (?: (?<![^\s"'`(\[=,>]) | (?<=\w:) | (?<=file://) )
    /(?! (?: usr | bin | etc | dev | proc | sys | tmp | v1 | api )/ ) [A-Za-z][\w.-]* (?: /[\w.@+=-]*\w )+
)"""
LATEX_UMLAUT = re.compile(r'\\+"(\{?[aeiouAEIOU])')
LATEX_ACCENT = re.compile(r"\\+(?:['`^~=.]|[uvHckrd](?=[ {])) ?")
BRACED_LETTER = re.compile(r"\{\\*(\w[\w\u0308]?)\}")
UMLAUT_DIGRAPHS = str.maketrans(dict(zip("äöüøåÄÖÜØÅ", "ae oe ue oe aa Ae Oe Ue Oe Aa".split(), strict=True)))
UNDECOMPOSED_LETTERS = str.maketrans(dict(zip("øłđıØŁĐßæœ", "o l d i O L D ss ae oe".split(), strict=True)))


class Redactor:
    """What the supplement of the collection at `root` must not reveal. `allowed_names` are globs for exceptions."""

    def __init__(self, root: Path, anonymous: bool, allowed_names: Collection[str] = ()) -> None:
        self.allowed_names = allowed_names
        placeholders = {str(Path.home()): "~", sys.base_prefix: "PYTHON", sys.prefix: "PYTHON", str(root): "."}
        self.placeholders = {path: text for path, text in placeholders.items() if path not in SYSTEM_PREFIXES}
        names = _collect_identifying_names(root) if anonymous else set()
        self.names = {name for name in names if not self._is_allowed(name)}
        self.locations = f"{SERVER_ADDRESS}|{ABSOLUTE_PATH}" if anonymous else MATCH_NOTHING

    def _is_allowed(self, name: str) -> bool:
        return any(fnmatchcase(name.casefold(), glob.casefold()) for glob in self.allowed_names)

    def redact_paths(self, text: str) -> str:
        pattern = f"{BASE64_IMAGE}|{_build_path_pattern(self.placeholders)}"
        return re.sub(pattern, lambda match: self.placeholders.get(match[0], match[0]), text)

    def redact_prose(self, prose: str) -> str:
        """Replace names and locations, except a lone surname: redacting it in someone else's citation would reveal it.

        `find_leaks` reports that surname instead.
        """
        names = [name for name in self.names if not (name.isalpha() and name.istitle())]
        pattern = f"({BASE64_IMAGE})|{self.locations}|(?i:{_build_name_pattern(names)})"
        return re.sub(pattern, lambda match: match[0] if match[1] or self._is_allowed(match[0]) else "anonymous", prose)

    def find_leaks(self, files: Mapping[str, bytes]) -> Iterator[str]:
        """Yield "path: match" for each credential, local path, name or location in `files`.

        A name that is a single word must have its own case or be in capitals, except as the owner in a URL: the user
        "mercury" is not the planet. Such words and locations are ignored in a public data set and the responses to it.
        """
        names = {spelling for name in self.names for spelling in _list_spellings(name)}
        words = {name for name in names if name.isalpha() and (name.islower() or name.istitle())}
        path_pattern = _build_path_pattern(map(_remove_escapes, self.placeholders))
        public_pattern = f"{path_pattern}|(?i:{_build_name_pattern(names - words)})"
        words |= {word.upper() for word in words if word.istitle() and len(word) > 2}
        word_pattern = _build_name_pattern(words)
        full_pattern = f"{public_pattern}|{self.locations}|{word_pattern}|(?i:{word_pattern})(?=/)"
        scanner = Scanner()  # It matches offline. Only Kingfisher's Validator would contact a key's provider.
        for path, content in sorted(files.items()):
            text = f"{path}\n{_extract_text(path, content)}"
            pattern = public_pattern if PUBLIC_DATASET_PATH.match(path) else full_pattern
            matches = {match[0] for spelling in _list_spellings(text) for match in re.finditer(pattern, spelling)}
            yield from (f"{path}: {match}" for match in sorted(matches) if not self._is_allowed(match))
            for secret, description in _find_secrets(scanner, _remove_escapes(text)).items():
                if secret not in self.allowed_names:
                    yield f"{path}: a credential ({description}) that starts with {secret[:4]}"


def _find_secrets(scanner: Scanner, text: str) -> dict[str, str]:
    """Return the description of each credential in `text`."""
    # The scanner's rules are for code, where a key ends at a quote or whitespace.
    spaced_text = re.sub(r"[,)\]}<*|&](?<=[\w-]{20}.)|\.(?!\w)", r" \g<0>", text)
    findings = scanner.scan(spaced_text.encode(errors="replace"))
    secrets = {finding.secret: finding.rule_id.rpartition(".")[2] for finding in findings if finding.visible}
    return dict.fromkeys(PREFIXED_KEY.findall(text), "api-key") | secrets


def _collect_identifying_names(root: Path) -> set[str]:
    """Return the user, the host, git's authors and remotes, and everyone whom the project's own files credit."""
    texts = {path.name: path.read_text() for name in CREDIT_FILES for path in root.glob(name)}
    project = tomllib.loads(texts.get("pyproject.toml", "")).get("project", {})
    citation = yaml.safe_load(texts.get("CITATION.cff", "")) or {}
    log = run_git(root, "log", "--format=Authored-by: %an <%ae>%nCommitted-by: %cn <%ce>%n%B").stdout
    credits = re.findall(r"(?i)\w-by: *([^<\n]*)<([^>\n]*)>", "\n".join([log, *texts.values()]))
    people = [run_git(root, "config", "user.name").stdout, *(person for person, _ in credits)]
    people += re.findall(r"Copyright \(c\) [\d, -]+(.+)", texts.get("LICENSE", ""))
    identifiers = [run_git(root, "config", "user.email").stdout, *(email for _, email in credits)]
    for person in [*project.get("authors", []), *project.get("maintainers", []), *citation.get("authors", [])]:
        people += [person.get("name", ""), f"{person.get('given-names', '')} {person.get('family-names', '')}"]
        identifiers += [person.get(field, "") for field in ("family-names", "email", "affiliation", "orcid")]

    accounts = [getpass.getuser(), socket.gethostname(), socket.gethostname().partition(".")[0]]
    remotes = [line.split()[1] for line in run_git(root, "remote", "--verbose").stdout.splitlines()]
    for url in [*remotes, *project.get("urls", {}).values(), citation.get("repository-code", "")]:
        identifiers += [url, url.removesuffix(".git")]
        accounts += re.findall(r"[\w-]\.\w+[:/]([\w.-]+)/", url)  # the repository's owner
    for path in filter(Path.is_file, root.glob("notebooks/*")):
        hosts = re.findall(BASE_URL, _remove_escapes(path.read_text(errors="replace")))
        identifiers += [host for host in hosts if not re.match(PUBLIC_HOST, host)]
    names = {name.strip() for name in [*people, *map(_extract_surname, people), *identifiers, *accounts]} - {""}

    # A word of uqnb's own code, such as "root", or a two-letter account name identifies nobody.
    code_words = {word for path in PACKAGE_DIRECTORY.rglob("*.py") for word in re.findall(r"\w+", path.read_text())}
    if generic_names := {name for name in names if name.islower() and (name in code_words or len(name) < 3)}:
        print(f"Not redacted, because they are ordinary words: {', '.join(sorted(generic_names))}.")
    return names - generic_names


def _extract_surname(person: str) -> str:
    """Return the surname in "Jane Doe" or "Doe, Jane". A group, such as "The maintainers", has none."""
    *_, last_word = ["", *person.partition(",")[0].split()]
    return last_word if len(last_word) > 1 and last_word[0].isupper() else ""


def _extract_text(name: str, content: bytes) -> str:
    """Return the searchable text of a file, also from inside archives, workbooks and Parquet files."""
    if name.endswith(UNSEARCHED_SUFFIXES):
        return ""
    if name.endswith(".gz"):
        return _extract_text(name.removesuffix(".gz"), gzip.decompress(content))
    if name.endswith((".xlsx", ".zip")):
        with ZipFile(io.BytesIO(content)) as archive:
            return "\n".join(_extract_text(entry_name, archive.read(entry_name)) for entry_name in archive.namelist())
    if name.endswith(".parquet"):
        table = pq.read_table(io.BytesIO(content))
        columns = [column.to_pylist() for column in table.columns if re.search("string|binary", str(column.type))]
        metadata = [value.decode(errors="replace") for value in (table.schema.metadata or {}).values()]
        return "\n".join(map(str, [*table.schema, *metadata, *columns]))
    if name == ".gitignore":  # A leading slash is the repository's root.
        content = re.sub(rb"(?m)^/", b"", content)
    return re.sub(BASE64_IMAGE, "", content.replace(b"\0", b"").decode(errors="replace"))  # UTF-16 has zero bytes.


def _remove_escapes(text: str) -> str:
    """Undo the escapes of JSON, terminals, HTML, URLs, Markdown and LaTeX."""
    text = re.sub(r"\\u([0-9a-f]{4})", lambda match: chr(int(match[1], 16)), text)
    text = re.sub(r"\\[nt](?![a-z]+\{)", " ", ANSI_ESCAPE.sub("", text))
    return unquote(html.unescape(text)).replace("\\", "").replace("{}", "")


def _list_spellings(text: str) -> set[str]:
    """Return `text` without escapes, and in two forms without diacritics, LaTeX's included: as in uber and ueber."""
    accented = BRACED_LETTER.sub(r"\1", LATEX_UMLAUT.sub("\\1\u0308", LATEX_ACCENT.sub("", text)))
    accented = unicodedata.normalize("NFC", _remove_escapes(BRACED_LETTER.sub(r"\1", accented)))  # Braces may nest.
    forms = (unicodedata.normalize("NFD", form) for form in {accented, accented.translate(UMLAUT_DIGRAPHS)})
    return {
        _remove_escapes(text),
        *(re.sub("[\u0300-\u036f]", "", form).translate(UNDECOMPOSED_LETTERS) for form in forms),
    }


def _build_path_pattern(paths: Iterable[str]) -> str:
    """Match any of `paths` as a whole path or a prefix of one, the longest first."""
    patterns = (rf"(?<![\w/.~]){re.escape(path)}(?![\w-])" for path in sorted(paths, key=len, reverse=True))
    return "|".join(patterns) or MATCH_NOTHING


def _build_name_pattern(names: Iterable[str]) -> str:
    """Match any of `names` as whole words, the longest first. A name may span a line break."""
    patterns = (r"\s+".join(map(re.escape, name.split())) for name in sorted(names, key=len, reverse=True))
    return rf"(?<![^\W_])(?:{'|'.join(patterns) or MATCH_NOTHING})(?![^\W_])"
