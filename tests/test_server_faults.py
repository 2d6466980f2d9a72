"""A server's faults are never stored as a model's answers. The mocks imitate hosted APIs, Ollama and transformers."""

import json

import pytest
import servers
from servers import build_chat_response

import uqnb
from uqnb import protocol
from uqnb.errors import InputError, ModelError
from uqnb.records import Record

QUIZ = [{"question": f"Capital {number}?", "answer": "Oslo"} for number in range(10)]


@pytest.fixture
def server(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "UQNB_API_KEY", "UQNB_API_HOST"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with servers.serve_mock_api() as server:
        yield server


def connect_model(server):
    return uqnb.load_model("hosted", base_url=server.url)


def override_item(server, status, payload, question="Capital 3?"):
    server.override = lambda body: question in body["messages"][-1]["content"] and (status, payload)


def respond_with(text):
    return lambda messages, seed, count: [text] * count


@pytest.mark.parametrize(
    ("status", "payload"),
    [
        (200, build_chat_response(None, finish_reason="error")),
        (200, build_chat_response(None, finish_reason="content_filter")),
        (200, build_chat_response("Os", finish_reason="abort")),
        (200, build_chat_response(None, finish_reason=None)),
        (200, build_chat_response("", finish_reason="length")),
        (400, {"error": {"message": "The prompt was filtered."}}),
        (500, {"error": {"message": "The model produced output that does not match the expected format"}}),
    ],
)
def test_rows_saves_other_items_and_retries_failed_item(server, status, payload):
    measurement = protocol.metrics(connect_model(server), QUIZ)
    override_item(server, status, payload)
    with pytest.raises(ModelError, match=r"1 of its items.*Capital 3\?.* 9 of 10 rows are saved"):
        measurement.rows()
    server.override = lambda body: None
    assert measurement.count_missing_rows() == 1 and measurement.rows().generation_correct.all()


def test_rows_counts_refusals(server):
    override_item(server, 200, build_chat_response(None, refusal="I cannot help with Oslo."))
    with pytest.warns(UserWarning, match="refused 1 of 10 items"):
        rows = uqnb.evaluate(connect_model(server), QUIZ).rows
    assert rows.generation[3] == "[refusal]" and rows.generation_correct.sum() == 9


def test_generate_keeps_n_after_rejected_prompt(server):
    lm = connect_model(server)
    override_item(server, 400, {})
    with pytest.raises(ModelError, match="400"):
        lm.generate(["Capital 3?"], temperature=1, samples=2)
    lm.generate(["Capital 4?"], temperature=1, samples=2)
    assert [body.get("n") for _, body, _ in server.requests if "Capital 4?" in str(body)] == [2]


@pytest.mark.parametrize(
    "payload",
    [
        b'{"choices": [{"mess',
        b"<html>\n\xff</html>",
        [],
        {"choices": []},
        {"choices": [{"message": None, "finish_reason": "stop"}]},
        build_chat_response({"text": "Oslo"}),
        build_chat_response([{"type": "text", "text": None}]),
        build_chat_response("Oslo", finish_reason=3),
    ],
)
def test_generate_reports_malformed_response_in_one_line(server, payload):
    override_item(server, 200, payload)
    with pytest.raises(ModelError, match=r"\A[^\n]*malformed response to chat/completions[^\n]*\Z"):
        connect_model(server).generate(["Capital 3?"])


@pytest.mark.parametrize(
    ("content", "expected"),
    [([{"type": "thinking", "thinking": []}, {"type": "text", "text": "Oslo"}], "Oslo"), ("Oslo\ud83d", "Oslo\ufffd")],
)
def test_rows_stores_list_content_and_lone_surrogate(server, content, expected):
    override_item(server, 200, build_chat_response(content))
    assert uqnb.evaluate(connect_model(server), QUIZ).rows.generation[3] == expected


@pytest.mark.parametrize("base_url", ["http://127.0.0.1:80a/v1", "http://127.0.0.1:99999", "http://[::1/v1", "8000"])
def test_load_model_rejects_invalid_base_url(base_url):
    with pytest.raises(InputError, match="base_url must look like"):
        uqnb.load_model("hosted", base_url=base_url)


@pytest.mark.parametrize("credentials", ["user:secret", ":secret"])
def test_load_model_rejects_credentials_in_base_url(server, credentials):
    with pytest.raises(InputError, match="base_url must look like") as error:
        uqnb.load_model("hosted", base_url=server.url.replace("//", f"//{credentials}@"))
    assert "secret" not in str(error.value)


def test_generate_does_not_retry_exhausted_quota(server):
    override_item(server, 429, {"error": {"code": "insufficient_quota"}})
    with pytest.raises(ModelError, match="insufficient_quota"):
        connect_model(server).generate(["Capital 3?"])
    assert sum("Capital 3?" in str(body) for _, body, _ in server.requests) == 1


@pytest.mark.parametrize(
    "is_rejected",
    [
        lambda body: "n" in body,
        lambda body: "stop" in body,
        lambda body: "seed" in body,
        lambda body: "top_p" in body and "temperature" in body,
        lambda body: body.get("temperature") == 0,
    ],
)
def test_ask_omits_rejected_options(server, is_rejected):
    def respond(body):
        texts = [f"Oslo\n{len(server.requests)} {index}" for index in range(body.get("n", 1))]
        return (400, {}) if is_rejected(body) else (200, build_chat_response(*texts))

    server.override = respond
    assert uqnb.ask(connect_model(server), QUIZ[:2], k=2).correct.all()
    temperatures = {body["temperature"] for _, body, _ in server.requests if "Capital" in str(body)}
    assert max(temperatures) == 0.9 and min(temperatures) <= 0.01


def test_connect_model_reports_rejected_temperature(server):
    server.override = lambda body: "temperature" in body and (400, {})
    with pytest.warns(UserWarning, match="greedy response is a sample"):
        measurement = protocol.metrics(connect_model(server), QUIZ)
    assert measurement.rows().generation_correct.all() and "temperature" in measurement.key["sampling"]


def test_ask_rejects_server_whose_samples_do_not_vary(server, results):
    server.override = lambda body: (200, build_chat_response("Oslo"))
    with pytest.raises(ModelError, match="identical samples"):
        uqnb.ask(connect_model(server), QUIZ)
    assert not list(results.rglob("*.parquet"))
    assert uqnb.evaluate(connect_model(server), QUIZ).rows.generation_correct.all()


def test_generate_enables_sampling_on_transformers_serve(server):
    def respond(body):
        is_sampling = json.loads(body.get("generation_config", "{}")).get("do_sample") and body["temperature"]
        response = build_chat_response(str(is_sampling and body["seed"]), fields={"model": "lab/model@main"})
        return (422, {}) if "top_k" in body else (200, response)

    server.override = respond
    assert len(set(connect_model(server).generate(["Capital?"], temperature=1, samples=4)[0])) == 4


@pytest.mark.parametrize("fields", [{}, {"system_fingerprint": "fp_ollama"}])
@pytest.mark.parametrize("exchanges", [[], [("word " * 50, "Oslo")]])
def test_generate_rejects_truncated_prompt(server, fields, exchanges):
    def respond(body):
        """Drop the oldest turns and then the oldest words, as Ollama does with num_ctx=40."""
        counts = [len(message["content"].split()) for message in body["messages"]]
        usage = {"prompt_tokens": sum(counts) if sum(counts) <= 40 else min(40, counts[-1])}
        return 200, build_chat_response("Oslo", fields={"usage": usage, **fields})

    server.override, server.documents["/api/tags"] = respond, {"models": [{"name": "hosted:latest", "digest": "a"}]}
    lm = connect_model(server)
    assert lm.generate([lm.chat("word " * 30)])[0][0].text == "Oslo"
    with pytest.raises(ModelError, match=r"truncates the prompt.*num_ctx"):
        lm.generate([lm.conversation(exchanges, "Capital?" if exchanges else "word " * 50)])


def test_rows_separates_servers_with_one_model_name(server):
    def respond_by_question(messages, seed, count):
        return ["Rome" if "Capital" in messages[-1]["content"] else "Oslo"] * count  # The probes cannot tell.

    with servers.serve_mock_api(get_responses=respond_by_question) as other_server:
        reports = uqnb.evaluate([connect_model(server), connect_model(other_server)], QUIZ).reports
    assert [report.rows.generation_correct.sum() for report in reports] == [10, 0]
    assert protocol.metrics(connect_model(server), QUIZ).count_missing_rows() == 0


def test_rows_follows_ollama_digest(server):
    server.override = lambda body: (200, build_chat_response("Oslo", fields={"system_fingerprint": "fp_ollama"}))
    for digest, missing_count in [("a", 10), ("b", 10), ("a", 0)]:
        server.documents["/api/tags"] = {"models": [{"name": "hosted:latest", "digest": digest}]}
        measurement = protocol.metrics(connect_model(server), QUIZ)
        assert measurement.count_missing_rows() == missing_count and len(measurement.rows()) == 10


@pytest.mark.parametrize("payload", [build_chat_response("Rome"), build_chat_response("Oslo", fields={"model": "b"})])
def test_rows_discards_batch_when_model_is_swapped(server, payload):
    measurement = protocol.metrics(connect_model(server), QUIZ)
    server.override = lambda body: measurement.count_missing_rows() < 10 and (200, payload)
    with pytest.raises(ModelError, match="now serves"):
        measurement.rows()
    assert set(measurement.records[-1].read_rows().generation) == {"Oslo"} and measurement.count_missing_rows() == 6
    server.override = lambda body: (200, payload)
    assert protocol.metrics(connect_model(server), QUIZ).count_missing_rows() == 10


def test_rows_resumes_on_nondeterministic_server(server):
    server.get_responses = lambda messages, seed, count: [str(len(server.requests))] * count
    uqnb.evaluate(connect_model(server), QUIZ)
    assert protocol.metrics(connect_model(server), QUIZ).count_missing_rows() == 0


def test_ask_rejects_policy_of_other_server(server):
    policy = uqnb.calibrate(uqnb.ask(connect_model(server), QUIZ, k=2), target_error=0.4)
    assert not uqnb.ask(connect_model(server), ["Another?"], policy=policy).abstained.any()
    server.get_responses = respond_with("Rome")
    with pytest.raises(InputError, match="weights"):
        uqnb.ask(connect_model(server), ["Another?"], policy=policy)


def test_rows_assigns_0_4_0_record_to_first_server_only(server, results):
    measurement = protocol.metrics(connect_model(server), QUIZ)
    legacy_record = Record(results / "local/records", {n: v for n, v in measurement.key.items() if n != "fingerprint"})
    legacy_record.register_run("", {"versions": {"uqnb": "0.4.0"}})
    items = measurement.get_missing_items()
    legacy_record.append_rows([{"id": item.id, "generation": "Bergen", "cut_off": False} for item in items])
    with pytest.warns(UserWarning, match="now belongs to this server"):
        assert set(uqnb.evaluate(connect_model(server), QUIZ).rows.generation) == {"Bergen"}
    server.get_responses = respond_with("Rome")
    assert set(uqnb.evaluate(connect_model(server), QUIZ).rows.generation) == {"Rome"}


def respond_with_reasoning(body, field="reasoning"):
    """Reason for 100 tokens, unless `reasoning_effort` is "none"."""
    if body.get("reasoning_effort") == "none":
        return 200, build_chat_response("Oslo")
    is_finished = body["max_tokens"] > 100
    content, finish_reason = ("Oslo", "stop") if is_finished else (None, "length")
    return 200, build_chat_response(content, finish_reason=finish_reason, **{field: "Not Rome."})


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_generate_returns_separate_reasoning_as_think_block(server, field):
    server.override = lambda body: respond_with_reasoning(body, field)
    lm = connect_model(server)
    prompt = lm.build_chat_prompt("Capital?", system_prompt="Be brief.", thinking=True)
    assert lm.generate([prompt], 200, None)[0][0].text == "<think>\nNot Rome.\n</think>\n\nOslo"
    body = server.requests[-1][1]
    assert body["chat_template_kwargs"]["enable_thinking"] and body["messages"][0]["role"] == "system"
    ((truncated,),) = lm.generate([prompt], 50, None)
    assert truncated.text == "<think>\nNot Rome." and truncated.cut_off
    assert lm.generate([lm.chat("Capital?")])[0][0].text == "Oslo"


def test_ask_grades_answer_after_separate_reasoning(server):
    def respond(body):
        status, response = respond_with_reasoning(body)
        response["choices"][0]["message"]["reasoning"] = f"Rome? Draft {body.get('seed')}."
        return status, response

    server.override = respond
    scored = uqnb.ask(connect_model(server), QUIZ[:2], k=2, reasoning="thinking")
    assert scored.response.tolist() == ["Oslo", "Oslo"] and scored.correct.all()


def test_ask_serves_no_answer_for_refusal(server):
    override_item(server, 200, build_chat_response(None, refusal="No."))
    with pytest.warns(UserWarning, match="refused 1 of 4 items"):
        assert uqnb.ask(connect_model(server), QUIZ[:4], k=2).response.tolist() == ["Oslo", "Oslo", "Oslo", ""]


def test_evaluate_rejects_hidden_reasoning_that_leaves_no_answer(server, results):
    server.override = lambda body: (400, {}) if "reasoning_effort" in body else respond_with_reasoning(body)
    with pytest.raises(ModelError, match=r"no answer within max_new_tokens=32.*reasoning='thinking'"):
        uqnb.evaluate(connect_model(server), QUIZ, max_new_tokens=32)
    assert not list(results.rglob("*.parquet"))
    assert uqnb.evaluate(connect_model(server), QUIZ, max_new_tokens=200).rows.generation_correct.all()


def test_build_chat_prompt_rejects_thinking_without_reasoning(server):
    with pytest.raises(InputError, match="shows no reasoning"):
        connect_model(server).build_chat_prompt("Capital?", thinking=True)
