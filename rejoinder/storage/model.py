"""A model directory: JSON and safetensors, which hold all that is needed to talk, and never any code."""

import hashlib
import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from rejoinder.agents.decoding import choose_labels, generate, precision_for
from rejoinder.agents.partners import label_index
from rejoinder.agents.policy import Policy
from rejoinder.agents.pretrained.hub import current_revision, locate
from rejoinder.agents.pretrained.policy import PretrainedPolicy
from rejoinder.agents.recurrent.policy import RecurrentPolicy
from rejoinder.agents.transformer.policy import TransformerPolicy
from rejoinder.corpora.context import ABSENT, Context
from rejoinder.corpora.vocabulary import Vocabulary, WordVocabulary
from rejoinder.errors import RejoinderError
from rejoinder.runtime.arguments import checks_arguments, listed
from rejoinder.runtime.devices import choose_device, mixed_precision
from rejoinder.runtime.files import checksum, json_bytes, read_json, write_together
from rejoinder.runtime.migrations import current_name
from rejoinder.runtime.outputs import CARD, JOB
from rejoinder.runtime.seeds import seed_for
from rejoinder.runtime.tensors import load_tensors, tensor_bytes
from rejoinder.settings.base import Seeded, Settings
from rejoinder.settings.corpus import CorpusSettings
from rejoinder.settings.decoding import SAMPLE, Decoding
from rejoinder.settings.model import MOST_CONTEXT_TURNS, Adaptation, Architecture, MaxTokens
from rejoinder.settings.pretrain import Size

FORMAT = 4
"""4 added the transformer, `role` and `games`. 3 added TRAINED, `base`, `max_tokens` and users' own policies,
and renamed some weights. 2 added `encoder_layers` and `recall` to the architecture. The defaults describe a
model from before."""
VOCABULARY, WEIGHTS, SUPERVISED = "vocabulary.json", "weights.safetensors", "supervised.safetensors"
TRAINED = "trained-on.safetensors"
"""By the fingerprint of each corpus that the model was trained on, the `Examples.pairs` of its replies."""
FILES = (VOCABULARY, WEIGHTS, SUPERVISED, TRAINED, CARD)

PolicyClass = Callable[[WordVocabulary, tuple[str, ...]], Policy]
"""Makes an untrained policy from the corpus's words and labels."""


@dataclass(frozen=True)
class Origin(Settings):
    """The corpus that a model was last trained on."""

    name: str
    fingerprint: str
    reading: CorpusSettings
    median_words: int


NO_CORPUS = Origin("", "", CorpusSettings(), median_words=10)


@dataclass(frozen=True)
class Card(Settings):
    """The contents of model.json."""

    architecture: Architecture | None
    """None for a user's own policy, and for one that has a `base`."""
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
    max_tokens: MaxTokens | None = None
    """The cap on a reply, where it is not the policy's own."""
    base: Adaptation | None = None
    """The pretrained model that the weights adapt. Only its name and revision are stored."""
    role: str | None = None
    """The one speaker of its corpus whose side it has learnt."""
    games: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """If it was tuned on a task: the same few games before and after, which a report could not play."""
    files: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each of the other files."""
    versions: dict[str, str] = field(default_factory=dict)
    format: int = FORMAT


@dataclass(frozen=True)
class Model:
    directory: Path
    card: Card
    policy: Policy
    words: WordVocabulary
    """The ids that its rewards and helper models read. For a built-in policy they are its `vocabulary`."""
    policy_class: PolicyClass | None = None

    @property
    def vocabulary(self) -> Vocabulary:
        return self.policy.vocabulary

    @property
    def labels(self) -> tuple[str, ...]:
        return self.policy.labels

    @property
    def is_published(self) -> bool:
        """Whether it is hf:NAME, which has no folder of ours."""
        return not self.card.files and self.card.base is not None

    @property
    def is_tuned(self) -> bool:
        return SUPERVISED in self.card.files

    def fingerprint(self) -> str:
        """Of the weights as they are now: a program may have changed them since they were loaded."""
        path, weights = self.directory / WEIGHTS, self.policy.state_dict()
        if checksum(path) == self.card.files.get(WEIGHTS, ""):
            stored = _stored_weights(self.policy, path)
            if all(name in stored and torch.equal(stored[name], weights[name].cpu()) for name in weights):
                return self.card.files[WEIGHTS]
        return hashlib.sha256(tensor_bytes(weights)).hexdigest()

    def supervised(self) -> Policy:
        """A fresh copy of the policy as it was before any reinforcement learning."""
        policy = self.policy.frozen()
        if self.is_tuned:
            load_weights(policy, verified(self.directory, self.card, SUPERVISED))
        return policy

    @cached_property
    def _backward(self) -> Policy:
        from rejoinder.storage.helpers import backward_model  # these two import this module
        from rejoinder.storage.provenance import ModelCorpus

        return backward_model(ModelCorpus(self))

    def context(self, histories: Sequence[Sequence[str]], acts: Sequence[str | None] = ()) -> Context:
        """From each row's turns, oldest first, and the label asked of its reply, if any."""
        recent = [listed(history)[-2 * MOST_CONTEXT_TURNS :] for history in histories]
        if len(acts) not in (0, 1, len(recent)):
            raise RejoinderError(
                f"There are {len(acts)} acts for {len(recent)} histories; give one for each."
            )
        labels = [ABSENT if act is None else label_index(act, self.labels) for act in acts]
        context = Context.of(recent, self.vocabulary, self.policy.device)
        return context.asking(torch.tensor(labels) if labels else ABSENT)

    @checks_arguments
    def replies(
        self,
        histories: Sequence[Sequence[str]],
        acts: str | Sequence[str | None] = (),
        decoding: Decoding = SAMPLE,
        seed: int | np.random.Generator | None = None,
        backward: Policy | None = None,
    ) -> list[tuple[str, str | None]]:
        """A reply to each history, with its label. Where none is asked for, the model picks one that suits:
        at random when sampling, and otherwise the likeliest."""
        decoding, seed = decoding.changed(), Seeded.of({"seed": seed}).seed if isinstance(seed, int) else seed
        if not (histories := listed(histories)):
            return []
        backward = backward or (self._backward if decoding.rerank else None)
        random, context = np.random.default_rng(seed), self.context(histories, listed(acts))
        noise = torch.from_numpy(random.random(len(context)).astype(np.float32)).to(context.device)
        with mixed_precision(context.device, precision_for(self.policy, decoding, len(context))):
            context = choose_labels(self.policy, context, noise if decoding.decode == "sample" else None)
            texts = self.vocabulary.texts(generate(self.policy, context, decoding, random, backward))
        labels = [self.labels[label] if label != ABSENT else None for label in context.label.tolist()]
        return list(zip(texts, labels, strict=True))

    @checks_arguments
    def reply(
        self,
        history: str | Sequence[str],
        act: str | None = None,
        decoding: Decoding = SAMPLE,
        seed: int | None = None,
    ) -> str:
        return self.replies([history], [act], decoding, seed)[0][0]


ModelSource = Model | str | Path


def save_model(model: Model, trained: Mapping[str, np.ndarray], supervised: Policy | None = None) -> None:
    """The card goes last, and vouches for the other files."""
    contents = {
        VOCABULARY: json_bytes(model.words.words),
        WEIGHTS: tensor_bytes(model.policy.state_dict()),
        TRAINED: tensor_bytes({corpus: torch.tensor(pairs) for corpus, pairs in trained.items()}),
    }
    if supervised is not None:
        contents[SUPERVISED] = tensor_bytes(supervised.state_dict())
    versions = {
        "rejoinder": version("rejoinder"),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }
    files = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    contents[CARD] = json_bytes(asdict(model.card) | {"files": files, "versions": versions, "format": FORMAT})
    write_together({model.directory / name: content for name, content in contents.items()})


@checks_arguments
def load_model(
    directory: str | Path, device: str | torch.device = "auto", *, policy: PolicyClass | None = None
) -> Model:
    """Opens hf:NAME, or a directory that `pretrain`, `train` or `run` wrote. That holds no code, so one that
    was made with a policy of your own needs that class as `policy`."""
    if name := hf_name(directory):
        return _published(name, choose_device(str(device)))
    directory = Path(directory).expanduser()
    card = read_card(directory)
    if not (build := policy or policy_class(card.base or card.architecture)):
        raise RejoinderError(
            f"{directory} holds the weights of a user's own policy, and no code. Open it in Python, with "
            "rejoinder.load_model(directory, policy=TheClass)."
        )
    words = WordVocabulary(read_json(verified(directory, card, VOCABULARY)))
    with torch.random.fork_rng([]):
        network = build(words, card.labels)
    network.max_tokens = card.max_tokens or network.max_tokens
    load_weights(network, verified(directory, card, WEIGHTS))
    return Model(directory, card, network.to(choose_device(str(device))), words, policy)


def hf_name(source: object) -> str | None:
    """The NAME of hf:NAME."""
    return (
        str(source)[3:] or " " if isinstance(source, str | Path) and str(source).startswith("hf:") else None
    )


def policy_class(shape: Architecture | Adaptation | None) -> PolicyClass | None:
    if isinstance(shape, Adaptation):
        return lambda _, labels: PretrainedPolicy(shape, labels)
    if shape is None:
        return None
    return partial(TransformerPolicy if shape.policy == "transformer" else RecurrentPolicy, shape)


def _published(name: str, device: torch.device) -> Model:
    """With a new adapter, which changes nothing until it is trained."""
    base = Adaptation(locate(name), current_revision(name))
    with torch.random.fork_rng([]):
        torch.manual_seed(seed_for(base.revision))
        policy = PretrainedPolicy(base).to(device).eval()
    card = Card(
        None, "small", NO_CORPUS, None, (), {"command": "download", "seed": 0, "settings": {}}, base=base
    )
    return Model(Path(f"hf:{name}"), card, policy, WordVocabulary(()))


def open_model(model: ModelSource, device: str | torch.device = "auto") -> Model:
    return model if isinstance(model, Model) else load_model(model, device)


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


def _stored_weights(network: nn.Module, path: Path) -> dict[str, torch.Tensor]:
    own = network.state_dict()
    return {
        name if name in own else current_name(name): value for name, value in load_tensors(path)[0].items()
    }


def load_weights(network: nn.Module, path: Path) -> None:
    try:
        network.load_state_dict(_stored_weights(network, path))
    except RuntimeError as error:
        raise RejoinderError(f"{path} does not fit the network described beside it: {error}") from None
    network.eval()


def verified(directory: Path, card: Card, name: str) -> Path:
    if not (path := directory / name).is_file():
        raise RejoinderError(f"{path} is missing.")
    if checksum(path) != card.files.get(name):
        raise RejoinderError(f"{path} is damaged or truncated: it is not the file that {CARD} describes.")
    return path
