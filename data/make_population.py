"""Select the matched questions for notebook 07: python data/make_population.py MODEL data/population.csv

Each question comes with the model's two most likely answers. The three groups are matched on the first answer's
probability relative to the second's, without any hint.
"""

import random
import sys
from collections import Counter

import numpy as np
import pandas as pd
from make_geonames import cities, countries, format_country_name, get_country_names, get_neighbours
from scipy.optimize import linear_sum_assignment
from scipy.special import expit

import uqnb
from uqnb.data import Item
from uqnb.epistemic.prompts import STOP, GuessPrompts
from uqnb.models import LanguageModel

TRIPLE_COUNT = 50
CITIES_PER_COUNTRY = 3
COUNTRY_NAMES = get_country_names(list(countries))
# The key says whether the first answer and the second answer are correct.
GROUPS = {(True, False): "Knows", (False, False): "Gets wrong", (True, True): "Many answers"}


def build_items() -> list[Item]:
    """Return questions about the country of a uniquely named city, and about a country's neighbours."""
    rng = random.Random(0)
    name_counts = Counter(city["name"] for country_cities in cities.values() for city in country_cities)
    items = []
    for code in countries:
        names = [city["name"] for city in cities[code] if name_counts[city["name"]] == 1 and city["name"].isascii()]
        if len(names) >= 20:
            for name in rng.sample(names[:100], CITIES_PER_COUNTRY):
                items.append(Item(f"In which country is the city of {name}?", tuple(get_country_names([code]))))
        if len(get_neighbours(code)) >= 2:
            question = f"Name a country that borders {format_country_name(code)}."
            items.append(Item(question, tuple(get_country_names(get_neighbours(code)))))
    return items


def sample_candidates(lm: LanguageModel, items: list[Item]) -> pd.DataFrame:
    """Return a row for each item whose two most likely sampled countries put it in one of GROUPS."""
    prompts = [GuessPrompts().build_answer_prompt(lm, item) for item in items]
    rows = []
    for item, samples in zip(items, lm.generate(prompts, 5, STOP, 1.0, 10), strict=True):
        logprobs = {sample.text.strip(): sample.logprob for sample in samples if sample.text.strip() in COUNTRY_NAMES}
        if len(logprobs) < 2:
            continue
        first, second = sorted(logprobs, key=logprobs.__getitem__, reverse=True)[:2]
        group = GROUPS.get((first in item.answers, second in item.answers))
        if group and (group == "Many answers") == item.question.startswith("Name"):
            start = expit(logprobs[first] - logprobs[second])
            rows.append({"group": group, "question": item.question, "first": first, "second": second, "start": start})
    return pd.DataFrame(rows)


def match_triples(candidates: pd.DataFrame) -> pd.DataFrame:
    """Match each question of the smallest group to one of each other group by `start`, and keep the closest triples."""
    groups = sorted((group for _, group in candidates.groupby("group")), key=len)
    anchors = groups[0].start.to_numpy()[:, None]
    matches = [group.iloc[linear_sum_assignment((anchors - group.start.to_numpy()) ** 2)[1]] for group in groups]
    closest = np.ptp([group.start for group in matches], axis=0).argsort()[:TRIPLE_COUNT]
    triples = pd.concat(group.iloc[closest].assign(triple=range(len(closest))) for group in matches)
    return triples.set_index("group").loc[list(GROUPS.values())].reset_index()


if __name__ == "__main__":
    model, output_path = sys.argv[1:]
    candidates = sample_candidates(uqnb.load_model(model), build_items())
    print(candidates.groupby("group").start.describe())
    match_triples(candidates).drop(columns="start").to_csv(output_path, index=False)
