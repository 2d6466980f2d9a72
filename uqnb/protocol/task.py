"""A task's prompts, the model calls behind an item's three metrics, and the grading of its generation."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, ClassVar, Self

import numpy as np

from ..data import Benchmark, Item, hash_values
from ..errors import create_unknown_name_error
from ..experiment import Experiment, score_groups
from ..grading import (
    Grader,
    extract_answer,
    extract_choice,
    extract_marked_answer,
    extract_number,
    get_function_name,
    get_grader,
    is_blank,
    is_number,
)
from ..models import Capability, Completion, LanguageModel
from ..reasoning import get_reasoning_mode
from ..records import Row

PROMPT_FIELD = re.compile(r"\{(question|passage|choices)\}")
PASSAGE_LINE = "Passage: {passage}\n"
STOP_SEQUENCES = ("Question:",)
MIN_TOKEN_LIMIT = 32  # The lower bound on a per-item `max_new_tokens`: enough for a short sentence.
PREFILLED_TOKEN_LIMIT = 128  # for a chat model whose turn starts with the answer
BINARY_INSTRUCTIONS = {("Yes", "No"): "Answer yes or no.\n", ("True", "False"): "Answer true or false.\n"}
PARSERS = {
    "first word": "Yes or no as the first word, as in paper B's BoolQ",
    "final number": "The number after “Final Answer:”, else the last number, as in paper B's GSM8K",
    "next word": "The text starts with the gold word, as in LAMBADA",
    "choice": "The choice that the text gives",
    "number": "The marked number, else the last on the first line",
    "first line": "The marked answer, else the first line",
}
FIXED_PARSERS = ("first word", "final number", "next word")  # Their grades are stored in the record's rows.
OPTIONAL_KEY_FIELDS = (  # They are in a record's key only if set, so that older keys stay valid.
    "top_tokens random_labels system_prompt reasoning prefill extended_token_limit sum_spellings".split()
)
# A dash is a minus sign unless it follows an operand, as in "16-3".
NUMBER_PATTERN = re.compile(r"((?<![\w)])[-−])?[$€£]?((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


# Paper B's own parsers are strict on purpose: the paper measures what such parsers cost.


def first_word(text: str) -> tuple[str | None, str]:
    """Return "Yes" or "No" if that is the first word, in any case, else None, and the rule's name."""
    word = re.search(r"\w+(?:[-'’]\w+)*", text)
    return (word[0].capitalize(), "first word") if word and word[0].lower() in ("yes", "no") else (None, "none")


def final_number(text: str) -> tuple[str | None, str]:
    """Return the number after the last "Final Answer:", else the last number, else None, and the rule's name."""
    _, marker, after_marker = text.rpartition("Final Answer:")
    if marker and (numbers := _find_numbers(after_marker)):
        return numbers[0], "final answer"
    numbers = _find_numbers(text)
    return (numbers[-1], "last number") if numbers else (None, "none")


def _find_numbers(text: str) -> list[str]:
    """Return the numbers in `text` in canonical form: "$1,250.00" becomes "1250"."""
    numbers = []
    for sign, digits in NUMBER_PATTERN.findall(text):
        value = Decimal(("-" if sign else "") + digits.replace(",", ""))
        number = f"{value:f}" if value else "0"
        numbers.append(number.rstrip("0").rstrip(".") if "." in number else number)
    return numbers


@dataclass(frozen=True)
class Task(Experiment):
    """The experiment that measures the three metrics. The fields up to `max_new_tokens` are those of `Benchmark`."""

    prompt: str
    scoring_cue: str
    generation_cue: str
    choices: tuple[str, ...]
    parser: str | Callable[[str], str | None]
    max_new_tokens: int | None  # None derives each item's limit from its longest answer.
    chat: bool = False
    system_prompt: str = ""
    reasoning: str = ""  # "cot" or "thinking", if `generation_cue` asks for it
    prefill: bool = False  # `scoring_cue` starts the assistant's turn, instead of ending the user's.
    stop: tuple[str, ...] = STOP_SEQUENCES
    extended_token_limit: int | None = None  # It replaces `max_new_tokens`, as far as the context length allows.
    sum_spellings: bool = False  # A choice's probability is the sum over `list_spellings`.
    examples: tuple[Item, ...] = ()  # few-shot examples
    example_source: Benchmark | None = None  # If set, `examples` hold only ids, to look up when a prompt is built.
    random_labels: bool = False  # The few-shot examples show randomly assigned choices, not their gold answers.
    top_tokens: int = 0  # how many of the most likely tokens at the answer position to store
    grader: Grader | None = None  # None selects the parser's own grading.
    omits_empty_passage: bool = False  # An item without a passage gets no `PASSAGE_LINE`.
    cli_arguments: tuple[str, ...] = field(default=(), compare=False)  # of `uqnb evaluate`, after the models

    kind: ClassVar[str] = "metrics"
    text_columns: ClassVar[tuple[str, ...]] = ("generation", "prediction")
    greedy_column: ClassVar[str] = "generation"

    @classmethod
    def from_benchmark(cls, benchmark: Benchmark) -> Self:
        if not callable(benchmark.parser) and benchmark.parser not in PARSERS:
            raise create_unknown_name_error("parser", benchmark.parser, PARSERS)
        prompt_parts = (benchmark.prompt, benchmark.scoring_cue, benchmark.generation_cue)
        return cls(*prompt_parts, tuple(benchmark.choices), benchmark.parser, benchmark.max_new_tokens)

    @classmethod
    def from_items(cls, items: Sequence[Item]) -> Task:
        """Infer the task of a user's items from their choices and gold answers."""
        header = (PASSAGE_LINE if any(item.passage for item in items) else "") + "Question: {question}\n"
        gold_answers = [answer for item in items for answer in item.answers]

        def build_task(instruction: str, parser: str, limit: int | None, choices: tuple[str, ...] = ()) -> Task:
            return cls(header + instruction, "Answer:", "Answer:", choices, parser, limit, omits_empty_passage=True)

        if items[0].choices:
            return build_task("Choices:\n{choices}\n", "choice", None)
        for choices, instruction in BINARY_INSTRUCTIONS.items():
            if len(gold_answers) == len(items) and {answer.capitalize() for answer in gold_answers} <= set(choices):
                return build_task(instruction, "choice", 8, choices)
        if all(map(is_number, gold_answers)):
            return build_task("Answer with a number.\n", "number", 32)
        return build_task("Answer in a few words.\n", "first line", None)

    def adapt_to_chat(self, can_prefill: bool) -> Task:
        """Let a chat model end its own turn. A prefill makes it start with the answer."""
        prefill = can_prefill and bool(self.scoring_cue)
        limit = PREFILLED_TOKEN_LIMIT if prefill else get_reasoning_mode("cot").max_new_tokens  # It may reason unasked.
        grader = self.effective_grader  # Paper B's parsers would reject a chat model's sentences.
        return replace(self, prefill=prefill, stop=(), extended_token_limit=limit, grader=grader)

    def apply_reasoning(self, name: str) -> Task:
        """Set how the generation reaches its answer. Log-probabilities are always scored without reasoning."""
        mode = get_reasoning_mode(name)
        if name == "off":
            return replace(self, generation_cue=self.scoring_cue)
        cue = self.generation_cue
        if cue == self.scoring_cue:  # Otherwise the task already asks for a solution, as GSM8K does.
            cue = ("" if self.prompt.endswith("\n") else "\n") + mode.instruction + ("" if self.chat else "\nSolution:")
        task = replace(self, reasoning=name, generation_cue=cue, extended_token_limit=mode.max_new_tokens)
        return replace(task, grader=self.effective_grader)

    @property
    def is_thinking(self) -> bool:
        return self.reasoning == "thinking"

    # Record key and row ids

    @property
    def parser_name(self) -> str:
        return self.parser if isinstance(self.parser, str) else "function"

    def get_record_key(self) -> dict[str, Any]:
        key = {
            "prompt": self.prompt,
            "scoring_cue": self.scoring_cue,
            "generation_cue": self.generation_cue,
            "choices": self.choices,
            "parser": self.parser_name,
            "max_new_tokens": self.max_new_tokens,
            "stop": self.stop,
            "chat": self.chat,
        }
        optional_fields = {name: getattr(self, name) for name in OPTIONAL_KEY_FIELDS}
        optional_fields["examples"] = [example.id for example in self.examples]
        return key | {name: value for name, value in optional_fields.items() if value}

    def compute_row_id(self, item: Item) -> str:
        """Hash the parts of a user's item that the model reads or scores. Editing any other part keeps its row."""
        scored_answers = () if self.get_choices(item) else item.answers[:1]
        return hash_values(item.question, scored_answers, item.passage, item.choices)

    # Prompts

    def get_choices(self, item: Item) -> Sequence[str]:
        return self.choices or item.choices

    def get_gold_answer(self, item: Item) -> str:
        """Return the item's first answer, in the letter case of the matching choice."""
        answer, choices = item.answers[0], self.get_choices(item)
        matches = (choice for choice in choices if choice.casefold() == answer.casefold())
        return answer if answer in choices else next(matches, answer)

    def get_token_limit(self, item: Item) -> int:
        """Return `max_new_tokens` or, if it is None, a power of two that fits the item's longest answer."""
        if self.max_new_tokens:
            return self.max_new_tokens
        max_byte_count = max(len(text.encode()) for text in item.choices or item.answers[:1])  # A token is ≥ 1 byte.
        return max(MIN_TOKEN_LIMIT, 2 ** (max_byte_count + 7).bit_length())

    def build_prompts(self, lm: LanguageModel, items: Sequence[Item], cue: str) -> list[str]:
        """Return each item's full prompt: the few-shot examples, the item and `cue`, in the chat template if set."""
        label_indices = np.random.default_rng(0).permutation(len(self.examples)).tolist()
        few_shot_prefix = "".join(map(self._format_example, self.examples, label_indices, strict=True))
        prompts = [few_shot_prefix + self._format_item(item) for item in items]
        if not self.chat:
            return [prompt + cue for prompt in prompts]
        is_direct = cue == self.scoring_cue
        options: dict[str, Any] = {"system_prompt": self.system_prompt, "thinking": self.is_thinking and not is_direct}
        if self.prefill and is_direct:
            return [lm.build_chat_prompt(prompt.rstrip("\n"), **options) + cue for prompt in prompts]
        return [lm.build_chat_prompt(prompt + cue, **options) for prompt in prompts]

    def _format_item(self, item: Item) -> str:
        """Fill the prompt's fields in one pass, so that braces in `item` are never read as fields."""
        template = (
            self.prompt.replace(PASSAGE_LINE, "") if self.omits_empty_passage and not item.passage else self.prompt
        )
        choice_lines = "\n".join(f"- {choice}" for choice in self.get_choices(item))
        values = {"question": item.question, "passage": item.passage, "choices": choice_lines}
        return PROMPT_FIELD.sub(lambda match: values[match[1]], template)

    def _format_example(self, example: Item, label_index: int) -> str:
        """Format a few-shot example. With `random_labels`, `label_index` assigns each choice equally often."""
        item = self.example_source.get_few_shot_example(example.id) if self.example_source else example
        shows_solution = item.solution and self.generation_cue not in ("", self.scoring_cue)
        solution = f"{self.generation_cue} {item.solution}\n" if shows_solution else ""
        text, choices = self._format_item(item) + solution + self.scoring_cue, self.get_choices(item)
        label = choices[label_index % len(choices)] if self.random_labels else self.get_gold_answer(item)
        separator = "" if text[-1].isspace() else " "
        return f"{text}{separator}{label}\n\n"

    @property
    def answer_prefix(self) -> str:
        """The space before an answer, unless the answer starts a line or the assistant's turn."""
        starts_turn = self.chat and not self.prefill
        return "" if starts_turn or (self.prompt + self.scoring_cue).endswith("\n") else " "

    def list_spellings(self, answer: str, choices: Sequence[str]) -> list[str]:
        """Return the continuations that give `answer`, in each common letter case that no other choice shares."""
        if not self.sum_spellings or len(choices) < 2:
            return [self.answer_prefix + answer]
        cases, prefixes = [answer, answer.lower(), answer[0].upper() + answer[1:]], [self.answer_prefix]
        if not any(" " in choice for choice in choices):
            cases += [answer.capitalize(), answer.upper()]
            prefixes = [" ", "", *([f"{self.answer_prefix}**"] if self.chat else [])]
        if sum(choice.casefold() == answer.casefold() for choice in choices) > 1:  # Co is not CO.
            cases = [answer]
        return [prefix + text for prefix in prefixes for text in dict.fromkeys(cases)]

    # Measuring

    def estimate_call_count(self, item: Item) -> int:
        choices = self.get_choices(item)
        return 2 + sum(len(self.list_spellings(choice, choices)) for choice in choices)

    def estimate_token_count(self, item: Item) -> float:
        return len(self._format_item(item)) / 4 + (self.extended_token_limit or self.get_token_limit(item))

    def get_required_capabilities(self) -> list[Capability]:
        """Omit "score": a model without log-probabilities still has a generation exact match."""
        requirements: dict[Capability, object] = {"chat": self.chat, "next_tokens": self.top_tokens}
        return [capability for capability, is_required in requirements.items() if is_required]

    def get_context_requirements(self, lm: LanguageModel, items: Sequence[Item]) -> list[tuple[str, int]]:
        """Return each item's generation prompt and token limit."""
        prompts = self.build_prompts(lm, items, self.generation_cue)
        limits = np.array([self.get_token_limit(item) for item in items])
        if self.extended_token_limit:  # Rounding down to a power of two lets most items share a batch.
            available_counts = 2 ** np.floor(np.log2(np.maximum(lm.room(prompts), 1)))
            limits = np.maximum(limits, np.minimum(available_counts, self.extended_token_limit)).astype(int)
        return list(zip(prompts, limits.tolist(), strict=True))

    def build_greedy_pair(self, lm: LanguageModel, item: Item, greedy_text: str) -> tuple[str, str]:
        return self.build_prompts(lm, [item], self.generation_cue)[0], greedy_text

    def score_candidates(
        self, lm: LanguageModel, prompts: Sequence[str], candidates: Sequence[Sequence[str]]
    ) -> list[list[float]]:
        """Return, for each prompt, the log-probability of each of its candidate answers."""
        groups = [
            [(prompt, text) for text in self.list_spellings(answer, answers)]
            for prompt, answers in zip(prompts, candidates, strict=True)
            for answer in answers
        ]
        # Spellings that the tokenizer does not distinguish have the same log-probability, and must count once.
        totals = (float(np.logaddexp.reduce(np.unique(logprobs))) for logprobs in score_groups(lm, groups))
        return [[next(totals) for _ in answers] for answers in candidates]

    def measure_items(
        self, lm: LanguageModel, items: Sequence[Item], stored_rows: Sequence[Row] | None = None
    ) -> list[Row]:
        prompts = self.build_prompts(lm, items, self.scoring_cue)
        scores: list[Row] = [{} for _ in items]
        if lm.supports("score"):
            candidates = [self.get_choices(item) or [self.get_gold_answer(item)] for item in items]
            scores = [
                {"choice_logprobs": logprobs} if self.get_choices(item) else {"gold_logprob": logprobs[0]}
                for item, logprobs in zip(items, self.score_candidates(lm, prompts, candidates), strict=True)
            ]
        rows = [
            {"generation": completion.text, "cut_off": completion.cut_off, **item_scores}
            for completion, item_scores in zip(self._generate_greedy(lm, items), scores, strict=True)
        ]
        if self.top_tokens:
            for row, top_tokens in zip(rows, lm.next_tokens(prompts, self.top_tokens), strict=True):
                row["top_tokens"] = [token for token, _ in top_tokens]
                row["top_logprobs"] = [logprob for _, logprob in top_tokens]
        return rows

    def _generate_greedy(self, lm: LanguageModel, items: Sequence[Item]) -> list[Completion]:
        """Generate each item's completion, with one call for each distinct token limit."""
        prompts, limits = zip(*self.get_context_requirements(lm, items), strict=True)
        completions: dict[int, Completion] = {}
        for limit in set(limits):
            indices = [index for index, item_limit in enumerate(limits) if item_limit == limit]
            batch = lm.generate([prompts[index] for index in indices], limit, self.stop)
            completions |= {index: completion for index, (completion,) in zip(indices, batch, strict=True)}
        return [completions[index] for index in range(len(items))]

    # Grading

    def compute_fixed_grades(self, item: Item, row: Row) -> Row:
        grades: Row = {}
        text = row["generation"]
        if self.parser == "first word":
            prediction, rule = first_word(text)
            grades = _build_grades(prediction, rule, prediction == item.answers[0].capitalize())
        elif self.parser == "final number":
            prediction, rule = final_number(text)
            grades = _build_grades(prediction, rule, prediction in _find_numbers(" ".join(item.answers)))
        elif self.parser == "next word":
            match = re.match(rf"{re.escape(self.answer_prefix + self.get_gold_answer(item))}(?!\w)", text)
            grades = _build_grades(next(iter(text.split()), None), "next word", bool(match))
        if (choices := self.get_choices(item)) and "choice_logprobs" in row:
            gold_index = choices.index(self.get_gold_answer(item))
            grades |= {"gold_logprob": row["choice_logprobs"][gold_index], "gold_choice": gold_index}
        return grades

    @property
    def effective_grader(self) -> Grader:
        return self.grader or get_grader("default")

    @property
    def grader_label(self) -> str:
        if self.parser in FIXED_PARSERS and not self.grader:
            return ""
        label = self.effective_grader.label
        return f"{label}, after {get_function_name(self.parser)}" if callable(self.parser) else label

    @property
    def uses_custom_grader(self) -> bool:
        return callable(self.parser) or self.effective_grader.is_custom

    def select_parser(self, has_choices: bool) -> str:
        """Return the name of the parser behind `generation_correct`. Setting `grader` can override `parser`."""
        if callable(self.parser) or not self.grader_label:
            return self.parser_name
        if self.effective_grader.name != "default":
            return "first line"
        if has_choices:
            return "choice"
        return "number" if self.parser in ("number", "final number") else "first line"

    def extract_final_answer(self, row: Row) -> str:
        """Return the answer in the row's generation, or "" if its reasoning was truncated before one."""
        text, is_numeric = row["generation"], self.select_parser(has_choices=False) == "number"
        marked_answer = extract_marked_answer(text)
        # Some chat templates open the thinking block in the prompt, so the generation has only its closing tag.
        is_unfinished = not marked_answer or (self.is_thinking and "</think>" not in text)
        if self.reasoning and row["cut_off"] and is_unfinished:
            return ""
        if callable(self.parser):
            return "" if is_blank(answer := self.parser(text)) else str(answer)
        # Without a prefill, a chat model works through a numeric problem even if it is not asked to.
        is_reasoning = bool(self.reasoning) or (is_numeric and not self.stop and not self.prefill)
        answer = extract_answer(text, is_reasoning=is_reasoning)
        return (extract_number(answer) or "") if is_reasoning and is_numeric and not marked_answer else answer

    def compute_grades(self, item: Item, row: Row) -> Row:
        answer, choices, grader = self.extract_final_answer(row), self.get_choices(item), self.effective_grader
        parser_name = self.select_parser(has_choices=bool(choices))
        if parser_name == "choice":
            text, lettered = answer if self.reasoning else row["generation"], "{choices}" in self.prompt
            prediction = extract_choice(text, choices, lettered, item.question)
            verdict = grader.get_verdict(text, [self.get_gold_answer(item)], item.question, choices, lettered)
        else:
            prediction = extract_number(answer) if parser_name == "number" else None if is_blank(answer) else answer
            verdict = grader.get_verdict(answer, item.answers, item.question)
        return _build_grades(prediction, self.parser_name, verdict == "correct") | {"undecided": verdict == "undecided"}


def _build_grades(prediction: str | None, rule: str, is_correct: bool) -> Row:
    return {"prediction": prediction or "", "rule": rule if prediction else "none", "generation_correct": is_correct}


def compute_example_id(item: Item) -> str:
    """Hash a user's few-shot example, including the answers and the solution that the prompt shows."""
    solution = [item.solution] if item.solution else []
    return hash_values(item.question, item.answers, item.passage, item.choices, *solution)
