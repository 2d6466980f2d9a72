"""Paper B: generation exact match, forced choice and gold log-probability, reported together."""

lazy from .api import build_measurements, evaluate, metrics
lazy from .callback import EvaluationCallback
lazy from .card import LABELS, Card
lazy from .comparison import DECOUPLING_THRESHOLD, Comparison, ResultTable, decoupling, decoupling_table
lazy from .grid import FINAL_STEP, PYTHIA, PYTHIA_SIZES, PYTHIA_STEPS, Grid, checkpoints, label
lazy from .lm_eval import load_lm_eval_report
lazy from .report import Report
lazy from .task import PARSERS, Task, final_number, first_word
