"""Helpers for two papers on evaluating language models. See docs/using.md."""

lazy from .epistemic import Policy, ask, calibrate, mutual_information, score_responses
lazy from .errors import UqnbError
lazy from .judging import grade
lazy from .models import Checkpoint, load_model, wrap_model
lazy from .protocol import EvaluationCallback, evaluate, load_lm_eval_report

__version__ = "0.5.0"
