"""How replies are chosen."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le

from rejoinder.settings.base import Settings, Weight, Whole, needing, non_defaults
from rejoinder.settings.model import MaxTokens

Temperature = Annotated[float, Ge(0.001), Le(1000)]


@dataclass(frozen=True)
class Decoding(Settings):
    decode: Literal["greedy", "beam", "sample"] = "sample"
    """How to choose each reply."""
    temperature: Temperature = 1.0
    """Sampling: below 1 is safer, above 1 is wilder."""
    top_k: Whole = 0
    """Sampling: keep only the k likeliest tokens; 0 keeps all."""
    top_p: Annotated[float, Gt(0), Le(1)] = 1.0
    """Sampling: keep the fewest tokens that hold this much probability."""
    shortlist: Whole = 0
    """Sampling: keep only this many of the commonest words, which is faster; 0 keeps all."""
    beam: Annotated[int, Ge(1), Le(1000)] = 5
    """Beam search: how many replies to keep in play."""
    rerank: Weight = 0.0
    """Beam search: rerank by mutual information, with this weight on the backward model."""
    max_tokens: MaxTokens | None = None
    """Cut replies off at this length; by default, the model's own cap."""

    @property
    def reshapes(self) -> bool:
        """Whether sampling needs every word's probability, and so cannot skip the rare words."""
        return self.temperature != 1 or self.shortlist > 0 or self.truncates

    @property
    def truncates(self) -> bool:
        """Whether sampling needs the words ranked."""
        return self.top_k > 0 or self.top_p < 1

    def conflict(self) -> str | None:
        self.refuse_idle()
        return None

    def idle(self, **facts: bool) -> dict[str, str]:
        sampling = ("temperature", "top_k", "top_p", "shortlist")
        return needing("--decode beam", self.decode == "beam", "beam", "rerank") | needing(
            "--decode sample", self.decode == "sample", *sampling
        )


DecodingOptions = Decoding | Mapping[str, Any]
"""Where a task has defaults of its own: all the options of a mapping, or those away from their defaults."""


def options_of(decoding: DecodingOptions) -> dict[str, Any]:
    return non_defaults(decoding) if isinstance(decoding, Decoding) else dict(decoding)


GREEDY = Decoding("greedy")
SAMPLE = Decoding("sample")
