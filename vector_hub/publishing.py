"""Publishing a saved folder as it stands."""

from pathlib import Path
from typing import Unpack

from vector_hub import hub
from vector_hub.probe import Probe
from vector_hub.storage import PROBE_FILE
from vector_hub.vector import SteeringVector, vector_files


def push_folder(source: str, repo_id: str, **options: Unpack[hub.PushOptions]) -> str:
    """Push every adapter in `source`, or its probe, with any card that was edited there, and no other file."""
    root = Path(source).expanduser()
    probe = Probe.from_pretrained(root) if (root / PROBE_FILE).is_file() else None
    names = hub.subfolders_in(source) or ([] if probe else [""])
    vectors = {name: SteeringVector.from_pretrained(source, subfolder=name) for name in names}
    repo_id = hub.create_repository(repo_id, options)
    files = (probe.files("", repo_id) if probe else {}) | vector_files(vectors, repo_id)
    edited = {name: (root / name).read_bytes() for name in files if hub.is_edited_card(root / name)}
    return hub.push(repo_id, files | edited, **options)
