"""The rules that turn estimates into a verdict on a paper's claim, and the verdicts that notebooks have recorded.

A claim has parts, such as one for each cell of a grid. The sign of a measured part is +1 (agrees) or −1 (disagrees)
when its whole confidence interval lies on one side of the claimed bound, and otherwise 0.
"""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import pandas as pd

from . import escape, workspace
from .errors import InputError, create_unknown_name_error
from .stats import Estimate

REPRODUCED = "reproduced"
HOLDS_WHERE_MEASURED = "holds where measured"
NOT_REPRODUCED = "not reproduced"
INCONCLUSIVE = "inconclusive"
NOT_MEASURED = "not measured"
VERDICTS = (REPRODUCED, HOLDS_WHERE_MEASURED, NOT_REPRODUCED, INCONCLUSIVE, NOT_MEASURED)
TABLE_PREFIX = "verdicts_"  # followed by the notebook's name


@dataclass(frozen=True)
class Claim:
    """A paper's claim with our verdict. `plots.record_claims` sets `paper` and `notebook`."""

    statement: str  # a sentence that stands alone
    verdict: str
    measured: str  # the numbers behind the verdict
    rule: str  # the condition under which the claim is reproduced
    table: str  # the name of the notebook's table that holds those numbers
    is_central: bool = False
    paper: str = ""
    notebook: str = ""

    def __post_init__(self) -> None:
        if self.verdict not in VERDICTS:
            raise create_unknown_name_error("verdict", str(self.verdict), VERDICTS)


def every(signs: Iterable[int], parts: int = 0) -> str:
    """Return the verdict on a claim about every part. `parts` is their total count, if some may be unmeasured."""
    signs = list(signs)
    if not signs:
        return NOT_MEASURED
    if min(signs) <= 0:
        return NOT_REPRODUCED if min(signs) < 0 else INCONCLUSIVE
    return REPRODUCED if len(signs) >= parts else HOLDS_WHERE_MEASURED


def some(signs: Iterable[int], parts: int = 0) -> str:
    """Return the verdict on a claim about at least one part. `parts` is as in `every`."""
    signs = list(signs)
    if not signs:
        return NOT_MEASURED
    if max(signs) > 0:
        return REPRODUCED
    return NOT_REPRODUCED if max(signs) < 0 and len(signs) >= parts else INCONCLUSIVE


def compare_with_range(estimate: Estimate, low: float, high: float) -> int:
    """Return +1 if the confidence interval is inside [`low`, `high`], −1 if it is outside, and otherwise 0."""
    if low <= estimate.low and estimate.high <= high:
        return 1
    return -1 if estimate.high < low or estimate.low > high else 0


def compare_with_value(estimate: Estimate, value: float) -> int:
    """Return +1 if the confidence interval contains `value`, −1 if it excludes it, and 0 if it is undefined."""
    if estimate.low <= value <= estimate.high:
        return 1
    return -1 if value < estimate.low or value > estimate.high else 0


def format_estimates(quantity: str, estimates: Mapping[str, Estimate], spec: str) -> str:
    """Format labelled estimates of one quantity, for `Claim.measured`."""
    values = "; ".join(f"{label}, {estimate:{spec}}" for label, estimate in estimates.items())
    return f"{quantity}: {values}" if values else "Nothing"


def tally(claims: Iterable[Claim]) -> str:
    """Count the verdicts, as in "2 reproduced, 1 inconclusive"."""
    counts = Counter(claim.verdict for claim in claims)
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS if counts[verdict])


def table(claims: Iterable[Claim]) -> tuple[pd.DataFrame, dict[str, str]]:
    """Return the `rows` and `links` for `plots.table`. Each claim links to the table that holds its numbers."""
    claims = list(claims)
    rows = pd.DataFrame(
        [(claim.statement, claim.verdict, claim.measured, claim.rule) for claim in claims],
        columns=["The paper's claim", "Verdict", "We measured", "Rule"],
    )
    links = {claim.statement: f"{claim.notebook}.ipynb#table-{claim.table}" for claim in claims if claim.notebook}
    return rows, links


def load_claims(directory: str | os.PathLike[str] = "") -> list[Claim]:
    """Load the claims that `plots.record_claims` saved in `directory`, by default results/tables, by notebook name."""
    tables_directory = workspace.resolve_path(directory) if directory else workspace.get_results_directory() / "tables"
    paths = sorted(tables_directory.glob(f"{TABLE_PREFIX}*.csv"))
    if not paths:
        raise InputError(
            f"directory {str(tables_directory)!r} has no {TABLE_PREFIX}*.csv file. "
            "Run a notebook that calls plots.record_claims first, as `make all` does."
        )
    rows = pd.concat(pd.read_csv(path, dtype=str, keep_default_na=False) for path in paths).map(escape.unescape_formula)
    notebooks_directory = workspace.get_root_directory() / "notebooks"
    for notebook in rows["notebook"].unique():
        if notebooks_directory.is_dir() and not (notebooks_directory / f"{notebook}.ipynb").exists():
            raise InputError(
                f"{TABLE_PREFIX}{notebook}.* in {tables_directory} has notebook={notebook!r}, which does not exist. "
                "Delete those files and, if the notebook was renamed, update its call of plots.record_claims."
            )
    return [Claim(**row | {"is_central": row["is_central"] == "True"}) for row in rows.to_dict("records")]
