"""Two real processes, on gloo over loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from steerwrap import SteeringVector, contrastive, mean_centred
from tests import tiny

TEXTS = tiny.SENTENCES[:37]
PAIRS = [(f"{text} yes", f"{text} no") for text in TEXTS]
SCRIPT = """
import json, sys, torch.distributed as dist
from steerwrap import contrastive, mean_centred
from tests import tiny
from tests.methods.test_processes import PAIRS, TEXTS

dist.init_process_group("gloo")
model, tokenizer, rank, rows = tiny.model(), tiny.tokenizer(), dist.get_rank(), []
with model.model.embed_tokens.register_forward_hook(lambda module, args, output: rows.append(len(output))):
    mean_centred(model, tokenizer, TEXTS, [" ".join(TEXTS[:3])], [2], batch_tokens=1).save_pretrained(f"texts{rank}")
contrastive(model, tokenizer, PAIRS, [2], batch_tokens=200).save_pretrained(f"pairs{rank}")
try:
    contrastive(model, tokenizer, PAIRS[rank::2], [2])
except ValueError as error:
    json.dump([sum(rows), str(error)], open(f"rank{rank}.json", "w"))
dist.destroy_process_group()
"""


def launch(folder, *arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1],
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    command = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    return subprocess.check_output(
        [sys.executable, *command, *arguments], cwd=folder, env=environment, text=True, timeout=200
    )


def assert_same(folder, alone):
    shared = SteeringVector.from_pretrained(folder)
    assert shared.data_size == alone.data_size
    assert (shared.directions[2] - alone.directions[2]).norm() <= 1e-5 * alone.directions[2].norm()


@pytest.mark.slow
def test_two_processes_share_the_rows_and_get_the_same_vector(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    launch(tmp_path, "script.py")
    model, tokenizer = tiny.model(), tiny.tokenizer()
    for rank in (0, 1):
        assert_same(tmp_path / f"texts{rank}", mean_centred(model, tokenizer, TEXTS, [" ".join(TEXTS[:3])], [2]))
        assert_same(tmp_path / f"pairs{rank}", contrastive(model, tokenizer, PAIRS, [2]))
    rows, errors = zip(*(json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1)), strict=True)
    assert rows == (19 + 2, 18 + 1) and all("different data" in error for error in errors)


@pytest.mark.slow
def test_the_command_has_one_writer(tmp_path, model_folder):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    output = launch(
        tmp_path, "-m", "steerwrap", "extract", "--model", model_folder, "--texts", "texts.txt", "--out", "v"
    )
    assert output.count("Saved") == 1
    assert_same(tmp_path / "v", mean_centred(tiny.model(), tiny.tokenizer(), TEXTS))
