"""Settings of evaluation."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Ge, Le

from rejoinder.settings.base import Count, Seed, needing
from rejoinder.settings.model import MaxTokens
from rejoinder.settings.play import PlaySettings

SplitName = Literal["train", "validation", "test"]


@dataclass(frozen=True)
class EvaluateSettings(PlaySettings):
    split: SplitName = "test"
    """Tune on validation, and keep test for the end."""
    measure: Literal["all", "replies", "dialogues", "perplexity"] = "all"
    """replies is control, relevance and diversity; dialogues is greedy self-play. Both add perplexity.
    With --task, all is its games and perplexity."""
    runs: Annotated[int, Ge(1), Le(100)] = 5
    """Sampled figures are the mean of this many runs."""
    beam: Annotated[int, Ge(1), Le(1000)] = 5
    """The width of beam search."""
    pairs: Count = 8000
    """A larger split is cut to a fixed sample of this many replies."""
    openers: Count = 1000
    """Self-play starts from at most this many unseen first turns."""
    vectors: str | None = None
    """A fastText or GloVe text file for the embedding scores; by default they are fitted to the corpus."""
    max_tokens: MaxTokens | None = None
    """Cut replies off at this length; by default, each model's own cap."""
    seed: Seed = 0
    """Decides the samples and the bootstrap."""
    reward: tuple[str, ...] = ()
    """A reward to report as a figure, such as length or file.py:function; repeat it for more."""
    assume_held_out: bool = False
    """Score a model although it cannot be checked that these dialogues were not in its training."""
    partner: str | None = None
    """In a task, who plays the other roles: a model, api:NAME or file.py:function. By default, the model."""
    partner_prompt: str | None = None
    """The system prompt of a partner that is api:NAME or hf:NAME."""
    games: Count = 2000
    """A task is measured on this many games, or on --runs of each scenario if that is fewer."""

    def idle(self, **facts: bool) -> dict[str, str]:
        return (
            super().idle()
            | needing(
                "--measure replies or all",
                self.measures("replies"),
                "beam",
                "vectors",
                *["runs"] * (not (self.reward or self.task)),
            )
            | needing("--measure dialogues or all", self.measures("dialogues"), "openers")
            | needing("--task", self.task, "partner", "games")
            | needing("--partner", self.partner, "partner_prompt")
        )

    def measures(self, part: str) -> bool:
        """Whether it measures "replies", or "dialogues". In a task, games take the place of both."""
        return self.measure == part or (self.measure == "all" and not self.task)
