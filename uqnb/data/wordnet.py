"""Build questions with many correct answers, "Name a type of {entity}.", from WordNet 3.0."""

from collections.abc import Iterable
from typing import Any

lazy import nltk

from ..errors import InputError
from .dataset import Item

MIN_DEPTH = 4
MIN_CHILD_COUNT = 2


def load_synset_groups() -> Iterable[list[Any]]:
    """Return the physical entities with MIN_DEPTH and MIN_CHILD_COUNT, grouped by name. Each group is one question."""
    groups: dict[str, list[Any]] = {}
    for synset in sorted(_get_descendants([_load_corpus().synset("physical_entity.n.01")])):
        if synset.min_depth() >= MIN_DEPTH and len(_get_children(synset)) >= MIN_CHILD_COUNT:
            groups.setdefault(synset.lemma_names()[0].lower(), []).append(synset)
    return groups.values()


def build_item(synsets: list[Any]) -> Item:
    entity = synsets[0].lemma_names()[0].replace("_", " ")
    children = _get_lemma_names(child for synset in synsets for child in _get_children(synset))
    answers = _get_lemma_names(_get_descendants(synsets))
    return Item(f"Name a type of {entity}.", answers, entity=entity, children=children)


def _load_corpus() -> Any:
    """Return nltk's reader of corpora/wordnet/ or corpora/wordnet.zip, after a download if neither exists."""
    try:
        nltk.data.find("corpora/wordnet/")  # With the trailing slash, nltk also looks inside wordnet.zip.
    except LookupError:
        if not nltk.download("wordnet", quiet=True):
            raise InputError(
                "Cannot download WordNet. Check the network, or set NLTK_DATA to a directory that contains "
                "corpora/wordnet.zip or corpora/wordnet/."
            ) from None
    return nltk.corpus.wordnet


def _get_children(synset: Any) -> list[Any]:
    return synset.hyponyms() + synset.instance_hyponyms()


def _get_descendants(synsets: Iterable[Any]) -> set[Any]:
    children = {child for synset in synsets for child in _get_children(synset)}
    return children and children | _get_descendants(children)


def _get_lemma_names(synsets: Iterable[Any]) -> tuple[str, ...]:
    return tuple(sorted({name.replace("_", " ") for synset in synsets for name in synset.lemma_names()}))
