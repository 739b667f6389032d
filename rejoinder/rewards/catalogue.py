"""Rewards by name, and the `NAME(option=value, ...)=WEIGHT` form in which users write a term."""

import ast
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

from rejoinder.agents.pretrained.hub import locate
from rejoinder.errors import RejoinderError, unknown
from rejoinder.rewards.base import Reward
from rejoinder.rewards.classifier import LabelClassifier
from rejoinder.rewards.coherence import Coherence
from rejoinder.rewards.discriminators import ExplicitDiscriminator, ImplicitDiscriminator
from rejoinder.rewards.ease_of_answering import EaseOfAnswering
from rejoinder.rewards.information_flow import InformationFlow
from rejoinder.rewards.judge import Judge
from rejoinder.rewards.length import Length
from rejoinder.rewards.mixture import Term
from rejoinder.rewards.mutual_information import MutualInformation
from rejoinder.rewards.outcome import OutcomeReward
from rejoinder.rewards.overuse import Catchphrase, Overuse
from rejoinder.rewards.plugins import as_reward
from rejoinder.rewards.reaction import Reaction
from rejoinder.rewards.reading import ModelReward
from rejoinder.rewards.repetition import Repetition
from rejoinder.rewards.reuse import Reuse
from rejoinder.rewards.reward_model import RewardModel
from rejoinder.rewards.stock_phrases import PhraseList, StockPhrases
from rejoinder.rewards.turn_repetition import TurnRepetition
from rejoinder.runtime.arguments import listed
from rejoinder.runtime.files import digest
from rejoinder.runtime.fingerprints import file_fingerprint, value_fingerprint
from rejoinder.runtime.plugins import load_object
from rejoinder.settings.base import checked

REWARDS: dict[str, type[Reward]] = {
    "discriminator": ExplicitDiscriminator,
    "implicit-discriminator": ImplicitDiscriminator,
    "classifier": LabelClassifier,
    "mutual-information": MutualInformation,
    "coherence": Coherence,
    "ease-of-answering": EaseOfAnswering,
    "information-flow": InformationFlow,
    "stock-phrases": StockPhrases,
    "repetition": Repetition,
    "turn-repetition": TurnRepetition,
    "reuse": Reuse,
    "overuse": Overuse,
    "catchphrase": Catchphrase,
    "length": Length,
    "outcome": OutcomeReward,
}
MODEL_REWARDS: dict[str, type[ModelReward]] = {"hf:NAME": RewardModel, "judge": Judge, "reaction": Reaction}
"""These ask a model that the user names, so looking at a stored model never makes them."""

Rewards = str | Term | Sequence[str | Term]

_TERM = re.compile(
    r"(?P<name>(?:[^=]*:)?[^=():]+?)\s*(?:\((?P<options>.*)\))?\s*(?:=(?P<weight>[^=()]*))?", re.S
)
_OPTION = re.compile(r"""\s*([\w-]+)\s*=\s*("[^"]*"|'[^']*'|[^,]*?)\s*(?:,|$)""")


def is_built_in(spec: str) -> bool:
    """Whether `spec` can be had without importing anything, reading any file or asking an outside model."""
    match = _TERM.fullmatch(spec.strip())
    return bool(match and match["name"] in REWARDS and "file" not in (match["options"] or ""))


def parse_term(spec: str) -> Term:
    match = _TERM.fullmatch(spec.strip())
    if not match:
        raise RejoinderError(
            f"Cannot read the reward {spec!r}. Write NAME=WEIGHT or 'NAME(option=value)=WEIGHT'."
        )
    name, options = match["name"], _options(match["options"] or "", spec)
    try:
        weight = 1.0 if match["weight"] is None else float(match["weight"])
    except ValueError:
        weight = math.nan
    if not math.isfinite(weight):
        raise RejoinderError(f"The weight in {spec!r} must be a finite number, such as 0.5.")
    standardise = options.pop("standardise", False)
    if not isinstance(standardise, bool):
        raise RejoinderError(f"In {spec!r}, standardise must be true or false.")
    if name.startswith("hf:"):
        model = name.removeprefix("hf:")
        scorer = checked(RewardModel, options | {"model": model}, f"{name}.")
        return Term(Path(locate(model)).name, weight, scorer, standardise, scorer.source)
    if name in MODEL_REWARDS:
        asking = checked(MODEL_REWARDS[name], options, f"{name}.")
        return Term(name, weight, asking, standardise, asking.source)
    if name.startswith("api:"):
        raise RejoinderError(
            f"A server's model needs a rubric: 'judge(model={name}, rubric=\"Is it kind?\")'."
        )
    if ":" in name:
        plugin, short = load_object(name), name.rpartition(":")[2]
        return Term(short, weight, as_reward(plugin, name, options), standardise, file_fingerprint(plugin))
    if name not in REWARDS:
        raise RejoinderError(
            f"{unknown('reward', name, [*REWARDS, *MODEL_REWARDS])} Name your own as file.py:function."
        )
    reward = as_reward(REWARDS[name], name, options)
    lines = reward.lines if isinstance(reward, PhraseList) else None
    name = reward.name if isinstance(reward, OutcomeReward) else name
    return Term(name, weight, reward, standardise, digest(lines) if lines else None)


def parse_terms(specs: Rewards, standardise: bool = False) -> list[Term]:
    """A reward given twice, say with other options, is numbered: length, length-2."""
    terms: dict[str, Term] = {}
    for spec in listed(specs):
        term = parse_term(spec) if isinstance(spec, str) else _checked(spec)
        name, number = term.name, 1
        while name in terms or name == "total":
            number += 1
            name = f"{term.name}-{number}"
        terms[name] = replace(term, name=name, standardise=standardise or term.standardise)
    return list(terms.values())


def _checked(term: Term) -> Term:
    """A term from Python, with the digest by which a resumed run knows it."""
    if not (isinstance(term, Term) and isinstance(term.name, str) and isinstance(term.weight, Real)):
        raise RejoinderError(
            f"A reward is a text such as 'length=1' or a Term(name, weight, reward), not {term!r:.80}."
        )
    reward = as_reward(term.reward, term.name, {})
    return replace(
        term, weight=float(term.weight), reward=reward, source=term.source or value_fingerprint(reward)
    )


def _options(text: str, spec: str) -> dict[str, Any]:
    if _OPTION.sub("", text).strip():
        raise RejoinderError(f"Cannot read the options of {spec!r}. Write them as (name=value, name=value).")
    return {name.replace("-", "_"): _value(value) for name, value in _OPTION.findall(text)}


def _value(text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]  # backslashes in a Windows path are not escapes
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
