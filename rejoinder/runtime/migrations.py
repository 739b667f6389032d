"""The names that formats 1 and 2 gave to weights and to the parts of a checkpoint."""

from typing import Any

_RENAMED = {"reader": "encoder", "lexicon": "embedding"}


def current_name(stored: str) -> str:
    return ".".join(_RENAMED.get(part, part) for part in stored.split("."))


def current_checkpoint(state: dict[str, Any]) -> dict[str, Any]:
    def renamed(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {current_name(key) if "." in str(key) else key: renamed(item) for key, item in value.items()}

    if "format" in state:
        return state
    parts = {
        "validator" if name in ("watch", "best") else name: part for name, part in state["parts"].items()
    }
    if "best" in parts["validator"]:
        parts["validator"] |= parts["validator"].pop("best")
        parts["mixture"]["never_applied"] = []
    return state | {"parts": renamed(parts)}
