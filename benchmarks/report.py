"""Prints each result as it comes, and keeps it for the summary and the JSON file."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.timing import Timing

EQUAL, DEFAULTS, ALONE = "At equal architecture", "With our defaults", "Without a peer"


class Report:
    def __init__(self, path: Path | None = None) -> None:
        self.path, self.job = path, ""
        self.records: list[dict[str, Any]] = []

    def record(self, kind: str, **values: Any) -> None:
        self.records.append({"job": self.job, "kind": kind, **values})
        if self.path:
            self.path.write_text(json.dumps(self.records, indent=1) + "\n")

    def note(self, text: str) -> None:
        print(f"  {text}", flush=True)
        self.record("note", text=text)

    def timings(self, case: str, unit: str, timings: Mapping[str, Timing]) -> None:
        print(f"  {case}")
        for name, timing in timings.items():
            memory = "" if timing.peak_mb is None else f"peak +{timing.peak_mb:,.0f} MB"
            spread = (max(timing.rates) - min(timing.rates)) / timing.rate
            print(
                f"    {name:<28}{number(timing.rate):>10} {unit}/s  spread {spread:4.0%}"
                f"{number(timing.seconds * 1e3):>8} ms a call  {memory}",
                flush=True,
            )
            if timing.trials:
                tried = [f"{precision} {number(rate)}" for precision, rate in timing.trials.items()]
                tried += [f"{precision} does not run" for precision in timing.refused]
                print(f"      in {timing.precision}; warm-up trials: {', '.join(tried)}", flush=True)
            self.record("timing", case=case, side=name, unit=f"{unit}/s", **asdict(timing))

    def ratio(self, group: str, name: str, ours: Timing, peer: Timing, target: float | None = None) -> None:
        """Our speed over the peer's, which should be at least `target`."""
        value = ours.rate / peer.rate
        goal = "" if target is None else f"target {target:.3g}x"
        self._result(group, name, value, f"{value:.2f}x", target, goal, target is None or value >= target)

    def figure(self, name: str, value: float, unit: str, limit: float | None = None) -> None:
        """A figure of ours alone, which should be at most `limit`."""
        goal = "" if limit is None else f"target under {limit:g} {unit}"
        self._result(ALONE, name, value, f"{number(value)} {unit}", limit, goal, not limit or value <= limit)

    def _result(
        self, group: str, name: str, value: float, shown: str, target: float | None, goal: str, met: bool
    ) -> None:
        line = f"{name:<70}{shown:>14}  {goal}{goal and (': met' if met else ': MISSED')}".rstrip()
        print(f"  > {line}", flush=True)
        self.record(
            "result", group=group, name=name, value=value, target=target, met=met if goal else None, line=line
        )

    def summary(self) -> None:
        for group in (EQUAL, DEFAULTS, ALONE):
            if lines := [record["line"] for record in self.records if record.get("group") == group]:
                print(f"\n{group}", *lines, sep="\n  ")


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
