"""The reference for the local back end: plain transformers in float32, one sequence at a time, with no cache."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer


class ReferenceModel:
    def __init__(self, name, model_class=None):
        self.is_encoder_decoder = AutoConfig.from_pretrained(name).is_encoder_decoder
        model_class = model_class or (AutoModelForSeq2SeqLM if self.is_encoder_decoder else AutoModelForCausalLM)
        self.model = model_class.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()
        self.tokenizer = AutoTokenizer.from_pretrained(name)

    @torch.no_grad()
    def compute_logprobs(self, prompt, token_ids):
        """Return the log-probabilities after `prompt`, and after each of `token_ids`."""
        prompt_ids = self.tokenizer.encode(prompt)
        if self.is_encoder_decoder:
            decoder_ids = torch.tensor([[self.model.config.decoder_start_token_id, *token_ids]])
            logits = self.model(torch.tensor([prompt_ids]), decoder_input_ids=decoder_ids, use_cache=False).logits
        else:
            logits = self.model(torch.tensor([prompt_ids + token_ids]), use_cache=False).logits
        return logits[0, -len(token_ids) - 1 :].log_softmax(-1)

    def score(self, prompt, continuation):
        """Return the log-probability and the token count of `continuation`."""
        token_ids = self.tokenizer.encode(continuation, add_special_tokens=False)
        return float(self.compute_logprobs(prompt, token_ids[:-1])[range(len(token_ids)), token_ids].sum()), len(
            token_ids
        )

    def generate_greedy(self, prompt, max_new_tokens):
        token_ids, total = [], 0.0
        for _ in range(max_new_tokens):
            logprob, token_id = self.compute_logprobs(prompt, token_ids)[-1].max(0)
            total += float(logprob)
            if token_id == self.tokenizer.eos_token_id:
                break
            token_ids.append(int(token_id))
        return self.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False), total


def assert_same_results(lm, reference, prompts, continuations, max_new_tokens):
    pairs = [(prompt, continuation) for prompt in prompts for continuation in continuations]
    for pair, actual in zip(pairs, lm.score(pairs), strict=True):
        expected, token_count = reference.score(*pair)
        assert abs(actual - expected) < 1e-3 * token_count, pair
    for prompt, (actual,) in zip(prompts, lm.generate(prompts, max_new_tokens, stop=None), strict=True):
        text, logprob = reference.generate_greedy(prompt, max_new_tokens)
        assert actual.text == text
        assert abs(actual.logprob - logprob) < 1e-3 * max_new_tokens
