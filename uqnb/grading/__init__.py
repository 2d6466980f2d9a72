"""Extract the answer from a response, grade it, and cluster equivalent responses.

Other packages use only these names. `normalization`, `values` and `matching` are private.
"""

from . import token_f1
from .extraction import (
    extract_answer,
    extract_choice,
    extract_marked_answer,
    extract_number,
    get_first_line,
    is_blank,
    is_number,
)
from .graders import (
    JUDGED_BY,
    Equivalence,
    Grader,
    Grading,
    Verdict,
    are_equivalent,
    cluster_responses,
    describe_grader,
    describe_undecided,
    get_equivalence,
    get_function_name,
    get_grader,
    grade,
    is_exact_match,
    is_outdated_label,
    list_gold_answers,
    warn_if_many_undecided,
)
