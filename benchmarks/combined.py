"""Compare `doubt` with a logistic regression on the other scores, from notebook 06's records. No model is loaded."""

import numpy as np
import pandas as pd
from scipy.special import logit
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from uqnb import epistemic

MODEL, N = "HuggingFaceTB/SmolLM2-1.7B-Instruct", 600

measurements = {
    "TriviaQA": epistemic.sampling(MODEL, "triviaqa", N),
    "AmbigQA": epistemic.sampling(MODEL, "ambigqa", N // 2),
    "GeoNames": epistemic.geonames(MODEL, N),
}
tables = {title: epistemic.scores(measurement.rows()) for title, measurement in measurements.items()}
for title, scored in (tables | {"All": pd.concat(tables.values(), ignore_index=True)}).items():
    scored = scored[np.isfinite(scored[["doubt", "se"]]).all(axis="columns") & (scored.t0 > 0)]
    features = np.column_stack([scored.mi, scored.se, np.log(scored.t0), logit(scored.sv), np.log(scored.mass)])
    classifier, folds = make_pipeline(StandardScaler(), LogisticRegression()), KFold(10, shuffle=True, random_state=0)
    fitted = cross_val_predict(classifier, features, ~scored.correct, cv=folds, method="predict_proba")[:, 1]
    difference = epistemic.auroc_difference(scored.assign(fitted=fitted), "fitted", "doubt")
    print(f"{title}: AUROC of the fitted score minus AUROC of doubt is {difference:+.3f}")
