"""Finding a vector's or a probe's file, on disk or on the Hugging Face Hub, and putting files in either place."""

import difflib
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, TypedDict, Unpack

import huggingface_hub
from huggingface_hub import errors

from vector_hub import card
from vector_hub.config import HUB_ID
from vector_hub.errors import SteeringError, VectorFileError
from vector_hub.storage import PROBE_FILE, VECTOR_FILE, check_size, write_files

Source = str | os.PathLike[str]

_TransferError: type[Exception] = errors.HTTPError  # type: ignore[attr-defined]  # of the Hub client's HTTP library
FILE_SUFFIXES = (".safetensors", ".gguf", ".pt", ".pth", ".svec", ".npy", ".npz")
_MISTAKES = {
    PROBE_FILE: "It holds a probe: load that with Probe.from_pretrained.",
    VECTOR_FILE: "It holds a vector. A gated one has its probe in `vector.gate.probe`.",
    "adapter_config.json": "It holds a PEFT adapter, such as a LoRA: load that with PEFT.",
    "config.json": "It holds a model: load that with transformers.",
    "cfg.json": "For a sparse autoencoder, name its weights file and pass feature=.",
}


class DownloadOptions(TypedDict, total=False):
    revision: str | None
    token: str | bool | None
    cache_dir: str | Path | None
    local_files_only: bool
    force_download: bool


class PushOptions(TypedDict, total=False):
    private: bool | None
    token: str | bool | None
    revision: str | None
    commit_message: str
    create_pr: bool


def inner_path(*parts: str | None) -> str:
    """Join the parts of a path that must stay inside its folder or repository."""
    path = PurePosixPath(*filter(None, parts))
    if PureWindowsPath(path).anchor or ".." in PureWindowsPath(path).parts:
        raise SteeringError(f"{str(path)!r} must be a relative path that stays inside its folder.")
    return "/".join(path.parts)


def locate(source: Source, name: str, *, any_size: bool = False, **options: Unpack[DownloadOptions]) -> Path:
    """The local path of `source` itself if it's a file, or else of `name` in that folder or repository."""
    if not isinstance(source, str | os.PathLike):
        raise SteeringError(f"Expected a folder, a file or a Hub id, not a {type(source).__name__}.")
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        if not (path / name).is_file():
            raise _no_vector(path, name)
        return path / name
    if isinstance(source, str) and "://" in source:
        raise SteeringError(f"{source} is a URL. Give its Hub id, such as you/gpt2-fantasy, or a downloaded file.")
    if not isinstance(source, str) or not HUB_ID.fullmatch(source) or source.endswith(FILE_SUFFIXES):
        raise FileNotFoundError(f"There is no file or folder {source}.")
    download: Any = partial(huggingface_hub.hf_hub_download, source, name, library_name=card.LIBRARY, **options)
    try:
        if not any_size:
            with suppress(errors.DryRunError):  # offline, or a fault that the download itself will name
                check_size(download(dry_run=True).file_size, what=f"{source}'s {name}")
        return Path(download())
    except errors.RemoteEntryNotFoundError as error:
        raise FileNotFoundError(
            f"The Hub repository {source} has no {name}. If it holds a model or a LoRA, load it with "
            "transformers or PEFT; if its vector is elsewhere, pass subfolder= or filename=."
        ) from error
    except (errors.RepositoryNotFoundError, errors.LocalEntryNotFoundError) as error:
        raise not_found(source, error) from error
    except _TransferError as error:
        raise OSError(f"Downloading {source} failed: {error}") from error


def not_found(source: str, hub_error: Exception) -> FileNotFoundError:
    """For a name that is neither on disk nor on the Hub. One that starts in a local folder was meant as a path."""
    path = Path(source)
    beside = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    close = difflib.get_close_matches(path.name, beside, n=1)
    if close or ("/" in source and path.parent.is_dir()):
        hint = f" Did you mean {path.with_name(close[0])}?" if close else ""
        return FileNotFoundError(f"There is no file or folder {source}, and no such Hub id was found.{hint}")
    return FileNotFoundError(
        f"{source} is not a folder, and wasn't found on the Hub or in its cache. Check the name, "
        f"the connection and, for a private repository, the token. ({str(hub_error).splitlines()[0]})"
    )


def fetch_beside(source: Source, name: str, siblings: Iterable[str], options: DownloadOptions) -> None:
    """Download those of `siblings` that stand beside the file `name`, so that the cache looks as a folder would."""
    if not Path(source).expanduser().exists():
        for sibling in siblings:
            with suppress(FileNotFoundError):
                locate(source, str(PurePosixPath(name).with_name(sibling)), **options)


def subfolders_in(source: Source) -> list[str]:
    """Those of a local folder that hold an adapter, and aren't Trainer's checkpoints. The folder itself is ""."""
    folder = Path(source).expanduser()
    files = (file for file in folder.glob(f"*/{VECTOR_FILE}") if not file.with_name("trainer_state.json").exists())
    return [""] * (folder / VECTOR_FILE).exists() + sorted(file.parent.name for file in files)


def has_subfolder(source: Source, name: str, options: Mapping[str, Any]) -> bool:
    """Whether a folder or a Hub repository holds a vector under `name`. `options` may include download options."""
    if Path(source).expanduser().exists():
        return name in filter(None, subfolders_in(source))
    download = {key: options[key] for key in options.keys() & DownloadOptions.__optional_keys__}
    try:
        return bool(name and locate(source, inner_path(name, VECTOR_FILE), **download))
    except FileNotFoundError:
        return False


def _no_vector(folder: Path, name: str) -> Exception:
    problem = f"{folder} has no {name}."
    if Path(name).name == VECTOR_FILE and (adapters := subfolders_in(folder)):
        return FileNotFoundError(f"{problem} Pass subfolder= one of {adapters}.")
    for marker, advice in _MISTAKES.items():
        if (folder / name).with_name(marker).exists():
            return VectorFileError(f"{problem} {advice}")
    return FileNotFoundError(problem)


def save(folder: Source, files: Mapping[str, bytes]) -> None:
    """Write `files` into a folder, less any card that would replace an edited one."""
    root = Path(folder).expanduser()
    if root.is_file() or (root.suffix in FILE_SUFFIXES and not root.is_dir()):
        raise NotADirectoryError(f"{root} names a file. Saving takes a folder; only to_gguf writes a file.")
    paths = {root / name: content for name, content in files.items()}
    write_files({path: content for path, content in paths.items() if not is_edited_card(path)})


def is_edited_card(path: Path) -> bool:
    return path.name == card.CARD_FILE and path.is_file() and not card.is_untouched(path.read_bytes())


def push(repo_id: str, files: Mapping[str, bytes], **options: Unpack[PushOptions]) -> str:
    """Commit `files` at once, less any card that would replace an edited one. Returns the commit's URL."""
    api = huggingface_hub.HfApi(token=options.get("token"), library_name=card.LIBRARY)
    revision = options.get("revision")
    try:
        if options.get("private") and not api.model_info(repo_id).private:
            raise SteeringError(f"{repo_id} is public. Make it private on the Hub, or push to a new name.")
        if revision and not revision.startswith("refs/"):
            api.create_branch(repo_id, branch=revision, exist_ok=True)
        head = api.model_info(repo_id, revision=revision)
        edited = {
            file.rfilename
            for file in head.siblings or []
            if file.rfilename in files
            and PurePosixPath(file.rfilename).name == card.CARD_FILE
            and not card.is_untouched(
                Path(api.hf_hub_download(repo_id, file.rfilename, revision=head.sha)).read_bytes()
            )
        }
        return api.create_commit(
            repo_id,
            [huggingface_hub.CommitOperationAdd(name, files[name]) for name in files if name not in edited],
            commit_message=options.get("commit_message", "Upload steering vector"),
            revision=revision,
            create_pr=options.get("create_pr"),
            parent_commit=head.sha,  # a card edited since we looked fails the push, and so survives
        ).commit_url
    except (_TransferError, RuntimeError) as error:
        raise OSError(f"Pushing to {repo_id} failed: {error}") from error


def create_repository(repo_id: str, options: PushOptions) -> str:
    """Make sure that the repository exists, and return its id with the owner's name."""
    if unknown := sorted(options.keys() - PushOptions.__optional_keys__):
        raise TypeError(f"push_to_hub got unknown options {unknown}.")
    try:
        return huggingface_hub.create_repo(
            repo_id, private=options.get("private"), token=options.get("token"), exist_ok=True
        ).repo_id
    except _TransferError as error:
        raise OSError(
            f"Can't push to {repo_id}. Check the connection and the token (`hf auth login`): {error}"
        ) from error


def list_vectors(base_model: str, *, token: str | bool | None = None) -> list[str]:
    """The ids of the steering vectors published on the Hub for `base_model`."""
    tags = [card.TAG, f"base_model:adapter:{base_model}"]
    return [model.id for model in huggingface_hub.list_models(filter=tags, token=token)]
