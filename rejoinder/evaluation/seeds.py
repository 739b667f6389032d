"""Models that differ only in their seeds, as one: the mean of each figure, and its spread."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from rejoinder.runtime.files import digest
from rejoinder.storage.model import Card

_SEED = re.compile(r"[-_,]?seed[-_=]?\d+")


def lineage(card: Card) -> dict[str, Any]:
    """Its "seeds" stage by stage, and a "setup" that is equal for models trained otherwise alike."""
    jobs = (*card.earlier_jobs, card.job)
    rest = [
        job | {"seed": 0, "model": 0, "init": 0, "settings": job["settings"] | {"seed": 0}} for job in jobs
    ]
    return {"seeds": [job["seed"] for job in jobs], "setup": digest([rest, card.base and card.base.revision])}


def over_seeds(entries: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """An entry for each setup, with standard deviations under "spread"; none if no setup has two seeds."""
    groups: dict[str, dict[tuple[int, ...], Mapping[str, Any]]] = defaultdict(dict)
    # A task's partner may be another seed of a model, but is there to be played against.
    for entry in (entry for entry in entries if not entry.get("is_partner")):
        groups[entry.get("setup", entry["model"])][tuple(entry.get("seeds", ()))] = entry
    if all(len(group) == 1 for group in groups.values()):
        return []
    found = []
    for members in (list(group.values()) for group in groups.values()):
        path = Path(members[0]["model"])
        columns = {
            key: [m[key] for m in members]
            for key in members[0]
            if all(isinstance(m.get(key), float) for m in members)
        }
        found.append(
            {"model": _SEED.sub("", path.name) or path.parent.name, "count": len(members)}
            | {"trained_on": members[0].get("trained_on", [])}
            | {key: fmean(values) for key, values in columns.items()}
            | {"spread": {key: stdev(values) for key, values in columns.items() if len(values) > 1}}
        )
    return found
