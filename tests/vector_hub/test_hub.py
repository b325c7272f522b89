import os
import subprocess
import sys
import threading

import huggingface_hub
import pytest
from huggingface_hub import constants
from typer.testing import CliRunner

from steerwrap import SteeredModel
from steerwrap.cli import app
from tests import tiny
from tests.vector_hub.hub_stand_in import TOKEN, Hub
from tests.vector_hub.test_storage import FILE, FULL
from vector_hub import Probe, SteeringVector, list_vectors
from vector_hub.publishing import push_folder

load = SteeringVector.from_pretrained


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_ETAG_TIMEOUT": 10,
        }
        for name, value in (settings | {"HF_HUB_DISABLE_XET": True, "HF_HUB_OFFLINE": False}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.delenv("HF_HUB_ETAG_TIMEOUT", raising=False)  # a huge one overflows a direct connection's timer
        yield server
        server.shutdown()


def test_a_push_is_one_commit_that_a_new_process_loads_whole(hub, tmp_path):
    FULL.push_to_hub("fantasy")
    repo = hub.repositories["me/fantasy"]
    assert len(repo.commits) == 2 and sorted(repo.files()) == ["README.md", FILE]
    assert b'from_pretrained(model, "me/fantasy")' in repo.files()["README.md"]
    assert not any(secret.encode() in file for file in repo.files().values() for secret in (TOKEN, str(tmp_path)))
    script = (
        f"import vector_hub; vector_hub.SteeringVector.from_pretrained('me/fantasy').save_pretrained({str(tmp_path)!r})"
    )
    environment = os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert load(tmp_path) == FULL


def test_several_adapters_go_up_in_one_commit(hub):
    steered = SteeredModel(tiny.model(), tiny.vector(1))
    steered.add_adapter("other", tiny.vector(2))
    steered.push_to_hub("me/both")
    assert len(hub.repositories["me/both"].commits) == 2
    loaded = SteeredModel.from_pretrained(tiny.model(), "me/both")
    with pytest.raises(ValueError, match="subfolder='other'"):  # or the top vector would load under its name
        loaded.load_adapter("me/both", "other")
    loaded.load_adapter("me/both", "other", subfolder="other")
    assert loaded.adapters == steered.adapters
    loaded.load_adapter("me/both", "top")
    assert loaded.adapters["top"] == tiny.vector(1)


def test_pushing_a_training_run_leaves_its_checkpoints_out(hub, tmp_path):
    for folder in ("run", "run/checkpoint-2"):
        FULL.save_pretrained(tmp_path / folder)
    (tmp_path / "run/checkpoint-2/trainer_state.json").write_text("{}")
    assert CliRunner().invoke(app, ["push", str(tmp_path / "run"), "me/run"]).exit_code == 0
    assert sorted(hub.repositories["me/run"].files()) == ["README.md", FILE]


def test_revisions_the_cache_and_offline_mode(hub, tmp_path, monkeypatch):
    first = FULL.push_to_hub("me/v").rsplit("/", 1)[1]
    (FULL * 2).push_to_hub("me/v")
    (FULL * 3).push_to_hub("me/v", revision="trial")
    assert [load("me/v", revision=revision) for revision in (first, None, "trial")] == [FULL, FULL * 2, FULL * 3]
    requests = hub.requests
    assert load("me/v", local_files_only=True) == FULL * 2
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load("me/v") == FULL * 2 and hub.requests == requests
    with pytest.raises(FileNotFoundError, match="cache"):
        load("me/v", cache_dir=tmp_path / "empty")


def test_private_stays_private(hub):
    FULL.push_to_hub("me/secret", private=True)
    with pytest.raises(OSError, match="token"):
        load("me/secret", token=False)
    assert load("me/secret", token=TOKEN) == FULL
    FULL.push_to_hub("me/open")
    with pytest.raises(ValueError, match="is public"):
        (FULL * 2).push_to_hub("me/open", private=True, revision="trial")
    assert load("me/open") == FULL and list(hub.repositories["me/open"].branches) == ["main"]


def test_an_edited_card_survives_a_push(hub):
    FULL.push_to_hub("me/v")
    repo = hub.repositories["me/v"]
    FULL.replace(method="second").push_to_hub("me/v")
    assert b"second" in repo.files()["README.md"]
    repo.commit({"README.md": (edited := repo.files()["README.md"] + b"My notes")})
    (FULL * 2).push_to_hub("me/v")
    assert repo.files()["README.md"] == edited and load("me/v") == FULL * 2


def test_vectors_are_listed_by_base_model(hub):
    FULL.push_to_hub("me/one")
    FULL.push_to_hub("me/nested", subfolder="calm")
    FULL.replace(base_model="other/model").push_to_hub("me/two")
    assert list_vectors(FULL.base_model) == ["me/one", "me/nested"]


def test_missing_things_and_a_refused_token(hub):
    FULL.push_to_hub("me/v")
    for source, options, cause in (
        ("me/none", {}, "wasn't found"),
        ("me/v", {"subfolder": "x"}, "has no x/"),
        ("me/v", {"revision": "x"}, "Revision"),
    ):
        with pytest.raises(OSError, match=cause):
            load(source, **options)
    for name in ("me/v", "me/new"):
        with pytest.raises(OSError, match="401"):
            (FULL * 2).push_to_hub(name, token="hf_wrong")
    assert list(hub.repositories) == ["me/v"] and load("me/v") == FULL


def test_a_broken_transfer_changes_nothing_and_can_be_retried(hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    FULL.push_to_hub("me/v")
    hub.breaks_transfers = True
    with pytest.raises(OSError, match="Pushing to me/v failed"):
        (FULL * 2).push_to_hub("me/v")
    with pytest.raises(OSError, match="Downloading me/v failed"):
        load("me/v")
    hub.breaks_transfers = False
    assert load("me/v") == FULL


def test_the_push_command_sends_adapters_and_edited_cards_and_nothing_else(hub, tmp_path):
    for folder in (tmp_path / "saved", tmp_path / "saved/calm"):
        FULL.save_pretrained(folder)
    (tmp_path / "saved/README.md").write_text("Mine")
    (tmp_path / "saved/training.txt").write_text("secret")
    assert CliRunner().invoke(app, ["push", str(tmp_path / "saved"), "me/v", "--private"]).exit_code == 0
    repo = hub.repositories["me/v"]
    assert repo.private and sorted(repo.files()) == ["README.md", "calm/README.md", f"calm/{FILE}", FILE]
    assert repo.files()["README.md"] == b"Mine"


def test_a_file_past_the_limit_is_refused_before_it_is_downloaded(hub, tmp_path):
    FULL.push_to_hub("me/large")
    hub.repositories["me/large"].commit({FILE: bytes(70 * 2**20)})
    with pytest.raises(ValueError, match=r"me/large.*too large"):
        load("me/large")
    assert sum(file.stat().st_size for file in (tmp_path / "cache").rglob("*")) < 2**20


def test_a_url_is_refused_with_the_remedy():
    with pytest.raises(ValueError, match="Give its Hub id"):
        load("https://example.invalid/me/fantasy")


def test_a_probe_goes_to_the_hub_as_a_vector_does(hub, tmp_path):
    tiny.probe().push_to_hub("you/probe")
    assert Probe.from_pretrained("you/probe") == tiny.probe()
    tiny.probe(1).save_pretrained(tmp_path / "saved")
    push_folder(str(tmp_path / "saved"), "you/probe")
    assert Probe.from_pretrained("you/probe") == tiny.probe(1)
