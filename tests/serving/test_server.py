import gc
import json
import random
import signal
import socket
import subprocess
import sys
import threading
import time
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import openai
import pytest
import requests
import torch

from steerwrap import SteeredModel, SteeringError
from steerwrap.serving.local.limits import Limits
from steerwrap.serving.local.rows import Row, Sampling
from steerwrap.serving.local.server import listen
from tests import reference, tiny
from tests.runtime import mix
from tests.serving.running import running, wait_until

BASE, TOKENS = "tiny/model", 8
TOKENIZER = tiny.tokenizer(chat=True)
PROBE = tiny.probe()
VECTORS = mix.VECTORS | {"gated": tiny.vector(11).when(PROBE)}
CHOICES = [
    *mix.ROWS[:2],
    {"erase": 1.0, "cap": 1.0},
    *({name: 1.0} for name in VECTORS),
    {"add": -1.0},
    {"other": 0.5, "gated": 2.0},
]
ASKS = [text[: 8 + 3 * n] for n, text in enumerate(tiny.SENTENCES[: len(CHOICES)])]


@pytest.fixture(scope="module")
def server():
    with running(tiny.model(), TOKENIZER, VECTORS, {"topic": PROBE}, limits=Limits(waiting_requests=40)) as server:
        server.client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
        yield server


def chat_of(text):
    return [{"role": "user", "content": text}]


def prompt_of(text):
    return TOKENIZER(f"<s><turn>user\n{text}<end>\n<turn>assistant\n").input_ids


@cache
def expected(number):
    """By the reference hook, as far as the token that ends a turn."""
    terms = [(vector, weight) for name, vector in VECTORS.items() if (weight := (CHOICES[number] or {}).get(name))]
    tokens = reference.greedy(tiny.model(), prompt_of(ASKS[number]), terms, TOKENS)
    end = TOKENIZER.convert_tokens_to_ids("<end>")
    return TOKENIZER.decode(tokens[: [*tokens, end].index(end)], skip_special_tokens=True)


def ask(server, number=1, *, stream=False, **settings):
    settings = {"model": BASE, "max_tokens": TOKENS, "temperature": 0} | settings
    settings.setdefault("extra_body", {"steering": CHOICES[number]})
    response = server.client.chat.completions.create(messages=chat_of(ASKS[number]), stream=stream, **settings)
    if stream:
        return "".join(chunk.choices[0].delta.content for chunk in response)
    return response.choices[0].message.content


def post(server, path="/v1/completions", headers=None, **body):
    return requests.post(
        server.url + path, json={"model": BASE, "prompt": "Hi", "max_tokens": 2} | body, headers=headers
    )


@contextmanager
def watched(server, hook):
    """Calls `hook(ids)` before each pass."""

    def before(module, args):
        hook(args[0])

    with server.engine.model.get_input_embeddings().register_forward_pre_hook(before):
        yield


@contextmanager
def held(server):
    """Keeps the engine busy, so that what is sent meanwhile waits, and then runs as one batch."""
    entered, released = threading.Event(), threading.Event()
    with watched(server, lambda _: entered.set() or released.wait(30)), ThreadPoolExecutor() as pool:
        pool.submit(post, server, max_tokens=1)
        entered.wait(30)
        try:
            yield lambda count: wait_until(lambda: sum(not row.has_ended for row in server.engine._waiting) == count)
        finally:
            released.set()


@pytest.mark.parametrize("stream", [False, True])
def test_sixteen_differently_steered_requests_run_as_one_batch_and_equal_the_reference(server, stream):
    sizes = []
    with ThreadPoolExecutor(16) as pool, watched(server, lambda ids: sizes.append(len(ids))):
        with held(server) as wait_for:
            replies = [pool.submit(ask, server, number, stream=stream) for number in range(16)]
            wait_for(16)
        assert [reply.result() for reply in replies] == [expected(number) for number in range(16)]
    assert set(sizes) == {1, 16} and len(set(map(expected, range(16)))) > 12


def test_the_three_ways_to_choose_agree(server):
    number = CHOICES.index({"add": 1.0})
    assert [model.id for model in server.client.models.list()] == [BASE, *VECTORS]
    assert server.client.models.retrieve(BASE).id == BASE
    by_name = ask(server, number, model="add", extra_body={})
    assert by_name == ask(server, number, extra_body={"vllm_xargs": {"steering": "add:1"}}) == expected(number)
    assert ask(server, number, extra_body={}) != by_name


def test_a_completion_with_its_usage_and_scores(server):
    prompt = TOKENIZER("The old wizard").input_ids
    settings = {"model": "add", "max_tokens": 5, "temperature": 0}
    whole = server.client.completions.create(prompt="The old wizard", **settings)
    output = SteeredModel(tiny.model(), VECTORS["add"]).generate(
        torch.tensor([prompt]), max_new_tokens=5, monitor=PROBE, return_dict_in_generate=True
    )
    assert "The old wizard" + whole.choices[0].text == TOKENIZER.decode(output.sequences[0], skip_special_tokens=True)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt), 5)
    assert whole.choices[0].finish_reason == "length"
    tiny.close(torch.tensor(whole.probe_scores["topic"]), output.probe_scores[0])
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = server.client.completions.create(prompt=prompt, **settings, **streamed)
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text and last.usage == whole.usage
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 4 + ["length"]
    assert [chunk.probe_scores["topic"][0] for chunk in chunks] == pytest.approx(whole.probe_scores["topic"])


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_is_never_sent_even_when_it_spans_tokens(server, stream):
    text = expected(1)
    for start in range(1, len(text) - 3):
        stop = text[start : start + 3]
        if stop.isascii():
            assert ask(server, stream=stream, stop=["never this", stop]) == text[: text.index(stop)]


def test_a_seed_gives_the_same_text_in_any_batch(server):
    def sampled(seed):
        return ask(server, temperature=1.0, top_p=0.9, seed=seed)

    alone = list(map(sampled, range(4)))
    with ThreadPoolExecutor(4) as pool:
        with held(server) as wait_for:
            together = pool.map(sampled, range(4))
            wait_for(4)
        assert list(together) == alone and len(set(alone)) == 4
    assert sampled(None) != sampled(None)
    assert ask(server, temperature=1.5, top_p=0) == ask(server, temperature=1.5, extra_body={"top_k": 1}) == expected(1)


@pytest.mark.parametrize(("top_p", "shares"), [(1.0, [0.1, 0.5, 0.15, 0.25]), (0.7, [0, 2 / 3, 0, 1 / 3])])
def test_samples_follow_the_distribution(server, top_p, shares):
    logits = torch.tensor([0.1, 0.5, 0.15, 0.25]).log() / 2
    rows = (
        server.engine.prepare([5], {}, Sampling(max_tokens=1, temperature=0.5, top_p=top_p, seed=n))
        for n in range(1500)
    )
    counts = Counter(int(row.choose(logits)) for row in rows)
    assert [counts[token] / 1500 for token in range(4)] == pytest.approx(shares, abs=0.04)


def test_penalties_follow_openais_formula(server):
    tokens, steering = prompt_of(ASKS[1]), [(VECTORS["add"], 4)]
    for step in range(TOKENS):
        counts = torch.tensor(tokens[len(tokens) - step :], dtype=torch.long).bincount(minlength=tiny.VOCABULARY)
        tokens.append(
            int((reference.logits(tiny.model(), tokens, steering)[-1] - 0.2 * counts - (counts > 0) / 2).argmax())
        )
    body = {"extra_body": {"steering": {"add": 4}}}
    penalised = ask(server, frequency_penalty=0.2, presence_penalty=0.5, **body)
    assert penalised == TOKENIZER.decode(tokens[-TOKENS:], skip_special_tokens=True) != ask(server, **body)


BAD = [
    ({"steering": {"nobody": 1}}, "Unknown adapter 'nobody'"),
    ({"model": "nobody"}, "Unknown model"),
    ({"steering": {"add": "much"}}, "finite number"),
    ({"steering": {"add": 1e39}}, "overflows"),
    ({"steering": ["add"]}, "not as a list"),
    ({"model": "add", "steering": "other"}, "in one way"),
    ({"vllm_xargs": {"other": 1}}, "only 'steering'"),
    ({"steering": "indices", "prompt": [7]}, "outside this 1-token prompt"),
    ({"n": 2}, "n: This server doesn't support"),
    ({"logprobs": 0}, "logprobs: This server doesn't support"),
    ({"temperature": -1}, "temperature"),
    ({"max_tokens": 600}, "exceed the context"),
    ({"max_tokens": 10**9}, "limited to 4,096"),
    ({"prompt": ""}, "empty"),
    ({"prompt": "\ud800"}, "valid Unicode"),
    ({"prompt": [9999]}, "Token ids"),
    ({"prompt": ["a", "b"]}, "prompt: Give one prompt"),
    ({"stop": [""]}, "stop: Give a string"),
]


@pytest.mark.parametrize(("body", "cause"), BAD)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_gets_a_400_in_openais_shape(server, body, cause, stream):
    response = post(server, stream=stream, **body)
    assert response.status_code == 400 and cause in openai.types.ErrorObject(**response.json()["error"]).message


def test_settings_that_ask_for_nothing_are_taken(server):
    assert post(server, n=1, logprobs=None, echo=False, logit_bias={}, top_k=-1, min_p=0, user="me").status_code == 200


def test_bodies_that_are_broken_or_too_large(server):
    url, headers = f"{server.url}/v1/completions", {"Content-Type": "application/json"}
    for data, status in ((b"{", 400), (b"[]", 400), (b" " * (2**20 + 1), 413), (iter([b" " * 2**19] * 3), 413)):
        response = requests.post(url, data=data, headers=headers)
        assert response.status_code == status and response.json()["error"]["message"]
    assert requests.get(f"{server.url}/v1/nothing").json()["error"]["type"] == "invalid_request_error"


def test_a_full_queue_refuses_at_once(server):
    with ThreadPoolExecutor(40) as pool:
        with held(server) as wait_for:
            waiting = [pool.submit(post, server) for _ in range(40)]
            wait_for(40)
            assert [post(server, stream=stream).status_code for stream in (False, True)] == [503, 503]
        assert {each.result().status_code for each in waiting} == {200}


def sent_raw(server, **body):
    content = json.dumps({"model": BASE, "prompt": "Hi", "max_tokens": 400, "steering": {"add": 9}} | body).encode()
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    head += f"Content-Length: {len(content)}"
    connection = socket.create_connection(("127.0.0.1", server.port))
    connection.sendall(head.encode() + b"\r\n\r\n" + content)
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_row(server, stream):
    passes = []
    with watched(server, passes.append):
        with sent_raw(server, stream=stream, temperature=0):
            wait_until(lambda: len(passes) > 2)
        assert post(server).status_code == 200
    assert len(passes) < 200


def test_a_request_that_fails_harms_no_other(server):
    def fail_on_one_token(ids):
        if (ids == 398).any():
            raise RuntimeError("a secret")

    with ThreadPoolExecutor() as pool, watched(server, fail_on_one_token):
        with held(server) as wait_for:
            good, failing = pool.submit(ask, server), pool.submit(post, server, prompt=[398])
            wait_for(2)
        assert good.result() == expected(1)
        assert failing.result().status_code == 500 and "secret" not in failing.result().text


def test_a_row_whose_logits_are_not_finite_fails_alone(server):
    def spoil_the_second_row(module, args, output):
        output[1:2] = torch.nan

    with ThreadPoolExecutor() as pool, server.engine.model.lm_head.register_forward_hook(spoil_the_second_row):
        with held(server) as wait_for:
            good = pool.submit(ask, server)
            wait_for(1)
            spoilt = pool.submit(post, server)
            wait_for(2)
        assert good.result() == expected(1) and "isn't finite" in spoilt.result().text


def test_a_long_prompt_and_a_long_reply_do_not_push_each_other_past_the_context():
    with running(tiny.model("gpt2"), TOKENIZER, {}) as server, ThreadPoolExecutor() as pool:
        with held(server) as wait_for:
            bodies = ({"prompt": [5] * 505}, {"max_tokens": 30})
            responses = [pool.submit(post, server, temperature=0, **body) for body in bodies]
            wait_for(2)
        assert [each.result().status_code for each in responses] == [200, 200]


@pytest.mark.parametrize(
    "headers",
    [{"Origin": "https://example.com"}, {"Origin": "null"}, {"Host": "example.com"}, {"Sec-Fetch-Site": "cross-site"}],
)
def test_other_sites_cannot_call_it(server, headers):
    assert post(server, headers=headers).status_code == 403
    assert requests.get(f"{server.url}/config", headers=headers).status_code == 403
    assert post(server, headers={"Origin": server.url}).status_code == 200


def test_another_address_needs_a_key_which_covers_the_playground():
    with pytest.raises(SteeringError, match="--api-key"):
        listen("0.0.0.0", 0, None)
    with running(tiny.model(), TOKENIZER, {}, api_key="open sesame") as server:
        for path in ("/", "/config", "/v1/models"):
            assert requests.get(server.url + path).status_code == 401
            assert requests.get(server.url + path, auth=("", "wrong")).status_code == 401
            assert requests.get(server.url + path, auth=("anyone", "open sesame")).status_code == 200
        assert post(server, headers={"Authorization": "Bearer open sesame"}).status_code == 200


@pytest.mark.slow
def test_two_thousand_mixed_requests_give_no_wrong_answer_and_leave_nothing_behind(server):
    def one(seed):
        rng = random.Random(seed)
        kind, number, stream = rng.random(), rng.randrange(16), rng.random() < 0.5
        if kind < 0.15:
            sent_raw(server, stream=stream, max_tokens=30).close()
        elif kind < 0.35:
            assert post(server, **rng.choice(BAD)[0]).status_code == 400
        else:
            assert ask(server, number, stream=stream) == expected(number)

    def memory_after(seeds):
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(one, seeds))
        ask(server)
        gc.collect()
        return tracemalloc.get_traced_memory()[0], sum(type(each) in (Row, torch.Tensor) for each in gc.get_objects())

    list(map(expected, range(16)))
    tracemalloc.start()
    try:
        (early_bytes, early_objects), (late_bytes, late_objects) = (
            memory_after(range(400)),
            memory_after(range(400, 2000)),
        )
    finally:
        tracemalloc.stop()
    assert late_bytes - early_bytes < 2**20 and late_objects - early_objects < 500  # eight plans are kept


@pytest.mark.slow
def test_the_command_serves_and_stops_on_ctrl_c(model_folder, tmp_path):
    tiny.vector().save_pretrained(tmp_path / "calm")
    command = [sys.executable, "-m", "steerwrap", "serve", "--model", model_folder, "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--vector", tmp_path / "calm"], **pipes) as process:
        url = process.stdout.readline().split()[4]
        body = {"model": "calm", "prompt": "Hi", "max_tokens": 500, "temperature": 0, "stream": True}
        lines = requests.post(f"{url}/v1/completions", json=body, stream=True).iter_lines()
        assert b"text_completion" in next(lines)
        for _ in range(2):
            process.send_signal(signal.SIGINT)
            time.sleep(0.05)
        assert b"stopping" in b"".join(lines) and process.wait(10) == 0 and "Traceback" not in process.stderr.read()
