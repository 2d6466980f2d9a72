"""The work that uqnb and its peers are timed on."""

from dataclasses import dataclass

PYTHIA, SMOL = "EleutherAI/pythia-{}", "HuggingFaceTB/SmolLM2-{}-Instruct"


@dataclass(frozen=True)
class Case:
    work: str  # "report", "scores", "curve" or "sampling"
    model: str
    source: str
    n: int
    batch_sizes: tuple[int, ...] = ()  # for generating: the peer tries each, and keeps its best for each stage
    examples: str = "hinted"
    scores: tuple[str, ...] = ()  # by default, all
    start: int = 0  # the index of the first item in the data set


CASES = {
    "boolq": Case("report", PYTHIA.format("160m"), "boolq", 100, (1, 4, 8)),
    "gsm8k": Case("report", PYTHIA.format("160m"), "gsm8k", 48, (12, 24)),
    "scores": Case("scores", SMOL.format("135M"), "triviaqa", 16, (4, 16)),
    # Only the three scores that lm-polygraph computes too.
    "scores-same": Case("scores", SMOL.format("135M"), "triviaqa", 16, (4, 16), scores=("se", "t0", "sv")),
    "scores-bare": Case("scores", SMOL.format("135M"), "triviaqa", 16, (4, 16), examples="none"),
    "curve": Case("curve", SMOL.format("135M"), "Name a city in the UK.|London|Manchester", 101, (1, 4), "none"),
    "chains": Case("sampling", SMOL.format("360M"), "gsm8k", 16, (4, 16)),
    # A larger model and other items, on which nothing was tuned.
    "boolq-410m": Case("report", PYTHIA.format("410m"), "boolq", 32, (1, 4, 8), start=3000),
}
