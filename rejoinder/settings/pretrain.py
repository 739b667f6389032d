"""Settings of supervised training."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from rejoinder.settings.base import Count, Positive, Precision, Rate, Seed, Settings, Weight, Whole, needing
from rejoinder.settings.model import (
    MOST_CONTEXT_TURNS,
    Architecture,
    CellKind,
    ContextTurns,
    Layers,
    LoraRank,
    MaxTokens,
    PolicyKind,
    SoftmaxKind,
    Width,
)

Size = Literal["tiny", "small", "medium", "paper"]
Optimiser = Literal["muon", "adam"]


@dataclass(frozen=True)
class Schedule(Settings):
    epochs: Positive = 8
    steps: Count | None = None
    max_steps: Count = 10**9
    batch_tokens: Count = 1600
    learning_rate: Positive = 4e-3
    optimiser: Optimiser = "muon"
    weight_decay: Weight = 0.1
    precision: Precision = "auto"


SIZES: dict[str, dict[str, Any]] = {
    "tiny": {"width": 96, "layers": 1, "embedding": 96, "label_embedding": 16, "dropout": 0.1}
    | {"epochs": 3, "max_steps": 1500, "batch_tokens": 1000, "learning_rate": 8e-3},
    "small": {"width": 256, "layers": 2, "embedding": 256, "feedforward": 512, "dropout": 0.1}
    | {"encoder_layers": 1, "recall": True, "context_turns": 6}
    | {"epochs": 6, "max_steps": 2600, "batch_tokens": 3000, "learning_rate": 1e-2},
    "medium": {"width": 384, "layers": 2, "embedding": 384, "feedforward": 1024, "dropout": 0.15}
    | {"encoder_layers": 1, "recall": True, "context_turns": 8}
    | {"epochs": 8, "max_steps": 8000, "batch_tokens": 4000, "learning_rate": 1e-2},
    "paper": {"width": 1024, "layers": 2, "embedding": 256, "softmax": "full", "dropout": 0.3}
    | {"epochs": 20, "batch_tokens": 6000, "learning_rate": 1e-3},
}
WITH_LORA = {
    "epochs": 1,
    "max_steps": 300,
    "batch_tokens": 600,
    "learning_rate": 1e-3,
    "optimiser": "adam",
    "weight_decay": 0,
}
"""The schedule of a pretrained model."""
EVERY_WEIGHT = WITH_LORA | {"learning_rate": 5e-5}
ANY_POLICY = ("context_turns", "max_tokens")
"""The parts of an architecture that a user's own policy has too."""
TRANSFORMERS: dict[str, dict[str, Any]] = {
    "tiny": {"layers": 2, "feedforward": 256},
    "small": {"width": 192, "layers": 4},
    "medium": {"layers": 6},
    "paper": {"layers": 8},
}
RECURRENT_ONLY = ("cell", "embedding", "label_embedding", "encoder_layers", "recall")
PAPER_SEQ2SEQ = {"width": 512, "layers": 3, "embedding": 512}


@dataclass(frozen=True)
class PretrainSettings(Settings):
    """Where a setting is None, the size decides."""

    policy: PolicyKind | None = None
    """ncm takes a label, such as an act; seq2seq attends to the last two turns; transformer attends to
    its brief and the whole talk, as a task needs, and takes any label too.
    By default, ncm for a labelled corpus and hred otherwise."""
    cell: CellKind | None = None
    """The recurrent cell; sru by default."""
    size: Size | None = None
    """By default, tiny below 400,000 training tokens and small above."""
    seed: Seed = 0
    """Decides the first weights, the order of the data and the dropout."""
    context_turns: ContextTurns | None = None
    """How many earlier turns the model reads: 6 at the small size, 2 for seq2seq and 32 for transformer."""
    max_tokens: MaxTokens | None = None
    """Generated replies are cut off at this length; 40 by default."""
    max_words: Count = 25_000
    """The vocabulary holds at most this many of the commonest training words."""
    width: Width | None = None
    """Of each layer."""
    layers: Layers | None = None
    """In the decoder and, unless encoder-layers is given too, in the encoder."""
    embedding: Width | None = None
    """Width of the word vectors."""
    label_embedding: Width | None = None
    """Width of the label vectors."""
    feedforward: Whole | None = None
    """Width of the feed-forward block before the output layer; 0 for none. A transformer has one a layer."""
    softmax: SoftmaxKind | None = None
    """adaptive is an exact distribution too, and several times faster."""
    dropout: Rate | None = None
    """The share of activations dropped in training."""
    epochs: Positive | None = None
    """Passes over the corpus, within 200 to max-steps updates."""
    max_steps: Count | None = None
    """Bounds the time that a large corpus takes."""
    steps: Count | None = None
    """Exactly this many updates, whatever epochs says."""
    batch_tokens: Count | None = None
    """Reply tokens in one update."""
    learning_rate: Positive | None = None
    """The peak rate, between a warm-up and a linear decay."""
    optimiser: Optimiser | None = None
    """muon, the default, is Muon for the inner matrices and AdamW for the rest."""
    weight_decay: Weight | None = None
    """Decoupled from the gradient, as in AdamW."""
    precision: Precision | None = None
    """Of matrix products. auto takes bfloat16 where the hardware has it."""
    encoder_layers: Layers | None = None
    """In the encoder over words."""
    recall: bool | None = None
    """Make the context's words likelier in the reply, through the shared word vectors."""
    micro_batches: Count = 1
    """Work out each update in this many parts. The gradient is the same, and needs less memory."""
    lora_rank: LoraRank | None = None
    """With --init hf:NAME: the rank of the adapter, 32 by default; 0 tunes every weight."""
    lora_layers: Count | None = None
    """And how many of the top layers it adapts; a third of them by default."""
    role: str | None = None
    """Learn only the turns of the speaker who has this name in the corpus."""

    def idle(
        self, built_in: bool = True, labelled: bool = True, published: bool = True, **facts: bool
    ) -> dict[str, str]:
        shape = [field.name for field in fields(Architecture) if field.name not in ANY_POLICY]
        return (
            needing("--policy ncm", labelled, "label_embedding")
            | needing("--steps to be left out", not self.steps, "epochs", "max_steps")
            | needing("a recurrent policy", self.policy != "transformer", *RECURRENT_ONLY)
            | needing("a built-in policy", built_in, *shape)
            | needing("a --lora-rank above 0", self.lora_rank != 0, "lora_layers")
            | needing("--init hf:NAME", published, "lora_rank", "lora_layers")
        )

    def resolve(self, size: str, labelled: bool, **defaults: Any) -> tuple[Architecture, Schedule]:
        policy = self.policy or ("ncm" if labelled else "hred")
        values: dict[str, Any] = SIZES[size] | defaults | {"policy": policy}
        if policy == "seq2seq":
            values |= {"context_turns": 2, **(PAPER_SEQ2SEQ if size == "paper" else {})}
        if policy == "transformer":
            values = {key: value for key, value in values.items() if key not in RECURRENT_ONLY}
            values |= {"context_turns": MOST_CONTEXT_TURNS} | TRANSFORMERS[size]
        if self.epochs:
            values.pop("max_steps", None)
        if self.layers:
            values.pop("encoder_layers", None)
        values |= {key: value for key, value in vars(self).items() if value is not None}

        def pick(kind: Any) -> Any:
            return kind.of({field.name: values[field.name] for field in fields(kind) if field.name in values})

        return pick(Architecture), pick(Schedule)
