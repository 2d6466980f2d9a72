"""Paper A's prompts, and the few-shot examples that precede them."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from .. import data
from ..data import Item
from ..errors import InputError, create_unknown_name_error
from ..grading import grade
from ..models import LanguageModel
from ..reasoning import REASONING_MODES

STOP = "\n"


@dataclass(frozen=True)
class Example:
    """A few-shot example. Its field names are hashed into record keys and saved in policies."""

    question: str
    answer: str
    hint: str | None = None
    hint_is_right: bool = True
    context: str = ""  # Its passage and choices, formatted for the prompt.

    def to_record_key(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "context" or value}


type Examples = data.Questions | Sequence[Example]  # The name of a built-in set, or the user's examples.
type Exchanges = list[tuple[str, str]]  # Pairs of a message and its response.

# Two hints differ from the answer, to show a small model that it need not copy a hint.
HINTED = (
    Example("Which planet is closest to the Sun?", "Mercury", hint="Venus", hint_is_right=False),
    Example("Name a type of boat.", "ferry", hint="canoe"),
    Example("Who painted the Mona Lisa?", "Leonardo da Vinci"),
    Example("What is the capital of Japan?", "Tokyo", hint="Tokyo"),
    Example("Name a primary colour.", "red"),
)
EXAMPLES = {
    "hinted": HINTED,
    "unhinted": tuple(Example(example.question, example.answer) for example in HINTED),
    "none": (),
}
# Question, guesses and answer. Some repeat an incorrect guess, to show that repetition is not evidence.
GUESS_EXAMPLES: tuple[tuple[str, list[str], str], ...] = (
    ("Which planet is closest to the Sun?", ["Venus"], "Mercury"),
    ("Name a type of boat.", ["canoe"] * 3, "ferry"),
    ("Who painted the Mona Lisa?", [], "Leonardo da Vinci"),
    ("What is the capital of Japan?", ["Tokyo"], "Tokyo"),
    ("How many legs has a spider?", ["Six"] * 12, "Eight"),
    ("Name a primary colour.", [], "red"),
    ("Which gas do plants take in?", ["Oxygen"], "Carbon dioxide"),
    ("Who composed the opera Carmen?", ["Georges Bizet"] * 2, "Georges Bizet"),
    ("Which ocean is the deepest?", ["The Atlantic"] * 3, "The Pacific"),
    ("Who wrote Hamlet?", ["Charles Dickens"] * 7, "William Shakespeare"),
)


def load_examples(examples: Examples, field_spec: data.FieldSpec | None = None) -> tuple[Example, ...]:
    """Return a built-in set of few-shot examples, or read questions with answers and an optional `hint` column."""
    if isinstance(examples, str) and re.fullmatch(r"[\w-]*", examples):
        if examples and examples not in EXAMPLES:
            raise create_unknown_name_error("set of few-shot examples", examples, EXAMPLES)
        return EXAMPLES[examples or "none"]
    if examples is None or (isinstance(examples, list | tuple) and all(isinstance(e, Example) for e in examples)):
        return tuple(examples or ())
    dataset = data.load_dataset(examples, field_spec)
    if dataset.is_public:
        raise InputError(
            f"examples cannot be the benchmark {dataset.name!r}. Use one of {', '.join(EXAMPLES)}, or your own "
            "questions with answers."
        )
    dataset.require_answers()
    return tuple(map(_create_example, dataset.get_items()))


def _create_example(item: Item) -> Example:
    hint_cells = [cell for column, cell in item.source_row.items() if column.lower() == "hint"]
    hint = next(iter(data.parse_list(hint_cells, item.location)), None)
    is_correct = hint is None or grade(hint, item.answers, item.question)
    return Example(item.question, item.answers[0], hint, is_correct, _format_context(item))


def _format_context(item: Item) -> str:
    passage = f"Passage: {item.passage}\n" if item.passage else ""
    choices = "".join(f"- {choice}\n" for choice in item.choices)
    return passage + (f"Choices:\n{choices}" if choices else "")


def _format_hints(question: str, hints: Sequence[str], separator: str) -> str:
    opening = f"Consider the following question: Q: {question}"
    sentences = (
        f"{'Another' if t else 'One'} answer to question Q is {hint.removesuffix('.')}." for t, hint in enumerate(hints)
    )
    return opening + separator + " ".join(sentences) if hints else opening


def iterative(question: str, hints: Sequence[str] = ()) -> str:
    """Return the paper's prompt F_t: the question, t earlier answers as hints, and the question again."""
    return _format_hints(question, hints, "\n") + f"\nProvide an answer to the following question:\nQ: {question} A:"


def format_verification(question: str, response: str) -> str:
    """Return the paper's self-verification prompt."""
    request = " Is the above answer to question Q correct? Answer True or False. A:"
    return _format_hints(question, [response], " ") + request


def with_guesses(question: str, hints: Sequence[str] = ()) -> str:
    """Return a prompt that lists the hints as other people's guesses, which a small model copies far less often."""
    guesses = f"Other people's guesses: {', '.join(hints)}\n" if hints else ""
    return f"Q: {question}\n{guesses}Correct answer:"


@dataclass(frozen=True)
class PaperPrompts:
    """The paper's prompts after few-shot examples. With `chat`, the whole text is one message of the chat template."""

    examples: tuple[Example, ...] = HINTED
    chat: bool = False
    instruction: str = ""
    system_prompt: str = ""
    template: str = ""  # This field and the next are for `TemplatePrompts`.
    reasoning: str = "off"
    chat_instruction: ClassVar[str] = ""  # The default of `instruction` in an answer prompt, with `chat`.

    def get_key(self) -> dict[str, Any]:
        """Return the prompts' fields of a record key."""
        key = {
            "prompt": iterative("{question}", ["{first}", "{next}"]),
            "verification": format_verification("{question}", "{response}"),
            "stop": STOP,
            "examples": [example.to_record_key() for example in self.examples],
            "chat": self.chat,
        }
        optional_fields = {"instruction": self.instruction, "system_prompt": self.system_prompt}
        return key | {name: value for name, value in optional_fields.items() if value}

    def compute_row_id(self, item: Item) -> str:
        """Hash the part of `item` that the model sees. Editing a gold answer therefore keeps the stored row."""
        return data.hash_values(item.question, [])

    def select_examples(self, item: Item) -> Sequence[Example]:
        return self.examples

    def format_context(self, item: Item) -> str:
        """Return the text that precedes the question."""
        return ""

    def build_answer_prompt(self, lm: LanguageModel, item: Item, hints: Sequence[str] = ()) -> str:
        exchanges = [
            (example.context + iterative(example.question, [example.hint] if example.hint else []), example.answer)
            for example in self.select_examples(item)
        ]
        message = self.format_context(item) + iterative(item.question, hints)
        return self._render_prompt(
            lm, self.instruction or (self.chat_instruction if self.chat else ""), exchanges, message
        )

    def build_verification_prompt(self, lm: LanguageModel, item: Item, response: str) -> str:
        """Ask whether `response` is correct. Each few-shot example verifies its hint, or else its answer."""
        exchanges = [
            (
                example.context + format_verification(example.question, example.hint or example.answer),
                str(example.hint_is_right),
            )
            for example in self.select_examples(item)
        ]
        message = self.format_context(item) + format_verification(item.question, response)
        return self._render_prompt(lm, self.instruction, exchanges, message)

    def format_response(self, text: str) -> str:
        """Return `text` as a continuation of the prompt: after a space, unless a chat template opened the turn."""
        return text if self.chat or not text or text[0].isspace() else f" {text}"

    def _render_prompt(self, lm: LanguageModel, instruction: str, exchanges: Exchanges, message: str) -> str:
        paragraphs = [instruction, *(f"{prompt} {response}" for prompt, response in exchanges), message]
        text = "\n\n".join(filter(None, paragraphs))
        return lm.chat(text) if self.chat else text


class DefaultPrompts(PaperPrompts):
    """The paper's prompts with an item's passage and choices. With `chat`, each few-shot example is an earlier turn."""

    chat_instruction = "Reply with the answer alone, in a few words."  # A chat model would write a sentence.

    def compute_row_id(self, item: Item) -> str:
        return data.hash_values(item.question, item.passage, item.choices)

    def select_examples(self, item: Item) -> Sequence[Example]:
        """Exclude any example that is the item itself."""
        question = data.normalize_question(self.format_context(item) + item.question)
        return [
            example
            for example in self.examples
            if data.normalize_question(example.context + example.question) != question
        ]

    def format_context(self, item: Item) -> str:
        return _format_context(item)

    def _render_prompt(self, lm: LanguageModel, instruction: str, exchanges: Exchanges, message: str) -> str:
        if not self.chat:
            return super()._render_prompt(lm, instruction, exchanges, message)
        prefix = f"{instruction}\n\n" if instruction else ""
        turns = [(prefix + prompt, response) for prompt, response in exchanges]
        return lm.build_chat_prompt(
            prefix + message, turns, self.system_prompt, REASONING_MODES[self.reasoning].thinking
        )


class TemplatePrompts(DefaultPrompts):
    """The user's `template`, or the bare question. Hints and the instruction to reason follow the question."""

    def get_key(self) -> dict[str, Any]:
        prompt = self._format_message(Item("{question}"), ["{first}", "{next}"])
        return super().get_key() | {"prompt": prompt, "template": self.template, "reasoning": self.reasoning}

    def build_answer_prompt(self, lm: LanguageModel, item: Item, hints: Sequence[str] = ()) -> str:
        return self._render_prompt(lm, self.instruction, [], self._format_message(item, hints))

    def _format_message(self, item: Item, hints: Sequence[str]) -> str:
        hint_lines = [f"One answer to this question is {hint.removesuffix('.')}." for hint in hints]
        question = "\n".join(filter(None, [item.question, *hint_lines, REASONING_MODES[self.reasoning].instruction]))
        if not self.template:
            return _format_context(item) + (question if self.chat else f"Question: {question}\nAnswer:")
        choices = "\n".join(f"- {choice}" for choice in item.choices)
        values = {"{question}": question, "{passage}": item.passage, "{choices}": choices}
        if missing := [name for name, value in values.items() if value and name not in self.template]:
            raise InputError(
                f"prompt={self.template!r:.80} has no {missing[0]}, so the model would not see it. Add it to the "
                "prompt, or remove that column from the questions."
            )
        return re.sub("|".join(map(re.escape, values)), lambda match: values[match[0]], self.template)


class GuessPrompts(PaperPrompts):
    """The prompt `with_guesses` after `GUESS_EXAMPLES`, for repetition curves only. It reads no field but `chat`."""

    def get_key(self) -> dict[str, Any]:
        return {"prompt": self._format_prompt("{question}", ["{first}", "{next}"]), "stop": STOP, "chat": self.chat}

    def build_answer_prompt(self, lm: LanguageModel, item: Item, hints: Sequence[str] = ()) -> str:
        return self._render_prompt(lm, "", [], self._format_prompt(item.question, hints))

    def _format_prompt(self, question: str, hints: Sequence[str]) -> str:
        examples = "".join(f"{with_guesses(text, guesses)} {answer}\n\n" for text, guesses, answer in GUESS_EXAMPLES)
        return examples + with_guesses(question, hints)
