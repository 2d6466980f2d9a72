"""Servers on the loopback interface: llama.cpp's own, and mocks of vLLM and of a hosted API."""

import json
import socket
import subprocess
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Lock, Thread

import gguf
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from uqnb.models.api.base import SAMPLING_PROBE_PROMPT


def save_gguf(directory, path, pre_tokenizer="gpt-2"):
    """Convert a Llama model with a byte-level vocabulary to a float32 GGUF file."""
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32),
        AutoTokenizer.from_pretrained(directory),
    )
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types([3 if index in tokenizer.added_tokens_decoder else 1 for index in range(len(tokens))])
    writer.add_token_merges(
        [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    )
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(tokenizer.encode("a")[0] == tokenizer.bos_token_id)
    writer.add_chat_template(tokenizer.chat_template)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.state_dict().items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring pairs, and transformers the halves
            weight = weight.view(-1, 2, config.head_dim // 2, config.hidden_size).transpose(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@contextmanager
def run_llama_server(path, slots="-np 2"):
    """Start llama-server on the GGUF file at `path`, and yield its base URL and its process."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} -c 4096 {slots} -t 1 -ctk f32 -ctv f32 -fa off --jinja".split()
    with path.with_suffix(".log").open("w") as log:
        process = subprocess.Popen(["llama-server", "-m", path, *options], stdout=log, stderr=log)
    try:
        while "listening on" not in (log_text := path.with_suffix(".log").read_text()):
            assert process.poll() is None, log_text[-2000:]
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}/v1", process
    finally:
        process.kill()
        process.wait()


def build_chat_response(*contents, finish_reason="stop", fields=None, **message_fields):
    choices = [{"message": {"content": text, **message_fields}, "finish_reason": finish_reason} for text in contents]
    return {"model": "served-1", "choices": choices, **(fields or {})}


class MockAPIHandler(BaseHTTPRequestHandler):
    """Serves a reference model on vLLM's routes or, if `is_hosted`, only OpenAI's chat route.

    The server's `override` maps a request's body to (status, payload), or to None for the usual response. Its
    `documents` are the payloads of GET requests, by path.
    """

    def do_GET(self):
        payload = self.server.documents.get(self.path.partition("?")[0])
        self.send_json(200 if payload else 404, payload or {"error": "Not found"})

    def do_POST(self):
        body, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        server.requests.append((self.path, body, self.headers.get("Authorization") or self.headers.get("api-key")))
        routes = {"/v1/chat/completions": self.complete_chat}
        if not server.is_hosted:
            routes |= {
                "/v1/completions": self.complete_text,
                "/tokenize": self.tokenize_prompt,
                "/detokenize": self.decode_tokens,
            }
        if server.failures:
            return self.send_json(
                server.failures.pop(), {"error": {"message": f"Not for {self.headers['Authorization']}"}}
            )
        if self.path in routes and (override := server.override(body)):
            return self.send_json(*override)
        if server.is_hosted and (body.keys() & {"top_k", "max_tokens"} or body.get("n", 1) > 2):
            return self.send_json(400, {"error": {"message": "Unsupported parameter"}})
        with server.lock:
            return self.send_json(200, routes[self.path](body)) if self.path in routes else self.send_json(404, {})

    def complete_chat(self, body):
        if body["messages"][-1]["content"] == SAMPLING_PROBE_PROMPT:
            return build_chat_response(f"Planet {body.get('seed')}")
        return build_chat_response(*self.server.get_responses(body["messages"], body.get("seed", 0), body.get("n", 1)))

    def tokenize_prompt(self, body):
        tokenizer = self.server.reference.tokenizer
        if "prompt" in body:
            return {"tokens": tokenizer.encode(body["prompt"], add_special_tokens=False)}
        text = tokenizer.apply_chat_template(body["messages"], tokenize=False, add_generation_prompt=True)
        return {"tokens": tokenizer.encode(text, add_special_tokens=False)}

    def decode_tokens(self, body):
        return {"prompt": self.server.reference.tokenizer.decode(body["tokens"])}

    @torch.no_grad()
    def complete_text(self, body):
        """Decode greedily, whatever the temperature. Like vLLM, show a partial character as an empty token."""
        model, tokenizer = self.server.reference.model, self.server.reference.tokenizer
        tokens = tokenizer.encode(body["prompt"], add_special_tokens=body.get("add_special_tokens", True))
        count, eos_token_ids = len(tokens), np.ravel(model.generation_config.eos_token_id)
        for _ in range(body["max_tokens"]):
            table = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
            tokens.append(int(next(iter(body.get("logit_bias", ())), table[-1].argmax())))
            if tokens[-1] in eos_token_ids:
                break

        def decode_token(token):
            return tokenizer.decode(token).replace("\ufffd", "")

        first = 0 if body.get("echo") and self.server.echo != "ignored" else count
        rows = [None, *(table.roll(1, 0) if first == 0 and self.server.echo == "misaligned" else table)][first:]
        tops = [None if row is None else row.topk(body.get("logprobs") or 1) for row in rows]
        logprobs = {
            "tokens": list(map(decode_token, tokens[first:])),
            "token_logprobs": [
                None if row is None else float(row[token]) for row, token in zip(rows, tokens[first:], strict=True)
            ],
            "top_logprobs": [
                top and dict(zip(map(decode_token, top.indices), top.values.tolist(), strict=True)) for top in tops
            ],
        }
        text = tokenizer.decode(tokens[first : -1 if tokens[-1] in eos_token_ids else None])
        finish_reason = "stop" if tokens[-1] in eos_token_ids else "length"
        choice = {"text": text, "logprobs": logprobs, "finish_reason": finish_reason}
        return {"choices": [choice], "usage": {"prompt_tokens": count}}

    def send_json(self, status, payload):
        content = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
        self.send_response(status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(content),
            "retry-after-ms": 1,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def serve_mock_api(reference=None, echo="aligned", get_responses=lambda messages, seed, count: ["Oslo"] * count):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockAPIHandler) as server:
        server.reference, server.is_hosted, server.echo, server.get_responses = (
            reference,
            not reference,
            echo,
            get_responses,
        )
        server.requests, server.failures, server.lock = [], [], Lock()
        server.override, server.documents = lambda body: None, {}
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
        yield server
        server.shutdown()
