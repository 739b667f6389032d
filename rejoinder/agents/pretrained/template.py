"""From messages to the ids of a model's own chat template. Whatever a message says stays text."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from jinja2 import TemplateError

from rejoinder.errors import RejoinderError

Message = tuple[str, str]
"""A role, which is system, user or assistant, and a text."""

SCRIPT = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ {'user': 'A: ', 'assistant': 'B: '}.get(message['role'], '') }}"
    "{{ message['content'].replace('\\n', ' ') + '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}B:{% endif %}"
)
"""For a model without a template: the script of a play, one turn a line."""

_BREAK = "\ue000"
"""Stands inside any special token that a message spells, until the message is tokenised."""


class Template:
    def __init__(self, tokeniser: Any) -> None:
        self.tokeniser = tokeniser
        self.source: str = tokeniser.get_chat_template() if tokeniser.chat_template else SCRIPT
        self.special = {str(t): index for index, t in tokeniser.added_tokens_decoder.items() if t.special}
        spellings = "|".join(map(re.escape, sorted(self.special, key=len, reverse=True)))
        self._special = re.compile(f"({spellings or '(?!)'})")
        asked = self._render([("user", "Hello")], True)
        before, _, after = self._render([("user", "Hello"), ("assistant", _BREAK)], False).rpartition(_BREAK)
        self.lead = " " * (before.endswith(" ") and not asked.endswith(" "))
        """What stands between the prompt and a reply's first word."""
        closing = self._special.match(after.lstrip())
        self.stop: int = self.special[closing[0]] if closing else self.encode(after or "\n")[-1]
        """The token that ends a turn."""

    def encode(self, text: str) -> list[int]:
        return self.tokeniser.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def label(self, name: str) -> str:
        """How a reply that should have this label begins."""
        return f"{self.lead}({name})" + "\n" * (not self.lead)

    def prompt(self, messages: Sequence[Message], start: str = "") -> list[int]:
        """Up to the assistant's next reply, and its `start`."""
        text = self._render([(role, self._broken(text)) for role, text in messages], True) + self._broken(
            start
        )
        if _BREAK not in text:
            return self.tokeniser.encode(text, add_special_tokens=False, verbose=False)
        # Splitting leaves the template's own special tokens at the odd places.
        pieces = enumerate(self._special.split(text))
        ids = (
            [self.special[piece]] if place % 2 else self.encode(piece.replace(_BREAK, ""))
            for place, piece in pieces
        )
        return [index for part in ids for index in part]

    def _broken(self, text: str) -> str:
        return self._special.sub(lambda found: _BREAK.join(found[0]), text)

    def _render(self, messages: Sequence[Message], asking: bool) -> str:
        for attempt in _ever_plainer(messages):
            with suppress(TemplateError, IndexError):
                listed = [{"role": role, "content": text} for role, text in attempt]
                return self.tokeniser.apply_chat_template(
                    listed, chat_template=self.source, add_generation_prompt=asking, tokenize=False
                )
        raise RejoinderError(f"The chat template of {self.tokeniser.name_or_path} refuses a plain dialogue.")


def _ever_plainer(messages: Sequence[Message]) -> Iterator[list[Message]]:
    """Some templates want the roles to alternate, the user to speak first and last, and no system message."""
    yield list(messages) or [("user", "")]
    system, turns = [m for m in messages if m[0] == "system"], [m for m in messages if m[0] != "system"]
    for first, rest in ((system, turns), ([], [("user", text) for _, text in system] + turns)):
        runs = groupby([("user", ""), *rest, ("user", "")], key=lambda message: message[0])
        yield first + [(role, "\n".join(filter(None, (text for _, text in run)))) for role, run in runs]
