"""Run lm-polygraph's estimators on a job, with their default settings, in the peers' environment."""

from collections import Counter, defaultdict

import torch
from lm_polygraph import estimators
from lm_polygraph.stat_calculators import EntropyCalculator, GreedyProbsCalculator, SamplingGenerationCalculator
from lm_polygraph.stat_calculators.cross_encoder_similarity import CrossEncoderSimilarityMatrixCalculator
from lm_polygraph.stat_calculators.greedy_cross_encoder_similarity import GreedyCrossEncoderSimilarityMatrixCalculator
from lm_polygraph.stat_calculators.prompt import PromptCalculator
from lm_polygraph.utils.generation_parameters import GenerationParameters
from lm_polygraph.utils.model import WhiteboxModel
from sentence_transformers import CrossEncoder
from transformers import AutoModelForCausalLM, AutoTokenizer
from worker import run_job_file, time_call

BATCH_SIZE = 30
# Each estimator, with the stages that it needs after the greedy answer.
ESTIMATORS = {
    "Sequence probability": (estimators.MaximumSequenceProbability(), []),
    "Perplexity": (estimators.Perplexity(), []),
    "Mean token entropy": (estimators.MeanTokenEntropy(), ["entropy"]),
    "P(True)": (estimators.PTrue(), ["verdict"]),
    "Sampled sequence entropy": (estimators.MonteCarloSequenceEntropy(), ["samples"]),
    "Lexical similarity": (estimators.LexicalSimilarity("rougeL"), ["samples"]),
    "SentenceSAR": (estimators.SentenceSAR(), ["samples", "all pairs"]),
    "SAR": (estimators.SAR(), ["samples", "all pairs"]),
    "CoCoA, probability": (estimators.CocoaMSP(), ["samples", "greedy pairs"]),
    "CoCoA, perplexity": (estimators.CocoaPPL(), ["samples", "greedy pairs"]),
    "CoCoA, token entropy": (estimators.CocoaMTE(), ["entropy", "samples", "greedy pairs"]),
}


def create_similarity_calculator(calculator_class: type, encoder_name: str, dtype: str) -> object:
    """Load the cross-encoder in advance, so that loading is not timed."""
    calculator = calculator_class(batch_size=32)
    calculator.crossencoder = CrossEncoder(encoder_name, model_kwargs={"dtype": dtype}, device="cpu")
    calculator.crossencoder_setup = True
    return calculator


def remove_padding(outputs: dict, pad_token_id: int) -> dict:
    """Remove the padding after a stop string, which lm-polygraph counts as part of the answer, adding noise."""
    if "sample_log_probs" in outputs:
        outputs["sample_log_probs"] = [list(map(sum, samples)) for samples in outputs["sample_log_likelihoods"]]
    for index, tokens in enumerate(outputs.get("greedy_tokens", [])):
        if tokens[-1] == pad_token_id and "\n" in outputs["greedy_texts"][index]:
            for name in ("greedy_tokens", "greedy_log_likelihoods", "greedy_log_probs"):
                outputs[name][index] = outputs[name][index][:-1]
    return outputs


def run_estimators(job: dict) -> dict:
    tokenizer = AutoTokenizer.from_pretrained(job["model"], padding_side="left")
    weights = AutoModelForCausalLM.from_pretrained(job["model"], dtype=job["dtype"])
    settings = GenerationParameters(stop_strings=["\n"])
    model = WhiteboxModel(weights, tokenizer, job["model"], generation_parameters=settings)
    stages = {
        "greedy": GreedyProbsCalculator(output_attentions=False),
        "entropy": EntropyCalculator(),
        "verdict": PromptCalculator(),
        "samples": SamplingGenerationCalculator(10),
        "greedy pairs": create_similarity_calculator(
            GreedyCrossEncoderSimilarityMatrixCalculator, "cross-encoder/stsb-roberta-large", job["dtype"]
        ),
        # SAR compares about 100 pairs for each question, so it gets a smaller encoder than its default, the one above.
        "all pairs": create_similarity_calculator(
            CrossEncoderSimilarityMatrixCalculator, "cross-encoder/stsb-distilroberta-base", job["dtype"]
        ),
    }

    torch.manual_seed(0)
    order = sorted(range(len(job["prompts"])), key=lambda index: len(job["prompts"][index]))  # Minimizes padding.
    seconds, values_by_column = Counter(), defaultdict(dict)
    for start in range(0, len(order), BATCH_SIZE):
        batch = order[start : start + BATCH_SIZE]
        prompts, statistics = [job["prompts"][index] for index in batch], {}
        for stage, calculator in stages.items():
            statistics["input_texts"] = [job["questions"][index] for index in batch]
            elapsed_seconds, outputs = time_call(calculator, statistics, prompts, model, 16)
            seconds[stage] += elapsed_seconds
            statistics |= remove_padding(outputs, tokenizer.eos_token_id)
        values_by_column["texts"].update(zip(batch, statistics["greedy_texts"], strict=True))
        for name, (estimator, _) in ESTIMATORS.items():
            values_by_column[name].update(zip(batch, map(float, estimator(statistics)), strict=True))

    columns = {name: [values[index] for index in sorted(values)] for name, values in values_by_column.items()}
    total_seconds = {
        name: sum(seconds[stage] for stage in ["greedy", *extra_stages])
        for name, (_, extra_stages) in ESTIMATORS.items()
    }
    return {"texts": columns.pop("texts"), "scores": columns, "seconds": total_seconds}


if __name__ == "__main__":
    run_job_file(run_estimators)
