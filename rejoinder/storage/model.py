"""A model directory: JSON and safetensors, which hold all that is needed to talk, and never any code."""

import hashlib
import platform
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from rejoinder.agents.decoding import choose_labels, generate
from rejoinder.agents.partners import label_index
from rejoinder.agents.policy import Policy
from rejoinder.agents.recurrent.policy import RecurrentPolicy
from rejoinder.corpora.context import ABSENT, Context
from rejoinder.corpora.vocabulary import Vocabulary
from rejoinder.errors import RejoinderError
from rejoinder.runtime.devices import choose_device, mixed_precision, precision_for
from rejoinder.runtime.files import checksum, json_bytes, read_json, write_together
from rejoinder.runtime.migrations import current_name
from rejoinder.runtime.tensors import load_tensors, tensor_bytes
from rejoinder.runtime.workspace import JOB
from rejoinder.settings.base import Settings
from rejoinder.settings.corpus import CorpusSettings
from rejoinder.settings.decoding import SAMPLE, Decoding
from rejoinder.settings.model import MOST_CONTEXT_TURNS, Architecture
from rejoinder.settings.pretrain import Size

FORMAT = 2
"""2 added `encoder_layers` and `recall` to the architecture. Their defaults describe a model of format 1."""
CARD, VOCABULARY, WEIGHTS, SUPERVISED = (
    "model.json",
    "vocabulary.json",
    "weights.safetensors",
    "supervised.safetensors",
)


@dataclass(frozen=True)
class Origin(Settings):
    """The corpus that a model was last trained on."""

    name: str
    fingerprint: str
    reading: CorpusSettings
    median_words: int


@dataclass(frozen=True)
class Card(Settings):
    """The contents of model.json."""

    architecture: Architecture
    size: Size
    corpus: Origin
    label_set: str | None
    labels: tuple[str, ...]
    job: dict[str, Any]
    """Everything that decided the last training stage: its settings, seed and inputs."""
    earlier_jobs: tuple[dict[str, Any], ...] = ()
    steps_kept: int = 0
    """The update whose weights these are."""
    collapse: str | None = None
    """The diagnosis, if training collapsed."""
    files: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each of the other files."""
    versions: dict[str, str] = field(default_factory=dict)
    format: int = FORMAT


@dataclass(frozen=True)
class Model:
    directory: Path
    card: Card
    policy: RecurrentPolicy

    @property
    def vocabulary(self) -> Vocabulary:
        return self.policy.vocabulary

    @property
    def labels(self) -> tuple[str, ...]:
        return self.policy.labels

    @property
    def supervised_file(self) -> str:
        """Holds the weights as they were before any reinforcement learning."""
        return SUPERVISED if SUPERVISED in self.card.files else WEIGHTS

    def supervised(self) -> RecurrentPolicy:
        """A fresh copy of the policy as it was before any reinforcement learning."""
        return _policy(self.directory, self.card, self.vocabulary, self.supervised_file).to(
            self.policy.device
        )

    def context(self, histories: Sequence[Sequence[str]], acts: Sequence[str | None] = ()) -> Context:
        """From each row's turns, oldest first, and the label asked of its reply, if any."""
        recent = [history[-2 * MOST_CONTEXT_TURNS :] for history in histories]
        context = Context.of(recent, self.vocabulary, self.policy.device)
        labels = [ABSENT if act is None else label_index(act, self.labels) for act in acts]
        return context.asking(torch.tensor(labels) if labels else ABSENT)

    def replies(
        self,
        histories: Sequence[Sequence[str]],
        acts: Sequence[str | None] = (),
        decoding: Decoding = SAMPLE,
        seed: int | np.random.Generator | None = None,
        backward: Policy | None = None,
    ) -> list[tuple[str, str | None]]:
        """A reply to each history, with its label. Where none is asked for, the model picks one that suits:
        at random when sampling, and otherwise the likeliest."""
        if not histories:
            return []
        random, context = np.random.default_rng(seed), self.context(histories, acts)
        noise = torch.from_numpy(random.random(len(context))).to(context.device)
        with mixed_precision(context.device, precision_for(len(context))):
            context = choose_labels(self.policy, context, noise if decoding.decode == "sample" else None)
            texts = self.vocabulary.texts(generate(self.policy, context, decoding, random, backward))
        labels = [self.labels[label] if label != ABSENT else None for label in context.label.tolist()]
        return list(zip(texts, labels, strict=True))

    def reply(
        self,
        history: str | Sequence[str],
        act: str | None = None,
        decoding: Decoding = SAMPLE,
        seed: int | None = None,
    ) -> str:
        return self.replies([[history] if isinstance(history, str) else history], [act], decoding, seed)[0][0]


def save_model(directory: Path, card: Card, policy: Policy, supervised: Policy | None = None) -> None:
    """The card goes last, and vouches for the other files."""
    contents = {VOCABULARY: json_bytes(policy.vocabulary.words), WEIGHTS: tensor_bytes(policy.state_dict())}
    if supervised is not None:
        contents[SUPERVISED] = tensor_bytes(supervised.state_dict())
    versions = {
        "rejoinder": version("rejoinder"),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }
    files = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    contents[CARD] = json_bytes(asdict(card) | {"files": files, "versions": versions, "format": FORMAT})
    write_together({directory / name: content for name, content in contents.items()})


def load_model(directory: str | Path, device: str | torch.device = "auto") -> Model:
    """Opens a directory that `pretrain`, `train` or `run` wrote."""
    directory = Path(directory).expanduser()
    card = read_card(directory)
    _verify(directory, card, VOCABULARY)
    policy = _policy(directory, card, Vocabulary(read_json(directory / VOCABULARY)), WEIGHTS)
    return Model(directory, card, policy.to(choose_device(str(device))))


def read_card(directory: Path) -> Card:
    path = directory / CARD
    if not path.exists():
        if (directory / JOB).exists():
            raise RejoinderError(
                f"{directory} is still in training. If it was interrupted, repeat that command."
            )
        inside = ", ".join(str(card.parent) for card in sorted(directory.glob(f"*/{CARD}"))[:6])
        what = f"it has no {CARD}" if directory.is_dir() else "there is no such folder"
        raise RejoinderError(
            f"{directory} is not a model: {what}." + (f" Try one of: {inside}." if inside else "")
        )
    values = read_json(path)
    if not isinstance(values, dict) or not isinstance(values.get("format"), int):
        raise RejoinderError(f"{path} is damaged: it has no format version.")
    if values["format"] > FORMAT:
        raise RejoinderError(
            f"{path} has format version {values['format']}, and this rejoinder reads up to {FORMAT}. "
            "Upgrade rejoinder."
        )
    try:
        return Card.of(values)
    except RejoinderError as error:
        raise RejoinderError(f"{path} is damaged. {error}") from None


def load_weights(network: nn.Module, path: Path) -> None:
    try:
        network.load_state_dict({current_name(name): value for name, value in load_tensors(path)[0].items()})
    except RuntimeError as error:
        raise RejoinderError(f"{path} does not fit the network described beside it: {error}") from None
    network.eval()


def _policy(directory: Path, card: Card, vocabulary: Vocabulary, file: str) -> RecurrentPolicy:
    _verify(directory, card, file)
    with torch.random.fork_rng([]):
        policy = RecurrentPolicy(card.architecture, vocabulary, card.labels)
    load_weights(policy, directory / file)
    return policy


def _verify(directory: Path, card: Card, name: str) -> None:
    if not (directory / name).is_file():
        raise RejoinderError(f"{directory / name} is missing.")
    if checksum(directory / name) != card.files.get(name):
        raise RejoinderError(
            f"{directory / name} is damaged or truncated: it is not the file that {CARD} describes."
        )
