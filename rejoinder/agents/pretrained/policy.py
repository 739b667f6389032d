"""A causal language model from Hugging Face as a policy.

Its own weights are a LoRA adapter, or else a copy of all the model's. So the reference, the sampler and any
partner made from the same base model cost only an adapter each.
"""

import copy
from collections.abc import Sequence
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rejoinder.agents.packing import Packing
from rejoinder.agents.policy import Policy
from rejoinder.agents.pretrained.attention import Cache, last_states, use_tree_attention
from rejoinder.agents.pretrained.base import open_base, use_weights, with_lora
from rejoinder.agents.pretrained.head import Head
from rejoinder.agents.pretrained.linear import use_packed
from rejoinder.agents.pretrained.template import Message
from rejoinder.agents.stepping import State
from rejoinder.corpora.context import ABSENT, Context
from rejoinder.corpora.utterances import START, TURN_LIMIT, Utterances
from rejoinder.errors import RejoinderError
from rejoinder.runtime.devices import cached_for_weights
from rejoinder.settings.model import MOST_CONTEXT_TURNS, Adaptation

PRIOR_RATE = 30.0
"""The labels' shares learn this much faster than the adapter, whose rate is far too low for them."""
PLAIN_ROWS = 8
_serials = count(1)


class PretrainedPolicy(Policy):
    batch_rows = 128
    output: Head

    def __init__(self, shape: Adaptation, labels: Sequence[str] = ()) -> None:
        base = open_base(shape.name, shape.revision)
        super().__init__(base.vocabulary, labels)
        self.base, self.shape, self.stored_in_bfloat16 = base, shape, bool(shape.lora_rank)
        self.system: str | None = None
        """A system message for every context."""
        if shape.lora_rank:
            self.lora = self.base.lora_config(shape.lora_rank, self.adapted_layers)
            named = [
                pair
                for pair in with_lora(self.base.view(), self.lora).named_parameters()
                if "lora_" in pair[0]
            ]
        else:
            named = list(self.base.network(torch.float32).named_parameters())
        own = {
            name.replace(".", ":"): nn.Parameter(weight.detach().float().clone()) for name, weight in named
        }
        self.weights = nn.ParameterDict(own)
        self.label_prior = nn.Parameter(torch.zeros(len(self.labels))) if self.labels else None
        self.output = Head(self)
        self._networks: dict[tuple[torch.dtype, torch.device, bool], Any] = {}
        self._cache: tuple[int, Cache] | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "PretrainedPolicy":
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self) | {"_networks": {}, "_cache": None}, memo))
        return twin

    def prompted(self, system: str | None) -> "PretrainedPolicy":
        """A frozen copy that is given this system message."""
        policy = self.frozen()
        policy.system = system
        return policy

    @property
    def adapted_layers(self) -> int:
        layers = self.base.config.num_hidden_layers
        return min(layers, self.shape.lora_layers or -(-layers // 3))

    @property
    def named_weights(self) -> dict[str, nn.Parameter]:
        """By their names in transformers and PEFT."""
        return {name.replace(":", "."): weight for name, weight in self.weights.items()}

    @property
    def feature_width(self) -> int:
        return self.base.network().get_output_embeddings().weight.shape[1 if self.base.is_fast else 0]

    def network(self, only_adapted: bool = False) -> Any:
        """The base model with these weights. Under autocast it is in bfloat16, so none is rounded again."""
        lowered, fast = (
            self.shape.lora_rank and torch.is_autocast_enabled(self.device.type),
            self.base.is_fast,
        )
        if (
            key := (torch.bfloat16 if lowered else torch.float32, self.device, only_adapted)
        ) not in self._networks:
            with torch.inference_mode(False), torch.random.fork_rng([]):
                view = self.base.view(*key[:2])
                use_weights(with_lora(view, self.lora) if self.shape.lora_rank else view, self.named_weights)
                use_packed(view, self.base.packed)
                self._networks[key] = (
                    use_tree_attention(view, self.adapted_layers, only_adapted) if fast else view
                )
        return self._networks[key]

    @property
    def _below(self) -> tuple[object, ...] | None:
        """Policies for which this is equal compute the same below their adapters."""
        shared = self.shape.lora_rank and self.adapted_layers < self.base.config.num_hidden_layers
        return (self.adapted_layers, self.network().dtype, self.device) if shared else None

    def start(self, context: Context) -> State:
        """Only writes the prompts down, for `step` or `teacher_force` to read."""
        context = context.recent(self.shape.context_turns or MOST_CONTEXT_TURNS)
        texts, known, prompts = self.vocabulary.texts(context.pool), {}, []
        columns = (context.history, context.speakers, context.label, context.brief_index)
        for turns, speakers, label, index in zip(*(column.tolist() for column in columns), strict=True):
            said = tuple(
                (("assistant", "user")[who], texts[turn])
                for turn, who in zip(turns, speakers, strict=True)
                if turn != ABSENT
            )
            if (key := (said, label, "" if index == ABSENT else texts[index])) not in known:
                known[key] = torch.tensor(self._prompt(*key))
            prompts.append(known[key])
        ids = F.pad(nn.utils.rnn.pad_sequence(prompts, batch_first=True), (0, TURN_LIMIT)).to(context.device)
        length = ids.new_tensor([len(prompt) for prompt in prompts])
        return State(ids=ids, length=length, nodes=torch.zeros_like(ids), cache=torch.zeros_like(length))

    def _prompt(self, turns: Sequence[Message], label: int, brief: str) -> list[int]:
        """Past the window it loses its oldest turns, and then the start of its last."""
        template, told = self.base.vocabulary.template, "\n\n".join(filter(None, (self.system, brief)))
        system = [("system", told)] if told else []
        start = template.label(self.labels[label]) if self.labels and label != ABSENT else ""
        room = self.base.window - min(self.max_tokens, self.base.window // 2)
        turns = [(role, text[-16 * room :]) for role, text in turns]
        while len(ids := template.prompt([*system, *turns], start)) > room:
            if not turns or (len(turns) == 1 and not turns[0][1]):
                raise RejoinderError(
                    f"The brief or system prompt is over the {room} tokens that this model can read."
                )
            role, text = turns.pop(0)
            if not turns:
                turns = [(role, text[max(1, len(text) * (len(ids) - room) // len(ids)) :])]
            # The turns that must go in any case go at once, or a long history would be tokenised many times.
            excess = len(ids) - room - len(template.encode(text)) - 8
            while len(turns) > 1 and (excess := excess - len(template.encode(turns[0][1])) - 8) > 0:
                turns.pop(0)
        return ids

    def step(self, state: State, token: Tensor) -> tuple[Tensor, State]:
        with torch.inference_mode():
            rows, going = torch.arange(len(token), device=token.device), token != START
            ids, nodes, length = state["ids"].clone(), state["nodes"].clone(), state["length"] + going
            ids[rows, length - 1] = self.output.theirs[token].where(going, ids[rows, length - 1])
            if not self.base.is_fast:
                return self._read(_rows(ids, length), [1] * len(ids)), State(state, ids=ids, length=length)
            if self._cache is None or (state["cache"] != self._cache[0]).any():
                self._cache = self._current_cache()
                for row, path in enumerate(self._cache[1].fill(_rows(ids, length - 1))):
                    nodes[row, : len(path)] = torch.from_numpy(path)
            features = self._cache[1].step(ids[rows, length - 1], length - 1, nodes)
            return features, State(
                ids=ids, length=length, nodes=nodes, cache=torch.full_like(length, self._cache[0])
            )

    def sample(self, *arguments: Any, **options: Any) -> Utterances:
        """Lets go of the cache afterwards, or every model that had spoken would hold one."""
        try:
            return super().sample(*arguments, **options)
        finally:
            self._cache = None

    def _current_cache(self) -> tuple[int, Cache]:
        """It lasts from turn to turn while the weights stand still."""
        kept: list[tuple[int, Cache]] = cached_for_weights(list(self.weights.values()), self.network(), list)
        if not kept or kept[0][1].is_full:
            kept[:] = [(next(_serials), Cache(self.network(), self.base.window))]
        self.base.latest = {self._below: kept[0][1]} if self._below else {}
        return kept[0]

    def teacher_force(self, state: State, tokens: Tensor, packing: Packing) -> Tensor:
        counts = packing.lengths.tolist()
        replies = self.output.theirs[tokens[packing.by_row]].split(counts)
        prompts = _rows(state["ids"], state["length"])
        states = self._read(
            [prompt + reply[1:].tolist() for prompt, reply in zip(prompts, replies, strict=True)], counts
        )
        return states[packing.by_row.argsort()]

    def _read(self, sequences: list[list[int]], counts: list[int]) -> Tensor:
        """The features at the last `counts` tokens of each sequence: states, or on the slow way, logits."""
        if self.base.is_fast:
            known = self.base.latest.get(self._below or ())
            top = known and self.network(only_adapted=True)
            return last_states(self.network(), sequences, counts, self.base.window, known, top)
        features = []
        for first in range(0, len(sequences), PLAIN_ROWS):
            part = [torch.tensor(row, device=self.device) for row in sequences[first : first + PLAIN_ROWS]]
            # Padding comes last, where no token can see it.
            logits = self.network()(nn.utils.rnn.pad_sequence(part, batch_first=True), use_cache=False).logits
            features += [
                logits[row, len(own) - counts[first + row] : len(own)].clone() for row, own in enumerate(part)
            ]
        return torch.cat(features)

    def label_log_probs(self, state: State) -> Tensor:
        """How common each label is, whatever the context."""
        assert self.label_prior is not None
        return (PRIOR_RATE * self.label_prior).log_softmax(0).expand(len(state["length"]), -1)

    def turn_vectors(self, turns: Utterances) -> Tensor:
        """The mean features of each turn, read alone."""
        rows = _rows(self.output.theirs[F.pad(turns.tokens, (1, 0))], turns.lengths + 1)
        states = self._read(rows, counts := turns.lengths.tolist())
        return torch.stack([part.float().mean(0) for part in states.split(counts)])

    def initialise(self, counts: Any, start: nn.Module | None = None) -> None:
        """A model that is adapted again may have more labels, so their shares are learnt afresh."""
        if isinstance(start, PretrainedPolicy):
            self.weights.load_state_dict(start.weights.state_dict())


def _rows(ids: Tensor, lengths: Tensor) -> list[list[int]]:
    kept = ids[:, : int(lengths.max())].tolist()
    return [row[:length] for row, length in zip(kept, lengths.tolist(), strict=True)]
