"""Run a job on lm-eval, lm-polygraph or transformers, in the peers' environment, which does not have uqnb."""

from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from worker import get_peak_memory, run_job_file, time_call


class StageTimer:
    """Times argument stage at the batch size that was fastest on a subset spread over the items."""

    def __init__(self, sizes: list[int]) -> None:
        self.sizes, self.seconds, self.best_sizes, self.trials = sizes, 0.0, [], []

    def run_stage(self, function: Callable[[list, int], list], items: list, sizes: list[int] | None = None) -> list:
        sizes = sizes or self.sizes
        subset = items[:: max(1, len(items) // max(8, *sizes))] if len(sizes) > 1 else items
        runs = {size: time_call(function, subset, size) for size in sizes}
        best = min(runs, key=lambda size: runs[size][0])
        seconds, results = runs[best] if subset == items else time_call(function, items, best)
        self.seconds += seconds
        self.best_sizes.append(str(best))
        self.trials.append({size: round(run[0] / len(subset), 3) for size, run in runs.items()})
        return results

    def build_result(self, pairs: list, logprobs: list[float], texts: list[str]) -> dict:
        results = {"seconds": self.seconds, "batch_sizes": ", ".join(self.best_sizes), "trials": self.trials}
        return results | {"peak": get_peak_memory(), "pairs": pairs, "logprobs": logprobs, "texts": texts}


def run_lm_eval(job: dict) -> dict:
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    lm = HFLM(job["model"], dtype="float32", device="cpu")

    def bind_method(request_type: str) -> Callable[[list, int], list]:
        def run_batches(arguments: list, size: int) -> list:
            lm.batch_size_per_gpu = size
            return getattr(lm, request_type)(
                [Instance(request_type, {}, tuple(argument), 0) for argument in arguments], disable_tqdm=True
            )

        return run_batches

    bind_method("loglikelihood")([("Warm up", " now")], 1)
    timer = StageTimer(job["batch_sizes"])
    logprobs = [logprob for logprob, _ in timer.run_stage(bind_method("loglikelihood"), job["pairs"], [1, 4])]
    prompts = [(prompt, job["generation"]) for prompt in job.get("prompts", [])]
    return timer.build_result(
        job["pairs"], logprobs, timer.run_stage(bind_method("generate_until"), prompts) if prompts else []
    )


def run_lm_eval_on_server(job: dict) -> dict:
    """Score with its GGUF back end. That cannot limit `max_gen_toks`, so generate with its completions back end."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.gguf import GGUFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    address = f"{job['url']}/v1/completions"
    generator = LocalCompletionsAPI(address, None, model="timed", tokenized_requests=False, num_concurrent=4)
    pairs = [Instance("loglikelihood", {}, tuple(pair), 0) for pair in job["pairs"]]
    prompts = [Instance("generate_until", {}, (prompt, job["generation"]), 0) for prompt in job["prompts"]]
    scoring_seconds, logprobs = time_call(GGUFLM(job["url"]).loglikelihood, pairs)
    generation_seconds, texts = time_call(generator.generate_until, prompts)
    return {"seconds": scoring_seconds + generation_seconds, "logprobs": logprobs, "texts": texts}


def run_boolq_task(job: dict) -> dict:
    """Run lm-eval's own BoolQ task, on the job's items in place of its download."""
    import datasets
    import lm_eval
    import yaml

    config = yaml.safe_load((Path(lm_eval.__file__).parent / "tasks/super_glue/boolq/default.yaml").read_text())
    items = datasets.Dataset.from_list(job["items"])
    config |= {"custom_dataset": lambda **_: datasets.DatasetDict(train=items, validation=items)}
    evaluation = lm_eval.simple_evaluate("hf", {"pretrained": job["model"], "dtype": "float32"}, [config], device="cpu")
    samples = sorted(evaluation["samples"]["boolq"], key=lambda sample: sample["doc_id"])
    logprobs = [[logprob for logprob, _ in sample["filtered_resps"]] for sample in samples]
    return {"logprobs": logprobs, "correct": [bool(sample["acc"]) for sample in samples]}


def run_lm_polygraph(job: dict) -> dict:
    """Compute the statistics of sequence probability, semantic entropy and P(True), with no entailment model."""
    from lm_polygraph.stat_calculators import GreedyProbsCalculator, SamplingGenerationCalculator
    from lm_polygraph.stat_calculators.prompt import PromptCalculator
    from lm_polygraph.utils.generation_parameters import GenerationParameters
    from lm_polygraph.utils.model import WhiteboxModel

    tokenizer = AutoTokenizer.from_pretrained(job["model"], padding_side="left")
    transformers_model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    settings = GenerationParameters(temperature=0.9, top_k=0, stop_strings=["\n"])
    model = WhiteboxModel(transformers_model, tokenizer, job["model"], generation_parameters=settings)
    # It forbids the EOS token at the first step, which changes every other token's probability.
    generate = model.generate
    model.generate = lambda **options: generate(**options | {"min_new_tokens": 0})

    def bind_calculator(calculator: Callable, *names: str) -> Callable[[list, int], list]:
        def run_batches(texts: list, size: int) -> list:
            results = []
            for first in range(0, len(texts), size):
                batch = texts[first : first + size]
                statistics = calculator({"input_texts": batch, "greedy_texts": batch}, batch, model, 16)
                results += zip(*(statistics[name] for name in names), strict=True)
            return results

        return run_batches

    greedy = bind_calculator(GreedyProbsCalculator(output_attentions=False), "greedy_texts")
    sampled = bind_calculator(
        SamplingGenerationCalculator(10), "sample_texts", "sample_tokens", "sample_log_likelihoods"
    )
    verifier = PromptCalculator()
    verifier.prompt, verifier.expected = "{q}", " True"  # the paper's prompt, in place of its own
    verified = bind_calculator(verifier, "p_true")
    greedy(["Warm up"], 1)
    torch.manual_seed(0)
    timer = StageTimer(job["batch_sizes"])
    texts = [text.partition("\n")[0].strip() for (text,) in timer.run_stage(greedy, job["prompts"])]
    samples = timer.run_stage(sampled, job["prompts"])
    verifications = [
        prompt.replace("{response}", text) for prompt, text in zip(job["verifications"], texts, strict=True)
    ]
    pairs, logprobs = (
        [(verification, " True") for verification in verifications],
        [float(p) for (p,) in timer.run_stage(verified, verifications)],
    )

    for prompt, prompt_samples in zip(job["prompts"], samples, strict=True):
        for text, tokens, likelihoods in zip(*prompt_samples, strict=True):
            if (
                tokenizer.encode(prompt + text) == tokenizer.encode(prompt) + tokens
            ):  # The text encodes to the sampled tokens.
                pairs.append((prompt, text))
                logprobs.append(sum(likelihoods))
    return timer.build_result(pairs, logprobs, texts)


def run_transformers(job: dict) -> dict:
    """Sample chains of thought from the whole vocabulary. A batch size counts prompts."""
    tokenizer = AutoTokenizer.from_pretrained(job["model"], padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    options = {"do_sample": True, "top_k": 0, "top_p": 1.0, **job["generation"]}

    def run_batches(prompts: list, size: int) -> list:
        texts = []
        for start in range(0, len(prompts), size):
            batch = tokenizer(prompts[start : start + size], return_tensors="pt", padding=True)
            token_ids = model.generate(**batch, **options)[:, batch["input_ids"].shape[1] :]
            texts += tokenizer.batch_decode(token_ids, skip_special_tokens=True)
        return texts

    model.generate(**tokenizer("Warm up", return_tensors="pt"), max_new_tokens=2)
    torch.manual_seed(0)
    timer = StageTimer(job["batch_sizes"])
    messages = [[{"role": "user", "content": message}] for message in job["messages"]]
    prompts = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return timer.build_result([], [], timer.run_stage(run_batches, sorted(prompts, key=len)))


if __name__ == "__main__":
    runners = {"report": run_lm_eval, "curve": run_lm_eval, "scores": run_lm_polygraph, "sampling": run_transformers}
    runners |= {"harness": run_boolq_task, "server": run_lm_eval_on_server}
    run_job_file(lambda job: runners[job["work"]](job))
