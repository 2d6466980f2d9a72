"""Paper A: epistemic uncertainty as the mutual information between successive answers."""

# These imports cannot be lazy: the functions `repetition`, `sampling` and `scores` must replace the attributes that
# importing the modules of the same names would set.
from .api import SAMPLE_COLUMNS, ask, fit_policy, geonames, question_sets, sampling
from .calibration import Policy, calibrate, fewest_answers
from .estimators import cluster_probabilities, entropy, mutual_information
from .metrics import area_difference, auroc_difference, precision_recall, precision_recall_table
from .prompts import Example, iterative, with_guesses
from .repetition import repetition, shares
from .sampling import Samples
from .scores import Score, add_score, chosen_scores, direction, get_grade_column, score_labels, scores
lazy from .logs import score_responses
