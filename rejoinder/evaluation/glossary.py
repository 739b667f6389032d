"""What each figure of an evaluation is called and means, and the order in which they are shown."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rejoinder.envs.games import ROLE, TASK

REWARD = "reward/"
"""Before the name of a reward that is reported as a figure."""


class Figure(NamedTuple):
    key: str
    title: str
    meaning: str
    better: int = 1
    """1 if higher is better, -1 if lower is, and 0 if neither."""
    digits: int = 3
    headline: bool = False
    rewarded_by: tuple[str, ...] = ()
    """The rewards that pay for this very measure."""

    @property
    def arrow(self) -> str:
        return {1: " ↑", -1: " ↓", 0: ""}[self.better]

    def shown(self, value: float | None, sign: str = "") -> str:
        """A collapsed model's perplexity can have eighteen digits."""
        if value is None:
            return "-"
        return f"{value:{sign}.{self.digits}f}" if abs(value) < 1e6 else f"{value:{sign}.2e}"


def _both(figure: Figure, *headline: str) -> list[Figure]:
    return [
        figure._replace(key=f"{figure.key}_{way}", title=f"{figure.title}, {way}", headline=way in headline)
        for way in ("sampled", "beam")
    ]


_MATCH = Figure("context_match", "context match", "How often a reply picks its own context out of ten")
_DISTINCT = [Figure(f"distinct_{n}", f"distinct-{n}", f"Distinct {n}-grams over tokens") for n in (1, 2)]
_TOKENS = Figure("tokens", "tokens a reply", "Words and punctuation marks", 0, 1, rewarded_by=("length",))
_TURNS = "Replies before one is dull or repeats "
_NEAR = "Nearness to the real reply, by word vectors"
SELF_PLAY, GAMES = "Greedy self-play", "Games"

SECTIONS: dict[str, list[Figure]] = {
    "Likelihood": [
        Figure("perplexity", "perplexity", "Surprise at each word of the real replies", -1, 2, True),
        Figure("unknown_rate", "unknown-word rate", "Real words that the model lacks", 0, 4, True),
    ],
    "Control": [
        *_both(
            Figure("control", "control", "Replies judged to have the real reply's label, when asked for it"),
            "sampled",
            "beam",
        ),
        Figure(
            "control_any", "control, any label", "The same, asking for every label everywhere", headline=True
        ),
        *_both(Figure("macro_f1", "macro-F1", "Control, with every label counting alike"), "sampled"),
    ],
    "Relevance": [
        *_both(Figure("nist", "NIST", "Rare n-grams shared with the real reply", digits=4)),
        *_both(Figure("bleu", "BLEU", "N-grams shared with the real reply", digits=2)),
        *(
            f
            for kind in ("average", "greedy", "extrema")
            for f in _both(Figure(kind, f"embedding {kind}", _NEAR, digits=4))
        ),
        *_both(_MATCH, "sampled"),
    ],
    "Diversity": [
        *_both(_DISTINCT[0]),
        *_both(_DISTINCT[1], "sampled"),
        *_both(
            Figure(
                "phrase_share",
                "stock phrase",
                "The worst label's replies that hold its commonest three words",
                -1,
                rewarded_by=("catchphrase",),
            ),
            "sampled",
        ),
        *_both(
            Figure(
                "label_distinct_2",
                "label's distinct-2",
                "The worst label's, as a share of real replies'",
                rewarded_by=("overuse",),
            ),
            "sampled",
        ),
        *_both(_TOKENS),
    ],
    SELF_PLAY: [
        Figure(
            "turns_strict",
            "turns, strict rule",
            _TURNS + "any earlier turn",
            1,
            2,
            True,
            ("turn-repetition",),
        ),
        Figure(
            "turns_li", "turns, Li's rule", _TURNS + "its speaker's last", 1, 2, True, ("turn-repetition",)
        ),
        _DISTINCT[0],
        _DISTINCT[1]._replace(headline=True),
        Figure("reuse", "reuse", "Replies that also occur in another dialogue", -1, 3, True, ("reuse",)),
        _MATCH._replace(headline=True),
        Figure(
            "dull_rate", "dull replies", 'Replies such as "I don\'t know"', -1, 3, True, ("stock-phrases",)
        ),
        _TOKENS._replace(headline=True),
    ],
}
FIGURES = {figure.key: figure for figures in SECTIONS.values() for figure in figures}


def figure_named(key: str) -> Figure:
    name = key.partition("/")[2] or key
    if key.startswith(ROLE):
        return Figure(key, f"reward of {name}", "Its mean over all games", 1, 2, True)
    if key.startswith(TASK):
        meaning = "Of all roles together" if name == "turns" else "Its mean over the games that have it"
        return Figure(key, name, meaning, 1, 1 if name == "turns" else 3, True, (key,))
    return FIGURES.get(key) or Figure(
        key, name, "Its mean on sampled replies", headline=True, rewarded_by=(name,)
    )


def sections(results: Mapping[str, Any]) -> dict[str, list[Figure]]:
    """With the user's own figures first."""
    task = results.get("task", {})
    # Whether more is better is known only of the model's own reward.
    played = [
        figure_named(key)._replace(better=int(key == ROLE + task["role"])) for key in task.get("figures", ())
    ]
    return {
        GAMES: played,
        "Rewards": [figure_named(REWARD + name) for name in results.get("rewards", ())],
    } | SECTIONS


def caveats(results: Mapping[str, Any]) -> list[str]:
    """What an evaluation left out or could not compare, in sentences."""
    lines = []
    if task := results.get("task"):
        other = Path(task["partner"]).name if task["partner"] else "itself"
        ahead = f", looking ahead over {task['look_ahead']} replies" * bool(task["look_ahead"])
        lines.append(
            f"{task['name']}: each model plays {task['role']} against {other}{ahead}, "
            f"in {task['games']:,} games of "
            f"{task['scenarios']:,} {results['split']} scenarios, at temperature {task['temperature']:g}."
        )
    if count := results.get("trained_dialogues_left_out"):
        lines.append(f"Left out, because one of these models was trained on them: {count:,} dialogues.")
    if labels := results.get("labels_not_in_train"):
        named = ", ".join(list(labels)[:10]) + ", ..." * (len(labels) > 10)
        lines.append(
            f"Control leaves out {sum(labels.values()):,} replies whose label never occurs in train: {named}."
        )
    if others := [Path(m["model"]).name for m in results["models"] if not m.get("same_vocabulary", True)]:
        lines.append(
            f"Perplexity is not tested for {', '.join(others)}, whose vocabulary is not the first model's."
        )
    if results["pairs"] and not all(model.get("word_level", True) for model in results["models"]):
        lines.append(
            "Perplexity is per word of our tokeniser. A word-level model ignores case and spacing, and pays "
            "for one unknown token in place of each word that it lacks; the others must spell the text as "
            "it is written."
        )
    if any(model.get("trained_on") for model in results["models"]):
        lines.append("† marks a figure that the model was also rewarded for, and so may have gamed.")
    return lines
