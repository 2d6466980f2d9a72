"""The search for credentials, names and locations. The supplement packs this file, so each is built from parts."""

import io
import json
import random
import string
import subprocess
from pathlib import Path

import pandas as pd
import pytest

from uqnb.execution.scaffold import list_collection_files
from uqnb.supplement.redaction import Redactor

ROOT = Path(__file__).parents[1]
AUTHORS = ["Anna Zq" + "müller", "Fran Zq" + "šimçek", "Pat Zq" + "łøß", "Kim Zq" + "schroeder"]
LOCATIONS = [
    first + second
    for first, second in [
        ("http:/", "/gpu7.lab42.edu:" + "8000/v1"),
        ("https:", "//llm.lab42.edu/v1"),
        ("http:/", "/lab42"),
        ("http:/", "/203.0.113.42/chat"),
        ("gpu7.lab42.edu:", "8000"),
        ("192.168.", "42.7"),
        ("/", "scratch/lab42"),
        ("file:///", "gpfs/lab42/run"),
    ]
]


def build_fake_key(prefix, length, alphabet=string.ascii_letters + string.digits):
    """Return `prefix` and `length` characters that start with FAKE. The scanner ignores a key of low entropy."""
    return f"{prefix}FAKE{''.join(random.Random(0).choices(alphabet, k=length - 4))}"


FAKE_KEYS = {
    "openai": build_fake_key("sk-proj-", 74) + build_fake_key("T3Blbk" + "FJ", 74),
    "openai-truncated": build_fake_key("sk-proj-", 40),
    "anthropic": build_fake_key("sk-ant-api03-", 93) + "AA",
    "hugging-face": build_fake_key("hf_", 34, string.ascii_letters),
    "github": build_fake_key("ghp_", 36),
    "github-fine-grained": build_fake_key("github_pat_", 82),
    "aws": build_fake_key("AKIA", 16, string.ascii_uppercase),
    "google": build_fake_key("AIza", 35),
    "groq": build_fake_key("gsk_", 52),
}


def serialize_parquet(frame):
    frame.to_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


def find_leaking_paths(redactor, files):
    contents = {path: text.encode() if isinstance(text, str) else text for path, text in files.items()}
    return {leak.partition(": ")[0] for leak in redactor.find_leaks(contents)}


@pytest.fixture
def redactor(tmp_path):
    """Return the anonymous redactor of a repository whose only commit has `AUTHORS` as co-authors."""
    trailers = "\n".join(f"Co-authored-by: {name} <zq{index}@example.org>" for index, name in enumerate(AUTHORS))
    identity = ["-c", "user.name=Zq" + "first", "-c", "user.email=zq@example.org"]
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    subprocess.run(
        ["git", *identity, "commit", "-q", "--allow-empty", "-m", f"Add\n\n{trailers}"], cwd=tmp_path, check=True
    )
    return Redactor(tmp_path, anonymous=True)


def test_find_leaks_reports_each_kind_of_key_without_printing_it(tmp_path):
    files = {}
    for name, key in FAKE_KEYS.items():
        files[f"{name}.ipynb"] = json.dumps({"source": f'connect("{key}")\n'}).encode()
        files[f"{name}.md"] = f"Use {key}, then wait.".encode()
        files[f"{name}.html"] = f"<p>{key}</p>".encode()
        files[f"results/records/samples/public/{name}.parquet"] = serialize_parquet(pd.DataFrame({"a": [[f"{key}."]]}))
    leaks = list(Redactor(tmp_path, anonymous=False, allowed_names=["*"]).find_leaks(files))
    assert {leak.partition(": ")[0] for leak in leaks} == set(files) and "FAKE" not in "".join(leaks)
    assert not list(Redactor(tmp_path, anonymous=False, allowed_names=FAKE_KEYS.values()).find_leaks(files))


def test_find_leaks_reports_each_spelling_of_co_authors_surname(redactor):
    endings = ["müller", "MÜLLER", "mueller", "MUELLER", "muller", "mu\u0308ller", "m&uuml;ller", "schröder"]
    endings += [r"m{\"u}ller", r"m\"uller", r"m\"{u}ller", r"m{\"{u}}ller", r"{\v{s}}im\c{c}ek", r"\v sim{\c c}ek"]
    endings += ["simcek", r"{\l}{\o}{\ss}", "loss"]
    spellings = [("ZQ" if ending.isupper() else "Zq") + ending for ending in endings]
    files = {f"{index}.bib": f"author = {{{spelling}, A.}}" for index, spelling in enumerate(spellings)}
    files |= {f"{path}.ipynb": json.dumps(text) for path, text in files.items()}
    assert find_leaking_paths(redactor, files | {"other.bib": "Zq" + "miller, Zq" + "muellers"}) == set(files)


def test_find_leaks_reports_name_in_parquet_schema(redactor):
    surname = AUTHORS[0].split()[1]
    annotated = pd.DataFrame({"a": [1]})
    annotated.attrs["owner"] = surname
    frames = [pd.DataFrame({f"{surname}_label": [1]}), pd.DataFrame({"a": [{surname: 1}]}), annotated]
    files = {f"data/{index}.parquet": serialize_parquet(frame) for index, frame in enumerate(frames)}
    assert find_leaking_paths(redactor, files) == set(files)


def test_locations_are_replaced_in_prose_and_reported_in_code(redactor, tmp_path):
    for location in LOCATIONS:
        assert "42" not in redactor.redact_prose(f"It ran on {location}."), location
    files = {f"{index}.ipynb": json.dumps(f'source = "{location}"') for index, location in enumerate(LOCATIONS)}
    assert find_leaking_paths(redactor, files) == set(files)
    assert not find_leaking_paths(Redactor(tmp_path, anonymous=False), files)
    assert not find_leaking_paths(Redactor(tmp_path, anonymous=True, allowed_names=["*42*"]), files)


def test_find_leaks_reports_host_of_notebooks_base_url(write_notebook, tmp_path):
    source = write_notebook('base_url = "https://' + 'llm.lab42.edu/openai"\nother_base_url = "http://localhost:1"')
    leaks = Redactor(tmp_path, anonymous=True).find_leaks({"a.ipynb": source.read_bytes()})
    assert list(leaks) == ["a.ipynb: llm.lab42.edu"]


def test_redact_prose_keeps_links_and_public_locations(redactor):
    text = """https://arxiv.org/abs/2406.02543, http://localhost:8000/v1, https://api.openai.com/v1, /usr/bin/env,
        mg/kg/day, ./runs/a/b, ~/data/a, (a + b)/n/2, main.py:1234, nvidia-curand==10.3.5.147, </td></tr>"""
    assert redactor.redact_prose(text) == text


@pytest.mark.shipped
def test_find_leaks_reports_nothing_in_shipped_sources(tmp_path):
    sources = list_collection_files(ROOT)
    files = {path.as_posix(): source.read_bytes() for path, source in sources.items() if path.parts[0] != "results"}
    redactor = Redactor(tmp_path, anonymous=True)
    redactor.names.clear()  # The user and host names differ between machines.
    assert list(redactor.find_leaks(files)) == []
