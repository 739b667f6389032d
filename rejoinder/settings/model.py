"""The shape of a network."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Ge, Le

from rejoinder.settings.base import Rate, Settings

PolicyKind = Literal["hred", "seq2seq", "ncm"]
CellKind = Literal["sru", "sru-package", "gru", "lstm"]
SoftmaxKind = Literal["adaptive", "full"]
Width = Annotated[int, Ge(4), Le(8192)]
Layers = Annotated[int, Ge(1), Le(32)]
MOST_CONTEXT_TURNS = 32
ContextTurns = Annotated[int, Ge(1), Le(MOST_CONTEXT_TURNS)]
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
