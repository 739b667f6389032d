"""The names that formats 1 and 2 gave to weights and to the parts of a checkpoint."""

_RENAMED = {"reader": "encoder", "lexicon": "embedding", "watch": "validator"}


def current_name(stored: str) -> str:
    return ".".join(_RENAMED.get(part, part) for part in stored.split("."))
