"""A Hugging Face tokeniser as a vocabulary."""

from typing import Any

import torch

from rejoinder.agents.pretrained.template import SCRIPT, Template
from rejoinder.corpora.utterances import END
from rejoinder.corpora.vocabulary import Vocabulary

OFFSET = END + 1
"""Our id of a token is the model's own plus this. Every token that ends a turn is END."""


class Subwords(Vocabulary):
    def __init__(self, tokeniser: Any, network: Any) -> None:
        self.template, self.size = Template(tokeniser), network.get_output_embeddings().weight.shape[0]
        ends = getattr(network.generation_config, "eos_token_id", None)
        stops = [self.template.stop, tokeniser.eos_token_id, *(ends if isinstance(ends, list) else [ends])]
        if self.template.source == SCRIPT:
            tokens = tokeniser.batch_decode([[index] for index in range(len(tokeniser))])
            stops += [index for index, text in enumerate(tokens) if "\n" in text and text.isspace()]
        self.stops: list[int] = [
            index for index in dict.fromkeys(stops) if index is not None and index < self.size
        ]
        """The model's ids that end a turn, the template's own first."""
        unsayable = {*self.template.special.values(), *range(len(tokeniser), self.size)}
        self.banned = sorted(index for index in unsayable - set(self.stops) if index < self.size)
        self.ours = (torch.arange(self.size) + OFFSET).index_fill(0, torch.tensor(self.stops), END)
        self.theirs = torch.cat([torch.full((OFFSET,), self.stops[0]), torch.arange(self.size)])

    def __len__(self) -> int:
        return OFFSET + self.size

    def ids_of(self, text: str) -> list[int]:
        text = text.replace("\n", " ") if self.template.source == SCRIPT else text
        return [index + OFFSET for index in self.template.encode(self.template.lead + text if text else "")]

    def text_of(self, ids: list[int]) -> str:
        own = [index - OFFSET for index in ids if index >= OFFSET]
        return self.template.tokeniser.decode(own, clean_up_tokenization_spaces=False).strip()
