"""The decoding loop, for greedy and sampled sequences on any decoder.

Its state is a few arrays with one entry for each sequence, so a step is a fixed number of array operations. A query is
one position whose next token is needed. A sequence has one query in a step, and one more for each draft token.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ..base import Completion, truncate_at_stop
from .runner import StepFunction, TokenIds, compute_logprobs
from .sampling import derive_sample_keys, sample_tokens
from .tokenization import StopTokens, TextCodec

# Matched suffix length -> draft length, for most sequences and for the slowest ones. A batch takes as many steps as its
# slowest sequence, and each step reads every weight, so the slowest draft from shorter matches.
DRAFT_LENGTHS = {1: (0, 2), 2: (0, 3), 3: (0, 5), 4: (2, 6), 6: (4, 8), 12: (6, 16), 24: (24, 24), 48: (32, 32)}
SLOWEST_COUNT = 4
MIN_ADMITTED_FRACTION = 1 / 8  # of a batch. Admitting sequences costs a forward pass, however few they are.


class DecodingStep:
    """The queries of one step. Those of one sequence are adjacent and in order."""

    def __init__(self, token_ids: np.ndarray, active: np.ndarray, lengths: np.ndarray, counts: np.ndarray) -> None:
        self.token_ids = token_ids  # [all sequences, positions]. Draft tokens follow a sequence's accepted tokens.
        # For each active sequence: its index, accepted length, query count and first query.
        self.active, self.lengths, self.query_counts = active, lengths, counts
        self.first_queries = counts.cumsum() - counts
        # For each query: its sequence, its offset in that sequence's queries, and the position of its input token.
        self.sequences = active.repeat(counts)
        self.offsets = np.arange(len(self.sequences)) - self.first_queries.repeat(counts)
        self.positions = lengths.repeat(counts) - 1 + self.offsets


class Decoder(Protocol):
    max_batch_size: int
    supports_drafts: bool

    def compute_logits(self, step: DecodingStep) -> Iterator[tuple[Tensor, np.ndarray, np.ndarray]]:
        """Yield batches of logits, the indices of the queries that they serve, and each such query's row."""


class MergingDecoder:
    """A decoder on a `ModelRunner`, in which the samples of a prompt share a request while their tokens are equal.

    With three samples of "Name a city:", the model runs four requests, where a padded batch would run nine rows:

        step 1    samples 0, 1 and 2 share a request      0 and 1 sample " New", and 2 samples " Paris"
        step 2    " New" (0, 1) and " Paris" (2)          0 and 1 sample " York", and 2 ends
        step 3    " New York" (0, 1)                      both end
    """

    def __init__(self, run_step: StepFunction, sequence_count: int, supports_drafts: bool) -> None:
        self.run_step, self.max_batch_size, self.supports_drafts = run_step, sequence_count, supports_drafts
        self.request_indices = np.zeros(sequence_count, int)  # of each sequence, in the previous step

    def compute_logits(self, step: DecodingStep) -> Iterator[tuple[Tensor, np.ndarray, np.ndarray]]:
        members_by_key: dict[tuple[bytes, int], list[int]] = {}
        requests, parent_indices = [], []
        columns = (step.active, step.lengths, step.query_counts, step.first_queries)
        for sequence, length, query_count, first_query in np.column_stack(columns).tolist():
            token_ids = step.token_ids[sequence, : length + query_count - 1]
            first_queries = members_by_key.setdefault((token_ids.tobytes(), length), [])
            if not first_queries:
                requests.append((token_ids[:length].tolist(), token_ids[length:].tolist()))
                parent_indices.append(int(self.request_indices[sequence]))
            first_queries.append(first_query)
        members = list(members_by_key.values())
        self.request_indices[step.sequences[np.concatenate(members)]] = np.arange(len(members)).repeat(
            list(map(len, members))
        )
        for logits, locations in self.run_step(requests, parent_indices):
            served = [(first + offset, row) for index, offset, row in locations for first in members[index]]
            queries, rows = np.array(served).T
            yield logits, queries, rows


def propose_draft_tokens(
    token_ids: np.ndarray, active: np.ndarray, lengths: np.ndarray, generated_counts: np.ndarray, max_new_tokens: int
) -> DecodingStep:
    """Write drafts after the active sequences by prompt lookup, and return the step that verifies them.

    A draft is what followed the sequence's suffix when it last occurred. Small models often loop. Verifying several
    tokens in one step reads the weights and the cache once for all of them, and an incorrect draft costs only time.
    """
    # Short answers seldom loop, so a draft is at most half as long as the generated text.
    max_counts = np.minimum(max_new_tokens - generated_counts - 1, generated_counts // 2)
    is_slowest = (generated_counts.argsort(stable=True).argsort() < SLOWEST_COUNT).astype(int)
    sources, draft_counts = np.zeros((2, len(active)), int)
    # With one character for each token, numpy's string search finds a suffix in all sequences at once.
    histories = token_ids.view(f"U{token_ids.shape[1]}")[:, 0]
    matched = np.flatnonzero(max_counts)
    for match_length, draft_lengths in DRAFT_LENGTHS.items():
        suffix_positions = (lengths[matched, None] + np.arange(-match_length, 0)).clip(0)
        suffixes = token_ids[active[matched, None], suffix_positions].view(f"U{match_length}")[:, 0]
        starts = np.strings.rfind(histories[active[matched]], suffixes, 0, lengths[matched] - 1)
        is_matched = (starts >= 0) & (starts + match_length < lengths[matched])
        matched = matched[is_matched]
        sources[matched] = starts[is_matched] + match_length
        draft_counts[matched] = np.take(draft_lengths, is_slowest[matched])

    step = DecodingStep(token_ids, active, lengths, np.minimum(draft_counts, max_counts) + 1)
    periods = (lengths - sources).repeat(step.query_counts)
    source_positions = sources.repeat(step.query_counts) + step.offsets % periods
    token_ids[step.sequences, step.positions + 1] = token_ids[step.sequences, source_positions]
    return step


@dataclass
class Generation:
    """The settings of one `generate` call."""

    codec: TextCodec
    max_new_tokens: int
    stops: StopTokens
    temperature: float
    sample_count: int
    seed: int
    # The log-probability of each text that a token with an empty suffix ended, by (generated count, *token_ids).
    stopped_logprobs: dict[tuple[int, ...], float] = field(default_factory=dict)

    def complete_prompts(
        self, decoder: Decoder, prompts: list[str], prompt_ids: list[TokenIds]
    ) -> list[list[Completion]]:
        """Return `sample_count` completions of each prompt. Waiting sequences replace finished ones."""
        prompt_lengths = np.repeat(list(map(len, prompt_ids)), self.sample_count)
        token_ids = np.zeros((len(prompt_lengths), prompt_lengths.max() + self.max_new_tokens), np.uint32)
        for index, ids in enumerate(prompt_ids):
            token_ids[index * self.sample_count : (index + 1) * self.sample_count, : len(ids)] = ids
        keys = np.concatenate([derive_sample_keys(self.seed, prompt, self.sample_count) for prompt in prompts])
        lengths, logprobs, is_stopped = prompt_lengths.copy(), np.zeros(len(keys)), np.zeros(len(keys), bool)

        active, waiting = np.arange(0), np.arange(len(keys))
        while len(active) or len(waiting):
            free_count = decoder.max_batch_size - len(active)
            if free_count >= decoder.max_batch_size * MIN_ADMITTED_FRACTION:
                active, waiting = np.concatenate([active, waiting[:free_count]]), waiting[free_count:]
            if decoder.supports_drafts and not self.temperature:
                generated_counts = lengths[active] - prompt_lengths[active]
                step = propose_draft_tokens(token_ids, active, lengths[active], generated_counts, self.max_new_tokens)
            else:
                step = DecodingStep(token_ids, active, lengths[active], np.ones_like(active))
            offsets = step.positions + 1 - prompt_lengths[step.sequences]  # of each query's token in its completion
            next_ids, next_logprobs = self._select_tokens(decoder, step, keys[step.sequences], offsets)
            is_stop = self._detect_stops(step, next_ids, offsets)

            # A sequence accepts tokens up to its first that differs from the draft or ends the text.
            is_last = is_stop | (next_ids != token_ids[step.sequences, step.positions + 1])
            is_last[step.first_queries + step.query_counts - 1] = True
            last_queries = np.flatnonzero(is_last)
            last_queries = last_queries[last_queries.searchsorted(step.first_queries)]
            is_accepted = np.arange(len(next_ids)) <= last_queries.repeat(step.query_counts)
            logprobs[active] += np.add.reduceat(np.where(is_accepted, next_logprobs, 0), step.first_queries)
            lengths[active], is_stopped[active] = step.positions[last_queries] + 2, is_stop[last_queries]
            token_ids[active, lengths[active] - 1] = next_ids[last_queries]
            active = active[~is_stopped[active] & (offsets[last_queries] + 1 < self.max_new_tokens)]

        sequences = (row[:length].tolist() for row, length in zip(token_ids, lengths, strict=True))
        columns = (prompt_lengths.tolist(), logprobs.tolist(), is_stopped.tolist())
        completions = list(map(self._build_completion, sequences, *columns, strict=True))
        return [completions[start : start + self.sample_count] for start in range(0, len(keys), self.sample_count)]

    def _select_tokens(
        self, decoder: Decoder, step: DecodingStep, keys: np.ndarray, offsets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each query's next token and its log-probability. Nothing else leaves the model's device."""
        next_ids, next_logprobs = np.empty(len(keys), int), np.empty(len(keys))
        for logits, queries, rows in decoder.compute_logits(step):
            inputs = np.stack([rows, keys[queries], offsets[queries]])
            device_rows, device_keys, device_offsets = torch.as_tensor(inputs, device=logits.device)
            logprobs = compute_logprobs(logits)
            if self.temperature:
                selected_ids = sample_tokens(logprobs, device_rows, device_keys, device_offsets, self.temperature)
            elif logprobs.is_cpu:  # numpy's argmax is vectorized, and torch's is not.
                selected_ids = device_rows.new_tensor(logprobs.numpy().argmax(1)[rows])
            else:
                selected_ids = logprobs.argmax(1)[device_rows]
            next_ids[queries] = selected_ids.cpu().numpy()
            next_logprobs[queries] = logprobs[device_rows, selected_ids].cpu().numpy()
            # A stop token's probability is summed over all the tokens that would end the text at the same character.
            for stop_id in self.stops.suffix_by_id.keys() & next_ids[queries].tolist():
                is_stop_id = next_ids[queries] == stop_id
                stop_logprobs = logprobs[:, self.stops.ids_by_suffix[self.stops.suffix_by_id[stop_id]]].logsumexp(1)
                next_logprobs[queries[is_stop_id]] = stop_logprobs.cpu().numpy()[rows[is_stop_id]]
        return next_ids, next_logprobs

    def _detect_stops(self, step: DecodingStep, next_ids: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Return whether each query's next token ends its text, alone or together with the preceding tokens."""
        is_stop = np.isin(next_ids, list(self.stops.suffix_by_id))
        for query in np.flatnonzero(np.isin(next_ids, self.stops.partial_stop_ids)):
            end = step.positions[query] + 1
            start = end - min(offsets[query], self.stops.max_stop_tokens - 1)
            tail = self.codec.decode_tokens(
                [*step.token_ids[step.sequences[query], start:end].tolist(), next_ids[query]]
            )
            is_stop[query] = truncate_at_stop(tail, self.stops.strings) != tail
        return is_stop

    def _build_completion(
        self, token_ids: TokenIds, prompt_length: int, logprob: float, is_stopped: bool
    ) -> Completion:
        if self.stops.suffix_by_id.get(token_ids[-1]) == "":
            self.stopped_logprobs[len(token_ids) - 1 - prompt_length, *token_ids[:-1]] = logprob
        text = self.codec.decode_tokens(
            token_ids[prompt_length : -1 if token_ids[-1] in self.codec.eos_token_ids else None]
        )
        return Completion(truncate_at_stop(text, self.stops.strings), logprob, cut_off=not is_stopped)
