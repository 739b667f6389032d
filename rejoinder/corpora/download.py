"""Fetches a public corpus once, checked against its checksums."""

import hashlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from rejoinder.corpora.cache import cache_folder
from rejoinder.errors import RejoinderError

logger = logging.getLogger("rejoinder")


class Download(NamedTuple):
    title: str
    credit: str
    address: str
    """Of the folder that holds its files."""
    files: Mapping[str, str]
    """By name, "sha256:" and the file's hash, or "git:" and its blob id."""
    by_hand: str


DOWNLOADS = {
    "dailydialog": Download(
        "DailyDialog",
        "(Li et al. 2017). Its licence is CC BY-NC-SA 4.0: non-commercial use only, with credit, "
        "shared alike.",
        "https://dl.fbaipublicfiles.com/parlai/dailydialog",
        {"dailydialog.tar.gz": "sha256:c3adb09bd715b9fa5cd1ac41613b7de61eb5afbe477826a6146abefef573e6bb"},
        "path/to/dailydialog.tar.gz. That archive, "
        "https://aclanthology.org/attachments/I17-1099.Datasets.zip, or a folder of their contents will do.",
    ),
    "dealornodeal": Download(
        "Deal or No Deal",
        "(Lewis et al. 2017). Its licence is CC BY-NC 4.0: non-commercial use only, with credit.",
        "https://raw.githubusercontent.com/facebookresearch/end-to-end-negotiator/"
        "bbb93bbf00f69fced75d5c0d22e855bda07c9b78/src/data/negotiate",
        {
            "train.txt": "git:89ecc60b116d94e370b5acbbdb4c6de2fd0f7544",
            "val.txt": "sha256:5ad7df00b8bc4b1fff565cb4dc38b23afc7874c496b0ed2e1c58c232326ff996",
            "test.txt": "sha256:37be3150bf656195b61a7547b45cf307acce929f2a8140036890a561c3597c83",
        },
        "path/to/clone. A clone or a zip of github.com/facebookresearch/end-to-end-negotiator will do.",
    ),
}


def _paths(name: str) -> list[Path]:
    files = DOWNLOADS[name].files
    return [cache_folder() / "downloads" / (name if len(files) > 1 else "") / file for file in files]


def is_fetched(name: str) -> bool:
    return all(path.is_file() for path in _paths(name))


def _is_sound(path: Path, checksum: str) -> bool:
    if not path.is_file():
        return False
    content = path.read_bytes()
    blob = hashlib.sha1(b"blob %d\0" % len(content) + content, usedforsecurity=False)
    return checksum in (f"sha256:{hashlib.sha256(content).hexdigest()}", f"git:{blob.hexdigest()}")


def fetch(name: str) -> Path:
    """The corpus's file, or the folder of its files."""
    source, paths = DOWNLOADS[name], _paths(name)
    missing = [path for path in paths if not _is_sound(path, source.files[path.name])]
    if missing:
        logger.warning("Downloading %s %s", source.title, source.credit)
    for path in missing:
        _download(source, path)
    return paths[0].parent if len(paths) > 1 else paths[0]


def _download(source: Download, path: Path) -> None:
    import pooch  # Slow to import, and needed by no other corpus.

    url, by_hand = (
        f"{source.address}/{path.name}",
        f"Get a copy another way and pass its path, as in --corpus {source.by_hand}",
    )
    pooch.get_logger().setLevel(logging.WARNING)
    try:
        path.unlink(missing_ok=True)
        pooch.retrieve(
            url, None, path.name, path.parent, downloader=pooch.HTTPDownloader(progressbar=True, timeout=20)
        )
    except OSError as error:
        raise RejoinderError(
            f"Could not download {source.title} from {url} to {path.parent} ({type(error).__name__}). "
            + by_hand
        ) from error
    if not _is_sound(path, source.files[path.name]):
        path.unlink()
        raise RejoinderError(f"The download from {url} failed its checksum and was discarded. {by_hand}")
