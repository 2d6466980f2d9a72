"""Run a job on uqnb, writing its records as usual, and compare the results with the peer's."""

from dataclasses import replace

import numpy as np
import torch
from scipy import stats
from worker import get_peak_memory, run_job_file, time_call

import uqnb
from uqnb import data, epistemic, protocol
from uqnb.models.huggingface.onednn import PackedLinear


def build_items(job: dict) -> tuple[data.Item, ...]:
    return tuple(
        replace(data.Item(**fields), id=data.hash_values(fields), source_row=fields) for fields in job["items"]
    )


def time_job(lm, job: dict) -> tuple[float, list[str], np.ndarray | None]:
    """Return the seconds, the generated texts, and the log-probabilities of the job's pairs if the result has them."""
    if job["work"] == "curve":
        measurement = epistemic.repetition(lm, [job["source"].split("|")], job["n"] - 1, job["examples"])
        return time_call(measurement.rows)[0], [], None
    if job["work"] == "sampling":
        max_new_tokens, temperature, sample_count = job["generation"].values()
        prompts = list(map(lm.chat, job["messages"]))
        seconds, results = time_call(lm.generate, prompts, max_new_tokens, None, temperature, sample_count)
        return seconds, [completion.text for completions in results for completion in completions], None
    items = build_items(job)
    if job["work"] == "scores":
        # The paper's response needs the hint prompts, so only the default method can omit them.
        settings = {
            "method": "default" if job["scores"] else "paper",
            "examples": job["examples"],
            "scores": job["scores"],
        }
        seconds, _ = time_call(lambda: uqnb.ask(lm, data.UserDataset(items), **settings))
        greedy_texts = epistemic.sampling(lm, data.UserDataset(items), **settings).rows().greedy
        return seconds, [text.partition("\n")[0] for text in greedy_texts], None
    benchmark = replace(data.BENCHMARKS[job["source"]], name="timed", rows=lambda: items, item=lambda item: item)
    seconds, rows = time_call(lambda: protocol.metrics(lm, benchmark, len(items), chat=False, method="paper").rows())
    texts = data.join_text(rows, benchmark, ["generation"]).generation.tolist()  # with their quotes restored
    return seconds, texts, np.hstack(rows.get("choice_logprobs", rows.gold_logprob).tolist())


def measure_flop_rate() -> float:
    """Return the floating-point operations a second in one large matrix product."""
    layer, hidden_states = PackedLinear(torch.randn(2048, 2048), None), torch.randn(512, 2048)
    return 2 * 512 * 2048**2 / min(time_call(layer, hidden_states)[0] for _ in range(30))


def describe_agreement(lm, texts: list[str], logprobs: np.ndarray | None, peer: dict) -> str:
    if not peer["pairs"]:  # Samples differ by chance, so compare the distributions of their lengths.
        lengths = [list(map(len, lm.codec.encode_prompts(side))) for side in (peer["texts"], texts)]
        pvalue = stats.ks_2samp(*lengths).pvalue
        return f"Mean tokens {np.mean(lengths[0]):.0f} / {np.mean(lengths[1]):.0f}, Kolmogorov–Smirnov p = {pvalue:.2f}"
    logprobs = lm.score(peer["pairs"]) if logprobs is None else logprobs
    token_counts = [len(continuation_ids) for _, continuation_ids in lm.codec.encode_pairs(peer["pairs"])]
    difference = f"Within {(abs(logprobs - peer['logprobs']) / token_counts).max():.0e} a token"
    equal_count = sum(ours == theirs for ours, theirs in zip(texts, peer["texts"], strict=True))
    return f"{difference}; same greedy text on {equal_count} of {len(texts)}" if texts else difference


def run_job(job: dict) -> dict:
    lm = uqnb.load_model(job["model"], device="cpu")
    lm.generate(["Warm up"], 2)
    flop_counts = []
    for layer in lm.model.modules():
        if isinstance(layer, PackedLinear):
            layer.register_forward_hook(
                lambda _, inputs, output: flop_counts.append(2 * inputs[0].shape[-1] * output.numel())
            )
    seconds, texts, logprobs = time_job(lm, job)
    result = {"seconds": seconds, "peak": get_peak_memory(), "flop_rate": measure_flop_rate()}
    return result | {
        "floor": sum(flop_counts) / result["flop_rate"],
        "agreement": describe_agreement(lm, texts, logprobs, job["peer"]) if "peer" in job else "",
        "capability": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
    }


if __name__ == "__main__":
    run_job_file(run_job)
