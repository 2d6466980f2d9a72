"""Print the rank correlation between scores estimated from sample counts and scores from log-probabilities."""

from types import SimpleNamespace

import uqnb

MODEL, N = "HuggingFaceTB/SmolLM2-135M-Instruct", 100

exact = uqnb.ask(MODEL, "triviaqa", n=N, method="paper")
counted = uqnb.ask(SimpleNamespace(generate=uqnb.load_model(MODEL).generate), "triviaqa", n=N, method="paper")
for score in ("mi", "se", "doubt"):
    print(f"{score}: Spearman's ρ is {exact[score].corr(counted[score], method='spearman'):.2f}")
