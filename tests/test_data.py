"""Benchmarks, and the redaction of their text."""

import zipfile

import datasets
import nltk
import pytest
from hypothesis import given
from hypothesis import strategies as st

from uqnb import data
from uqnb.data import benchmarks, quotes, wordnet
from uqnb.errors import InputError


def test_load_triviaqa_unescapes_quotes_and_sorts_by_id(write_dataset):
    questions = ['"Who sang ""Blue""?"', 'Is ""Red"" a song?', '"Green" rhymes with "seen"']
    rows = [{"question": question, "answer": {"value": "X", "aliases": ["Y", "X"]}} for question in questions]
    write_dataset("triviaqa", "validation", rows)
    items = data.load("triviaqa")
    assert set(items.question) == {'Who sang "Blue"?', 'Is "Red" a song?', questions[2]}
    assert items.answer[0] == ["X", "Y"] and items.id.is_monotonic_increasing


def test_load_ambigqa_collects_all_answers_from_both_splits(write_dataset):
    annotations = {"answer": [["a"], []], "qaPairs": [{"answer": []}, {"answer": [["b", "a"], ["c"]]}]}
    for split in ("train", "validation"):
        write_dataset("ambigqa", split, [{"question": split, "annotations": annotations}])
    assert data.load("ambigqa").answer.tolist() == [["a", "b", "c"]] * 2


def test_load_uses_hub_without_data_directory(monkeypatch):
    calls = []
    rows = datasets.Dataset.from_list([{"question": "q", "answer": "#### 1,000"}])
    monkeypatch.setattr(datasets, "load_dataset", lambda *name, split: calls.append((*name, split)) or rows)
    monkeypatch.delenv("UQNB_DATA")
    assert data.load("gsm8k").answer.tolist() == [["1000"]]
    assert calls == [("openai/gsm8k", "main", "test")]
    benchmarks._load_items.cache_clear()


def test_load_explains_missing_file_and_unknown_name():
    with pytest.raises(InputError, match="UQNB_DATA"):
        data.load("boolq")
    with pytest.raises(InputError, match="Did you mean 'triviaqa'"):
        data.load_dataset("trivaqa")


class MockSynset(str):
    TREE = {
        "thing": ["oak.1", "oak.2", "elm"],
        "oak.1": ["red_oak", "holm"],
        "oak.2": ["cork", "bog"],
        "holm": ["dwarf"],
        "elm": ["wych"],
    }

    def hyponyms(self):
        return [MockSynset(child) for child in self.TREE.get(self, [])[:1]]

    def instance_hyponyms(self):
        return [MockSynset(child) for child in self.TREE.get(self, [])[1:]]

    def lemma_names(self):
        return [self.partition(".")[0]]

    def min_depth(self):
        return 4

    def synset(self, name):
        return self


def test_build_item_merges_senses_and_keeps_both_label_sets(monkeypatch):
    monkeypatch.setattr(wordnet, "_load_corpus", lambda: MockSynset("thing"))
    (item,) = map(wordnet.build_item, wordnet.load_synset_groups())
    assert item.question == "Name a type of oak."
    assert item.children == ("bog", "cork", "holm", "red oak") and set(item.answers) == {*item.children, "dwarf"}


WORDS = st.lists(st.sampled_from(["a ", "b ", "c, ", "⟦0:3⟧", "⟦⟧", "\n"]), max_size=40).map("".join)


@given(WORDS, WORDS, WORDS)
def test_restore_text_inverts_redact_text(before, quote, after):
    text, source = before + quote + after, after + quote
    assert quotes.restore_text(quotes.redact_text(text, source), source) == text


def test_redact_text_keeps_short_quotes():
    source = "one two three four five six seven eight nine"
    assert quotes.redact_text([f"So: {source[4:]}!", source[8:]], source) == ["So: ⟦4:44⟧!", source[8:]]


@pytest.mark.parametrize("storage", ["directory", "zip", "missing"])
def test_load_corpus_downloads_only_if_wordnet_is_missing(tmp_path, monkeypatch, storage):
    (tmp_path / "corpora").mkdir()
    if storage == "directory":
        (tmp_path / "corpora/wordnet").mkdir()
    elif storage == "zip":
        with zipfile.ZipFile(tmp_path / "corpora/wordnet.zip", "w") as archive:
            archive.writestr("wordnet/lexnames", "")
    downloads = []
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path)])
    monkeypatch.setattr(nltk, "download", lambda name, quiet: downloads.append(name) or True)
    wordnet._load_corpus()
    assert downloads == (["wordnet"] if storage == "missing" else [])


def test_load_reports_cause_of_failed_download(monkeypatch):
    def time_out(*arguments, **options):
        raise TimeoutError("The read timed out.")

    monkeypatch.setattr(datasets, "load_dataset", time_out)
    monkeypatch.delenv("UQNB_DATA")
    with pytest.raises(InputError, match=r"Cannot download google/boolq \(The read timed out\)"):
        data.load("boolq")
