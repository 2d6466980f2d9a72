import pytest
from hypothesis import given
from hypothesis import strategies as st

from uqnb.grading import token_f1


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("London", "London, UK", 2 / 3),
        ("The Harp.", "harp", 1),
        ("New York New York", "New York", 2 / 3),
        ("A", "A", 1),
        ("A.", "a", 1),
        ("A", "The", 0),
        ("+", "-", 0),
        ("3.5", "35", 0),
        ("-40", "40", 0),
        ("1/2", "12", 0),
        ("1,200", "1200", 1),
        ("1939–45", "1939-45.", 1),
        ("C++", "C#", 0),
        ("U.S.", "US", 1),
        ("Beyoncé", "BEYONCE", 1),
        ("Łódź", "Lodz", 1),
        ("Tromsø", "Tromso", 1),
        ("la Seine", "La Loire", 0),
        ("Los Angeles", "Los Alamos", 0),
        ("la Seine", "Seine", 2 / 3),
        ("der Alte Rhein", "der Rhein", 4 / 5),
        ("LA", "LA Lakers", 2 / 3),
        ("type O", "group O", 1 / 2),
        ("세종 대왕", "세종대왕", 1),
        ("1 2", "12", 0),
        ("서울", "서울.", 1),
        ("서울", "부산", 0),
        ("北京", "北京。", 1),
        ("北京", "南京", 0),
        ("かき", "かぎ", 0),
    ],
)
def test_compute_f1_matches_expected_value(first, second, expected):
    assert token_f1.compute_f1(first, second) == pytest.approx(expected)


@given(st.text(), st.text())
def test_compute_f1_is_symmetric_and_reflexive(first, second):
    assert (
        0
        <= token_f1.compute_f1(first, second)
        == token_f1.compute_f1(second, first)
        <= token_f1.compute_f1(first, first)
        == 1
    )


def test_compute_best_f1_excludes_ignored_text():
    labels = ["white oak", "holm oak"]
    assert token_f1.compute_best_f1("oak", labels) == pytest.approx(2 / 3)
    assert [
        token_f1.compute_best_f1(response, labels, ignored_text="oak") for response in ("oak", "big oak", "White oak")
    ] == [0, 0, 1]


def test_cluster_responses_compares_only_with_representatives():
    assert token_f1.cluster_responses(["red", "red wine", "wine", "red wine glass"]) == [0, 0, 1, 0]


def test_cluster_responses_excludes_ignored_text():
    responses = ["white oak", "red oak", "White", "oak", "Oak."]
    assert token_f1.cluster_responses(responses) == [0] * 5
    assert token_f1.cluster_responses(responses, ignored_text="oak") == [0, 1, 0, 2, 2]
