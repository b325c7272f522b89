"""`steerwrap serve` beside `transformers serve`. Each runs in its own process, on loopback."""

import asyncio
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import openai
import pytest
import requests

from benchmarks.speed.conftest import SMOL, load
from benchmarks.speed.test_injection import everywhere
from steerwrap import SteeredModel

CLIENTS, TOKENS = 16, 32
ASKS = [[{"role": "user", "content": f"Write a long story about {count + 2} dragons."}] for count in range(CLIENTS)]


@contextmanager
def serving(*command):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    line = [sys.executable, "-m", *command, "--dtype", "float32", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(line, env=os.environ | {"HF_HUB_OFFLINE": "1"}, stdout=subprocess.DEVNULL) as process:
        try:
            while True:
                assert process.poll() is None
                with suppress(requests.ConnectionError):
                    requests.get(f"http://127.0.0.1:{port}/v1/models")
                    break
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("vectors"), load(SMOL)[0]
    for seed in range(CLIENTS):
        everywhere(model, seed).save_pretrained(folder / str(seed))
    with serving("steerwrap", "serve", "--model", SMOL, *(f"--vector={each}" for each in folder.iterdir())) as url:
        yield url


def all_at_once(url, models):
    async def ask(client, model, messages):
        reply = await client.chat.completions.create(model=model, messages=messages, max_tokens=TOKENS, temperature=0)
        assert reply.usage.completion_tokens == TOKENS

    async def ask_all():
        async with openai.AsyncOpenAI(base_url=url, api_key="unused") as client:
            await asyncio.gather(*map(partial(ask, client), models, ASKS, strict=False))

    asyncio.run(ask_all())


def test_sixteen_clients(race, report, ours):
    calls = {
        "one client": partial(all_at_once, ours, ["0"]),
        "ours": partial(all_at_once, ours, list(map(str, range(CLIENTS)))),
    }
    peers = {"transformers serve": [], "its continuous batching": ["--continuous-batching"]}
    with ExitStack() as servers:
        for name, flags in peers.items():
            url = servers.enter_context(serving("transformers.cli.transformers", "serve", SMOL, *flags))
            all_at_once(url, [SMOL])
            calls[name] = partial(all_at_once, url, [SMOL] * CLIENTS)
        all_at_once(ours, ["0"])
        seconds = race(calls, rounds=3, warm_up=False)
    report("tokens a second, 16 clients", CLIENTS * TOKENS / seconds["ours"])
    over_one = report("× its own throughput for one client", CLIENTS * seconds["one client"] / seconds["ours"])
    over_peers = [report(f"× {name}, unsteered", seconds[name] / seconds["ours"]) for name in peers]
    assert over_one >= 5 and over_peers[0] >= 2


def test_the_first_token(race, report, ours):
    model, tokenizer = load(SMOL)
    steered, client = SteeredModel(model, everywhere(model)), openai.OpenAI(base_url=ours, api_key="unused")

    def from_the_library():
        batch = tokenizer.apply_chat_template(ASKS[0], add_generation_prompt=True, return_tensors="pt")
        steered.generate(**batch, max_new_tokens=1)

    def from_the_server():
        list(client.chat.completions.create(model="0", messages=ASKS[0], max_tokens=1, stream=True))

    seconds = race({"library": from_the_library, "server": from_the_server}, rounds=25)
    assert report("ms added to the first token", (seconds["server"] - seconds["library"]) * 1e3) < 50
