"""Models behind a server give the local engine's numbers, or report that they cannot."""

import json
import math
import re
import shutil

import numpy as np
import pytest
import servers
import tiny_models
from commands import run_command
from reference import ReferenceModel

import uqnb
from uqnb import protocol
from uqnb.epistemic.estimators import estimate_information_from_counts
from uqnb.errors import InputError, ModelError
from uqnb.models.api import client
from uqnb.models.api.base import PROBE_PROMPT
from uqnb.records import format_server_fingerprint

PAIRS = [("The capital of", " France is Paris"), ("The capital of", " Yes"), ("Answer: ", "No"), ("Answer:", " é서")]
QUIZ = [{"question": f"Capital {number}?", "answer": "Oslo"} for number in range(40)]
needs_llama = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not installed")


@pytest.fixture(autouse=True)
def clear_api_keys(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "UQNB_API_KEY", "UQNB_API_HOST"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """Train a model, since a random one generates invalid UTF-8, which llama-server does not send."""
    texts = [f"<s>{tiny_models.TEXT}</s>", f"<s>{PROBE_PROMPT} Paris is the sky blue</s>"]
    return tiny_models.train_model(tmp_path_factory.mktemp("trained"), tiny_models.build_tokenizer("<s> $A"), texts)


@pytest.fixture(scope="module")
def lm(model_directory):
    return uqnb.load_model(model_directory)


@pytest.fixture(scope="module")
def gguf_file(model_directory):
    return servers.save_gguf(model_directory, model_directory / "tiny.gguf")


def assert_scores_match(api_model, lm):
    pairs = [*PAIRS, (lm.chat("Why?"), "Paris")]
    assert api_model.score([*PAIRS, (api_model.chat("Why?"), "Paris")]) == pytest.approx(lm.score(pairs), abs=1e-2)
    # The end lacks at most the mass outside the top tokens. A tenth of this vocabulary starts with a space.
    for pair, bound, exact in zip(PAIRS, api_model.score(PAIRS, " "), lm.score(PAIRS, " "), strict=True):
        (top,) = lm.next_tokens(["".join(pair)], api_model.identity.provenance["top_tokens"])
        outside = 1 - sum(math.exp(logprob) for _, logprob in top)
        assert -1e-2 < np.exp([exact, bound] - lm.score([pair])) @ [1, -1] < outside + 1e-2


@needs_llama
def test_llama_server_matches_local_scores_and_samples_full_vocabulary(gguf_file, lm):
    with servers.run_llama_server(gguf_file) as (url, _):
        api_model = uqnb.load_model("tiny", base_url=url)
        assert api_model.identity.settings["server"] == "llama-server"
        assert_scores_match(api_model, lm)
        (samples,) = api_model.generate(["The"], 1, None, temperature=20, samples=150)
        assert len({sample.text for sample in samples}) > 45  # its own top-k is 40
        assert not uqnb.load_model("tiny", base_url=url, samples_only=True).supports("score")


@needs_llama
def test_llama_server_rows_are_not_reused_after_file_is_overwritten(model_directory, tmp_path):
    reference = ReferenceModel(model_directory)
    reference.model.model.norm.weight.data *= 1.1  # This scales the logits, so every greedy text is unchanged.
    reference.model.save_pretrained(other_directory := shutil.copytree(model_directory, tmp_path / "other"))
    settings = []
    for directory in (model_directory, other_directory):
        with servers.run_llama_server(servers.save_gguf(directory, tmp_path / "model.gguf")) as (url, _):
            measurement = protocol.metrics(uqnb.load_model("tiny", base_url=url), QUIZ[:2], max_new_tokens=1)
            assert measurement.count_missing_rows() == len(measurement.rows()) == 2
            settings.append(measurement.model.identity.settings)
    assert settings[0] == settings[1]


@needs_llama
@pytest.mark.parametrize("slots", ["-np 2", ""])
def test_llama_server_processes_each_prompt_once(gguf_file, lm, slots):
    quiz = [{"question": f"{word} " * 60 + "?", "answer": "yes"} for word in "abcdefgh"]
    with servers.run_llama_server(gguf_file, slots) as (url, _):
        api_model = uqnb.load_model("tiny", base_url=url)
        protocol.metrics(api_model, quiz, choices=["yes", "no"], chat=False, max_new_tokens=1).rows()
    token_counts = re.findall(r"prompt eval time = .*? ms / +(\d+) tokens", gguf_file.with_suffix(".log").read_text())
    prompt_token_count = sum(map(len, lm.codec.encode_prompts([row["question"] for row in quiz])))
    assert (
        api_model.keeps_idle_slots == bool(slots)
        and prompt_token_count < sum(map(int, token_counts)) < 1.8 * prompt_token_count
    )


@needs_llama
def test_rows_keeps_saved_rows_when_server_stops(gguf_file, monkeypatch):
    monkeypatch.setattr(client, "MAX_RETRIES", 0)
    with servers.run_llama_server(gguf_file) as (url, process):
        measurement = protocol.metrics(uqnb.load_model("tiny", base_url=url), QUIZ[:8], max_new_tokens=1)
        score = measurement.model.score

        def kill_server_and_score(pairs, stop=None):
            if measurement.count_missing_rows() < 8:
                process.kill()
            return score(pairs, stop)

        monkeypatch.setattr(measurement.model, "score", kill_server_and_score)
        with pytest.raises(ModelError, match="does not respond"):
            measurement.rows()
    with servers.run_llama_server(gguf_file) as (url, _):
        resumed = protocol.metrics(uqnb.load_model("tiny", base_url=url), QUIZ[:8], max_new_tokens=1)
        assert resumed.count_missing_rows() == 6 and len(resumed.rows()) == 8


def test_echo_scores_match_local_scores(model_directory, lm):
    with servers.serve_mock_api(ReferenceModel(model_directory)) as server:
        assert_scores_match(api_model := uqnb.load_model("tiny", base_url=server.url), lm)
        assert api_model.generate(["The"], 5, None)[0][0].text == lm.generate(["The"], 5, None)[0][0].text
    expected_options = {"top_k": -1, "top_p": 1, "min_p": 0, "presence_penalty": 0, "frequency_penalty": 0}
    assert server.requests[-1][1].items() >= expected_options.items()


@pytest.mark.parametrize(("token", "is_end"), [("<turn|>", True), ("<|user|>", True), ("<|end_header_id|>", False)])
def test_echo_score_counts_only_tokens_that_end_generation(tmp_path, token, is_end):
    tokenizer = tiny_models.build_tokenizer("<s> $A")
    tokenizer.add_special_tokens({"additional_special_tokens": [token]})
    texts = [f"<s>Answer: Yes{token}", "<s>Answer: 日本語", f"<s>{PROBE_PROMPT} Paris is the sky"]
    directory = tiny_models.train_model(tmp_path, tokenizer, texts)
    eos_token_ids = [tokenizer.eos_token_id, *([tokenizer.convert_tokens_to_ids(token)] if is_end else [])]
    (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": eos_token_ids}))
    pairs = [("Answer:", " Yes"), ("Answer:", " 日本")]  # The second is followed by a partial character.
    with servers.serve_mock_api(ReferenceModel(directory)) as server:
        scores = uqnb.load_model("tiny", base_url=server.url).score(pairs, "\n")
    assert np.exp(scores) == pytest.approx(np.exp(uqnb.load_model(directory).score(pairs, "\n")), abs=0.01)
    assert (scores[0] > -1) == is_end and scores[1] < -3


def test_connect_model_uses_chat_samples_if_control_tokens_become_text(model_directory):
    with servers.serve_mock_api(ReferenceModel(model_directory)) as server:
        server.override = lambda body: (
            body.keys() == {"model", "prompt", "add_special_tokens"} and (200, {"tokens": [9]})
        )
        with pytest.warns(UserWarning, match="control tokens as plain text"):
            assert not uqnb.load_model("tiny", base_url=server.url).supports("score")


def test_policy_accepts_noise_in_server_fingerprint():
    def build_settings(logprob):
        return {"weights": format_server_fingerprint("", [logprob], tolerance=0.1)}

    policy = uqnb.Policy("doubt", 1, 0.1, 0.05, 50, 50, 0, fitted_to=build_settings(-1))
    policy.require_settings(build_settings(-1.05))
    with pytest.raises(InputError, match="weights"):
        policy.require_settings(build_settings(-1.2))


def test_echo_rows_follow_weights_but_not_address_or_noise(model_directory):
    missing_counts, reference = [], ReferenceModel(model_directory)
    for scale in (1, 1.002, 1.2):
        reference.model.model.norm.weight.data *= scale
        with servers.serve_mock_api(reference) as server:
            measurement = protocol.metrics(uqnb.load_model("tiny", base_url=server.url), QUIZ[:2], max_new_tokens=1)
            missing_counts.append(measurement.count_missing_rows())
            measurement.rows()
    assert missing_counts == [2, 0, 2]


@pytest.mark.parametrize("echo", ["ignored", "misaligned"])
def test_connect_model_rejects_invalid_echo(model_directory, echo):
    with servers.serve_mock_api(ReferenceModel(model_directory), echo) as server:
        assert not uqnb.load_model("tiny", base_url=server.url).supports("score")


def test_chat_samples_give_estimates_and_card_names_missing_metrics(tmp_path, capsys):
    def copy_hint(messages, seed, count):
        hints = [city for city in ("Oslo", "Bergen") if city in messages[-1]["content"]]
        return np.random.default_rng(seed).choice(hints or ["Oslo", "Bergen"], count).tolist()

    with servers.serve_mock_api(get_responses=copy_hint) as server:
        api_model = uqnb.load_model("hosted", base_url=server.url)
        scored = uqnb.ask(api_model, QUIZ[:3])
        assert "requests to 127.0.0.1" in capsys.readouterr().err and "t0" not in scored
        assert scored.mi.tolist() == pytest.approx(scored.se.tolist()) and scored.mi.min() > 0.3
        assert set(scored.estimated_from) == {"sample counts"} and "top-k" in api_model.identity.settings["sampling"]
        with pytest.raises(InputError, match="no log-probabilities"):
            uqnb.ask(api_model, QUIZ, scores=["sv"])

        (tmp_path / "q.csv").write_text("question,choices,answer\nCapital?,Oslo|Rome,Oslo")
        process = run_command("evaluate", "hosted", tmp_path / "q.csv", "--base-url", server.url)
        assert process.stdout.count("no log-probabilities") == 2, process.stdout + process.stderr
        assert "127.0.0.1" not in process.stdout


def test_jackknife_removes_most_counting_bias():
    rng, p = np.random.default_rng(0), np.full(4, 0.25)
    for copying in (0, 0.5):
        conditional = copying * np.eye(4) + (1 - copying) * p
        tables = [rng.multinomial(10, conditional) for _ in range(200)]
        uncorrected = np.mean([uqnb.mutual_information(p, table / 10) for table in tables])
        corrected, truth = (
            np.mean([estimate_information_from_counts(p, table) for table in tables]),
            uqnb.mutual_information(p, conditional),
        )
        assert abs(corrected - truth) < (uncorrected - truth) / 3


def test_client_retries_temporary_errors():
    with servers.serve_mock_api() as server:
        api_model = uqnb.load_model("hosted", base_url=server.url)
        server.failures += [429, 503, 500, 408]
        assert api_model.generate(["Capital?"])[0][0].text == "Oslo" and not server.failures


def test_api_key_reaches_only_its_host_and_no_record_or_error(monkeypatch, results):
    monkeypatch.setenv("OPENAI_API_KEY", "for-another-host")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "api-key: for-another-host")
    monkeypatch.setenv("UQNB_API_KEY", "secret-key")
    with servers.serve_mock_api() as server:
        uqnb.load_model("hosted", base_url=server.url)
        assert {key for *_, key in server.requests} == {None}

        monkeypatch.setenv("UQNB_API_HOST", "127.0.0.1")
        report = uqnb.evaluate(api_model := uqnb.load_model("hosted", base_url=server.url), QUIZ[:2])
        assert server.requests[-1][2] == "Bearer secret-key"
        assert "secret" not in report.to_html() + "".join(path.read_text() for path in results.rglob("*.json"))
        for status in (400, 401):
            server.failures.append(status)
            with pytest.raises(ModelError) as raised:
                api_model.generate(["Capital?"])
            assert "secret" not in str(raised.value) and raised.value.__suppress_context__
    with pytest.raises(InputError, match="UQNB_API_KEY"):
        uqnb.load_model("hosted", base_url="http://me:" + "secret@127.0.0.1/v1")
