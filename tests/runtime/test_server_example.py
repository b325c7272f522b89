import runpy
import threading
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests import reference, tiny
from tests.engines.conftest import request


def test_the_documented_server_steers_each_request_its_own_way(model_folder, tmp_path):
    vectors, tokenizer = {"a": tiny.vector(1), "b": tiny.vector(2, positions="response")}, tiny.tokenizer()
    for name, vector in vectors.items():
        vector.save_pretrained(tmp_path / name)
    make_server = runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/server.py"))["make_server"]
    choices = [{"a": 1}, None, {"b": -1}, {"a": 0.5, "b": 2}]
    with make_server(model_folder, {name: tmp_path / name for name in vectors}, port=0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def ask(choice):
            return request(f"http://127.0.0.1:{server.server_port}", {"prompt": "The wizard", "steering": choice})[
                "text"
            ]

        with ThreadPoolExecutor(4) as pool:
            replies = list(pool.map(ask, choices * 2))
        with pytest.raises(urllib.error.HTTPError, match="400"):
            ask("typo")
        server.shutdown()
    terms = [[(vectors[name], weight) for name, weight in (choice or {}).items()] for choice in choices]
    prompt = tokenizer("The wizard").input_ids
    assert replies == [tokenizer.decode(reference.greedy(tiny.model(), prompt, each, 20)) for each in terms] * 2
