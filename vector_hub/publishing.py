"""Publishing a saved folder as it stands."""

from pathlib import Path
from typing import Unpack

from vector_hub import card, hub
from vector_hub.vector import SteeringVector, vector_files


def push_folder(source: str, repo_id: str, **options: Unpack[hub.PushOptions]) -> str:
    """Push every adapter in `source`, with any card that was edited there, and no other file."""
    root = Path(source).expanduser()
    names = hub.subfolders_in(source) or [""]
    vectors = {name: SteeringVector.from_pretrained(source, subfolder=name) for name in names}
    repo_id = hub.create_repository(repo_id, options)
    files = vector_files(vectors, repo_id)
    for name in files:
        if (path := root / name).name == card.CARD_FILE and path.is_file() and not card.is_untouched(path.read_bytes()):
            files[name] = path.read_bytes()
    return hub.push(repo_id, files, **options)
