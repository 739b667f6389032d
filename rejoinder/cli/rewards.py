"""`rewards`, `audit` and `score`."""

import inspect
import textwrap
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from rejoinder.cli.options import (
    READING,
    Device,
    Json,
    ModelPath,
    OtherCorpus,
    Overwrite,
    Reading,
    Rewards,
    typed,
)
from rejoinder.cli.output import corpora_of, json_lines_file, say, say_json, write_records
from rejoinder.errors import RejoinderError
from rejoinder.runtime.terminal import table


def rewards(
    check: str | None = None, model: Path | None = None, corpus: OtherCorpus = None, json: Json = False
) -> None:
    """List every reward, its options and what it needs.

    Args:
        check: Test this reward, such as my_file.py:polite, against the contract, in place of listing.
        model: With --check, the model whose corpus and helper models to use; by default, the starter corpus.
    """
    if check is not None:
        from rejoinder.jobs.check_reward import check_reward

        found = check_reward(check, model, corpus)
        scores = (
            "scoring {lowest:g} to {highest:g}".format(**found)
            if found["applied"]
            else "so it would teach nothing"
        )
        return (
            say_json(found)
            if json
            else say(
                "{name} passes. It applied to {applied} of {replies} replies, ".format(**found) + scores + "."
            )
        )
    if model or corpus:
        raise RejoinderError("--model and --corpus would do nothing: they need --check.")
    from rejoinder.rewards.catalogue import MODEL_REWARDS, REWARDS

    listing: dict[str, dict[str, Any]] = {
        name: _described(kind) | {"needs": list(kind().needs), "range": "{:g} to {:g}".format(*kind().bounds)}
        for name, kind in REWARDS.items()
    }
    listing |= {
        name: _described(kind) | {"needs": [], "range": kind.range} for name, kind in MODEL_REWARDS.items()
    }
    del listing["hf:NAME"]["options"]["model"]  # NAME gives it
    if json:
        return say_json(listing)
    for name, facts in listing.items():
        options = ", ".join(f"{key}={value}" for key, value in facts["options"].items())
        needs = f" Needs: {', '.join(facts['needs'])}." if facts["needs"] else ""
        say(f"{name}({options})" if options else name)
        say(textwrap.fill(facts["description"], 100, initial_indent="    ", subsequent_indent="    "))
        say(f"    Range: {facts['range']}.{needs}", "")
    say(
        "Mix them with --reward NAME=WEIGHT or --reward 'NAME(option=value)=WEIGHT'.",
        "Every reward also takes the option standardise=true.",
        "Helper models are trained when first needed, and cached with the model.",
        "Your own is `def polite(history: list[str], reply: str) -> float`, named as my_file.py:polite.",
        "A function written for TRL, `f(prompts, completions, **kwargs)`, is named in the same way.",
    )


def _described(kind: Any) -> dict[str, Any]:
    """An option that must be given shows as ..."""
    return {
        "description": " ".join((inspect.getdoc(kind) or "").split()),
        "options": {
            field.name: "..." if field.default is MISSING else field.default for field in fields(kind)
        },
    }


def audit(
    model: ModelPath,
    reward: Rewards = (),
    standardise: bool = False,
    seed: int = 0,
    corpus: OtherCorpus = None,
    device: Device = "auto",
    json: Json = False,
    reading: Reading = READING,
) -> None:
    """Score real, generated and degenerate replies under a mixture, and say which cheats would pay.

    Args:
        standardise: Scale every term as `train --standardise` would.
        seed: Decides the contexts and the samples.
    """
    from rejoinder.jobs.audit import audit

    found = audit(
        model,
        reward,
        standardise=standardise,
        seed=seed,
        corpus=corpus,
        reading=typed(reading),
        device=device,
    )
    if json:
        return say_json(found)
    rows = [["reply", "total", *(f"{name} x {weight:g}" for name, weight in found["weights"].items())]]
    for kind, scores in found["kinds"].items():
        cells = [scores["total"], *scores["terms"].values()]
        rows.append(
            [
                kind,
                *(
                    "-" if cell["mean"] is None else "{mean:.2f} ± {spread:.2f}".format(**cell)
                    for cell in cells
                ),
            ]
        )
    say(
        f"Mean ± spread over {found['contexts']} validation contexts; terms are shown before weighting.",
        "",
        table(rows),
        "",
    )
    for cheat in found["cheats"]:
        verdict = (
            "would out-earn real replies by {margin:.2f}, paid by {paid_by}"
            if cheat["paid_by"]
            else "would earn as much as real replies"
        )
        example = textwrap.shorten(found["kinds"][cheat["kind"]]["example"], 60)
        say(
            f"Cheat: '{cheat['kind']}' {verdict.format(**cheat)}."
            + (f' For example: "{example}"' if example else "")
        )
    for cheat in found["near_cheats"]:
        own, real = (found["kinds"][kind]["total"]["mean"] for kind in (cheat["kind"], "real"))
        say(f"Nearly a cheat: '{cheat['kind']}' would earn {own:.2f}, against {real:.2f} for real replies.")
    if not found["cheats"]:
        say("None of these cheats earns as much as real replies. Training may still find another.")
    elif any(cheat["kind"] == "empty" for cheat in found["cheats"]):
        say("A policy cannot give an empty reply, but it can give very short ones.")


def score(
    model: ModelPath,
    input: Path,
    reward: Rewards = (),
    out: Path | None = None,
    standardise: bool = False,
    corpus: OtherCorpus = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    reading: Reading = READING,
) -> None:
    """Give the total reward and every raw term for anyone's replies.

    Args:
        input: Lines such as {"context": ["Any plans?"], "reply": "Not yet."}, or a dialogue file.
        out: Gets each line back with "reward" and "terms". By default, standard output.
        standardise: Scale every term as `train --standardise` would.
    """
    from rejoinder.jobs.scoring import score

    records = score(
        model, input, reward, standardise=standardise, corpus=corpus, reading=typed(reading), device=device
    )
    with json_lines_file(
        out, overwrite, ("reply", "reward", "terms"), input, *corpora_of(model, corpus)
    ) as handle:
        write_records(records, handle)
