"""Fetches DailyDialog once, checked against its checksum."""

import logging
from pathlib import Path

from rejoinder.corpora.cache import cache_folder
from rejoinder.errors import RejoinderError

DAILYDIALOG_URL = "https://dl.fbaipublicfiles.com/parlai/dailydialog/dailydialog.tar.gz"
DAILYDIALOG_SHA256 = "c3adb09bd715b9fa5cd1ac41613b7de61eb5afbe477826a6146abefef573e6bb"
_BY_HAND = (
    "Get a copy another way and pass its path, as in --corpus path/to/dailydialog.tar.gz. That archive, "
    "https://aclanthology.org/attachments/I17-1099.Datasets.zip, or a folder of their contents will do."
)
logger = logging.getLogger("rejoinder")


def _archive() -> Path:
    return cache_folder() / "downloads" / "dailydialog.tar.gz"


def is_fetched() -> bool:
    return _archive().is_file()


def fetch_dailydialog() -> Path:
    import pooch  # Slow to import, and needed by no other corpus.

    path = _archive()
    if path.is_file() and pooch.file_hash(str(path)) == DAILYDIALOG_SHA256:
        return path
    logger.warning(
        "Downloading DailyDialog (Li et al. 2017). Its licence is CC BY-NC-SA 4.0: "
        "non-commercial use only, with credit, shared alike."
    )
    pooch.get_logger().setLevel(logging.WARNING)
    try:
        pooch.retrieve(
            DAILYDIALOG_URL,
            known_hash=f"sha256:{DAILYDIALOG_SHA256}",
            fname=path.name,
            path=path.parent,
            downloader=pooch.HTTPDownloader(progressbar=True, timeout=20),
        )
    except OSError as error:
        raise RejoinderError(
            f"Could not download DailyDialog from {DAILYDIALOG_URL} to {path.parent} "
            f"({type(error).__name__}). {_BY_HAND}"
        ) from error
    except ValueError as error:
        raise RejoinderError(
            f"The download from {DAILYDIALOG_URL} failed its checksum and was discarded. {_BY_HAND}"
        ) from error
    return path
