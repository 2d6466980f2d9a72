"""The verdict rules, and the verdicts that notebooks record."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from uqnb import claims, plots
from uqnb.errors import InputError
from uqnb.execution.build import embed_tables
from uqnb.stats import Estimate

ROOT = Path(__file__).parents[1]
CLAIM = claims.Claim(
    "It holds.", claims.REPRODUCED, "+0.33 [+0.27, +0.38], over 4 cells", "NA", "gaps", is_central=True
)


@pytest.mark.parametrize(
    ("signs", "parts", "expected_every", "expected_some"),
    [
        ([1, 1], 2, "reproduced", "reproduced"),
        ([1, 1], 25, "holds where measured", "reproduced"),
        ([1, 0], 2, "inconclusive", "reproduced"),
        ([1, -1], 25, "not reproduced", "reproduced"),
        ([-1, -1], 2, "not reproduced", "not reproduced"),
        ([-1, -1], 25, "not reproduced", "inconclusive"),
        ([], 25, "not measured", "not measured"),
    ],
)
def test_every_and_some_combine_signs(signs, parts, expected_every, expected_some):
    assert (claims.every(signs, parts), claims.some(signs, parts)) == (expected_every, expected_some)


def test_compare_with_range_is_zero_while_interval_crosses_bound():
    assert [claims.compare_with_range(Estimate(0.2, 0.1, 0.3), 0, high) for high in (0.4, 0.2, 0.05)] == [1, 0, -1]


def test_compare_with_value_is_zero_without_interval():
    estimates = [Estimate(0.2, 0.1, 0.3), Estimate(0.5, 0.4, 0.6), Estimate(0.25, note="every item is equal")]
    assert [claims.compare_with_value(estimate, 0.25) for estimate in estimates] == [1, -1, 0]


def test_claim_rejects_sign_as_verdict():
    with pytest.raises(InputError, match="verdict"):
        replace(CLAIM, verdict=1)


def test_load_claims_returns_recorded_claims_in_notebook_order(write_notebook, results, monkeypatch):
    monkeypatch.setenv("UQNB_OUTPUT", str(results))
    other_claim = replace(CLAIM, statement="=It fails.", verdict=claims.NOT_REPRODUCED, measured="", is_central=False)
    for notebook, paper, recorded in [("03_c", "B", [other_claim]), ("01_a", "A", [CLAIM]), ("02_b", "A", [])]:
        write_notebook("", name=notebook)
        plots.record_claims(recorded, notebook, paper)
    loaded = claims.load_claims()
    assert loaded == [replace(CLAIM, paper="A", notebook="01_a"), replace(other_claim, paper="B", notebook="03_c")]
    assert claims.tally(loaded) == "1 reproduced, 1 not reproduced"
    assert claims.table(loaded)[1] == {"It holds.": "01_a.ipynb#table-gaps", "=It fails.": "03_c.ipynb#table-gaps"}


def test_record_claims_outside_build_leaves_shipped_verdicts(write_notebook, results):
    write_notebook("")
    plots.record_claims([CLAIM], "01_a", "A")
    assert len(claims.load_claims(results / "local/tables")) == 1
    with pytest.raises(InputError, match=r"has no verdicts_\*\.csv"):
        claims.load_claims()


def test_load_claims_rejects_verdicts_of_deleted_notebook(write_notebook, results):
    plots.record_claims([CLAIM], "01_deleted", "A")
    with pytest.raises(InputError, match="notebook='01_deleted'"):
        claims.load_claims(results / "local/tables")


@pytest.mark.shipped
def test_shipped_claims_quote_estimates_from_their_tables():
    shipped_claims = claims.load_claims(ROOT / "results/tables")
    assert len(shipped_claims) > 30
    for claim in shipped_claims:
        assert f'"name": "{claim.table}"' in (ROOT / f"notebooks/{claim.notebook}.ipynb").read_text(), claim
        for estimate in re.findall(r"[-+\d.%]+ \[[^\]]+\]", claim.measured):
            assert estimate in (ROOT / f"results/tables/{claim.table}.md").read_text(), claim


@pytest.mark.shipped
def test_readme_embeds_findings_table(monkeypatch):
    monkeypatch.setenv("UQNB_RESULTS", str(ROOT / "results"))
    readme = (ROOT / "README.md").read_text()
    assert (ROOT / "results/tables/findings.md").read_text() in readme, "Run `make refresh`."
    assert embed_tables(readme.replace("| not reproduced", "| x")) == readme
