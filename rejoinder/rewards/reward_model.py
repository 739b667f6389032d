"""A Hugging Face classifier or reward model, named as hf:NAME."""

import re
from dataclasses import dataclass
from functools import partial
from itertools import count
from math import inf
from typing import Literal

import torch
from torch import Tensor

from rejoinder.agents.partners import label_index, user_first
from rejoinder.agents.pretrained.hub import CLASSIFIER, current_revision, load_pretrained
from rejoinder.errors import RejoinderError
from rejoinder.rewards.base import Resources
from rejoinder.rewards.reading import Encoded, Exchange, ExchangeReward, fitted, in_batches, padded, window_of
from rejoinder.settings.base import Count

MARK = "\U0010fffd"
"""A private-use character, which holds the place of a spelled special token while a template is filled."""


@dataclass
class RewardModel(ExchangeReward):
    """A Hugging Face classifier's probability of `label`, or a reward model's one output. With context=chat
    it reads the last `turns` and the reply through its chat template, with pair as two texts, and with none
    the reply alone; auto takes chat if it has a template, else pair if it has one output. It scores at most
    `batch` replies at once."""

    model: str
    label: str | int | None = None
    context: Literal["auto", "chat", "pair", "none"] = "auto"
    turns: Count = 6
    batch: Count = 32

    range = "0 to 1 with a label, else unbounded"

    def __post_init__(self) -> None:
        self.source = current_revision(self.model)

    @property
    def bounds(self) -> tuple[float, float]:
        return (-inf, inf) if self.label is None else (0.0, 1.0)

    def prepare(self, resources: Resources) -> None:
        super().prepare(resources)
        self.network, self.tokeniser, *_ = load_pretrained(self.model, CLASSIFIER, self.source)
        self.window, config = window_of(self.network, self.tokeniser), self.network.config
        self.pad = config.get_text_config().pad_token_id
        labels = [str(config.id2label[index]) for index in range(config.num_labels)]
        self.output, self.exclusive = self._output(labels), len(labels) > 1
        self.exclusive &= config.problem_type != "multi_label_classification"
        wanted = "chat" if self.tokeniser.chat_template else "pair" if len(labels) == 1 else "none"
        self.form = wanted if self.context == "auto" else self.context
        if self.form == "chat" and not self.tokeniser.chat_template:
            raise RejoinderError(
                f"hf:{self.model} has no chat template. Choose context=pair or context=none."
            )
        special = [str(token) for token in self.tokeniser.added_tokens_decoder.values() if token.special]
        self.spelled = re.compile("|".join(map(re.escape, [MARK, *special])))

    def _output(self, labels: list[str]) -> int:
        if self.label is None and len(labels) > 1:
            raise RejoinderError(
                f"Say which label to pay for, as in 'hf:{self.model}(label={labels[-1]})'. "
                f"It has: {', '.join(labels)}."
            )
        if isinstance(self.label, int) and str(self.label) not in labels and 0 <= self.label < len(labels):
            return self.label
        try:
            return 0 if self.label is None else label_index(str(self.label), labels)
        except RejoinderError as error:
            raise RejoinderError(f"hf:{self.model}: {error}") from None

    def scores(self, exchanges: list[Exchange], device: torch.device) -> list[float]:
        self.network.to(device)
        rows = [fitted(exchange, self._encode, self.window, f"hf:{self.model}") for exchange in exchanges]
        return in_batches(rows, self.batch, partial(self._score, device))

    def _encode(self, exchange: Exchange) -> Encoded:
        if self.form == "chat":
            return {"input_ids": self._chat_ids(exchange)}
        before = ["\n".join(text for _, text in exchange.chat)] if self.form == "pair" else []
        # As lists, because a lone empty reply would not count as the second of a pair.
        texts = [[text] for text in (*before, exchange.reply)]
        encoded = self.tokeniser(
            *texts, split_special_tokens=True, return_attention_mask=False, verbose=False
        )
        row = {key: values[0] for key, values in encoded.items()}
        return row if row["input_ids"] else {"input_ids": [self.tokeniser.eos_token_id or 0]}

    def _chat_ids(self, exchange: Exchange) -> list[int]:
        """What `apply_chat_template` gives, except that text which spells a special token stays text."""
        chat = [*user_first(list(exchange.chat)), ("assistant", exchange.reply)]
        spelled = [found for _, text in chat for found in self.spelled.findall(text)]
        messages = [{"role": role, "content": self.spelled.sub(MARK, text)} for role, text in chat]
        first, *rest = self.tokeniser.apply_chat_template(messages, tokenize=False).split(MARK)
        encode = partial(self.tokeniser.encode, add_special_tokens=False, verbose=False)
        ids = encode(first)
        for text, piece in zip(spelled, rest, strict=False):
            ids += encode(text, split_special_tokens=True) + encode(piece)
        return ids

    def _score(self, device: torch.device, rows: list[Encoded]) -> Tensor:
        if (pad := self.pad) is None:
            # A decoder is read at each row's last token that is not padding, so any unused id will serve.
            used = {row["input_ids"][-1] for row in rows}
            pad = self.network.config.get_text_config().pad_token_id = next(
                i for i in count() if i not in used
            )
        logits = self.network(**padded(rows, pad, device)).logits.float()
        if self.label is None:
            return logits[:, 0]
        return (logits.softmax(1) if self.exclusive else logits.sigmoid())[:, self.output]
