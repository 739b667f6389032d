"""The shape of a network."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

from annotated_types import Ge, Le

from rejoinder.settings.base import Count, Rate, Settings

PolicyKind = Literal["hred", "seq2seq", "ncm", "transformer"]
CellKind = Literal["sru", "sru-package", "gru", "lstm"]
SoftmaxKind = Literal["adaptive", "full"]
Width = Annotated[int, Ge(4), Le(8192)]
Layers = Annotated[int, Ge(1), Le(32)]
MOST_CONTEXT_TURNS = 32
HEAD_WIDTH = 32
ContextTurns = Annotated[int, Ge(1), Le(MOST_CONTEXT_TURNS)]
LoraRank = Annotated[int, Ge(0), Le(4096)]
MaxTokens = Annotated[int, Ge(1), Le(512)]


@dataclass(frozen=True)
class Architecture(Settings):
    policy: PolicyKind = "hred"
    cell: CellKind = "sru"
    width: Width = 256
    layers: Layers = 2
    embedding: Width = 256
    label_embedding: Width = 100
    feedforward: Annotated[int, Ge(0), Le(32768)] = 0
    """Width of the feed-forward block before the output layer; 0 for none."""
    softmax: SoftmaxKind = "adaptive"
    dropout: Rate = 0.0
    context_turns: ContextTurns = 4
    max_tokens: MaxTokens = 40
    encoder_layers: Layers | None = None
    """None for as many as `layers`."""
    recall: bool = False
    """Whether the context's words are made likelier in the reply."""

    @property
    def takes_labels(self) -> bool:
        return self.policy in ("ncm", "transformer")

    def conflict(self) -> str | None:
        if self.policy == "transformer" and self.width % HEAD_WIDTH:
            return f"A transformer's --width must be a multiple of {HEAD_WIDTH}, the width of a head."
        return None

    def record(self) -> dict[str, Any]:
        """For naming a job. The fields that format 2 added appear only where they are used, so that the
        results and helper models stored before it keep their names."""
        return {
            key: value
            for key, value in asdict(self).items()
            if value or key not in ("encoder_layers", "recall")
        }


@dataclass(frozen=True)
class Adaptation(Settings):
    """A model from Hugging Face, and how much of it learns."""

    name: str
    revision: str
    lora_rank: LoraRank = 32
    """0 for every weight."""
    lora_layers: Count | None = None
    """From the top; None for a third of them."""
    context_turns: ContextTurns | None = None
