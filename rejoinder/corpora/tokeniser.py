"""One word-level tokeniser for corpora and for what users type, and its readable inverse.

Text is cut at whitespace and each chunk is scanned alone, so that common chunks can be remembered.
Contractions that a corpus spaced out (`I ’ m`, `he 'll`, `do n't`) are then put back together.
Angle brackets are always tokens of their own, so no text can spell a special token.
"""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain

import regex

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}ーｰ]"
_START = rf"[[\p{{L}}\p{{N}}]--{_UNSPACED}]"
_INSIDE = rf"[{_START}\p{{M}}\u200c\u200d]"
_RUN = rf"{_START}{_INSIDE}*+"
_WORD = rf"{_RUN}(?:(?:['_\-]|(?<=\d)[.,:/](?=\d)){_RUN})*+"
_URL = rf"(?:https?://|www\.)[{_INSIDE}\-._~:/?#@!$&*+,;=%]*[{_START}/]"
# Bounded repeats keep a long run of dots and letters from costing quadratic time.
_HOST = r"(?:[a-z0-9][a-z0-9\-]{0,62}\.){1,5}"
_EMAIL = rf"[a-z0-9][a-z0-9._+\-]{{0,63}}@{_HOST}[a-z]{{2,24}}(?!{_INSIDE})"
_DOMAIN = rf"{_HOST}(?:com|org|net|edu|gov)(?!{_INSIDE})"
_TOKEN = regex.compile(rf"{_URL}|{_EMAIL}|{_DOMAIN}|{_WORD}|\.\.\.|--|[<>]|\X", regex.V1)
_PLAIN_WORD = regex.compile(_WORD, regex.V1)
_IS_WORD = regex.compile(r"[\p{L}\p{N}\p{So}]")
_IS_UNSPACED = regex.compile(rf"{_UNSPACED}|[\u3001-\u303f\uff01-\uff0f\uff1a-\uff1f]", regex.V1)
_NEEDLESS_SPACE = regex.compile(rf"(?<={_UNSPACED}) (?={_UNSPACED})", regex.V1)
_LONGEST_GAP = 1000
"""How far past one word the next is looked for, so that a text is searched in linear time."""

_SPELLINGS: dict[int, str | None] = {
    **dict.fromkeys([*range(0x20), *range(0x7F, 0xA0), 0x200B], " "),
    **dict.fromkeys([0xAD, 0x200E, 0x200F, 0x2060, 0xFEFF, *range(0x202A, 0x202F), *range(0x2066, 0x206A)]),
    **dict.fromkeys(range(0xD800, 0xE000), "\ufffd"),
    **dict.fromkeys(map(ord, "’‘`´′ʼ\u1fef\u1ffd"), "'"),
    **dict.fromkeys(map(ord, "“”„"), '"'),
    **dict.fromkeys(map(ord, "\u2010\u2011"), "-"),
    ord("…"): "...",
}
_DOTS = re.compile(r"\.{2,}")
_DASHES = re.compile(r"-{3,}")
_EMOTICONS = frozenset([":)", ":(", ";)", ":-)", ":-(", ";-)", ":d", ":p", ":/", "<3"])
_CLITICS = frozenset(["s", "d", "ll", "re", "ve"])
_ELISIONS = frozenset([("i", "m"), ("o", "clock"), ("ma", "am"), ("c", "mon"), ("y", "all")])

_CAPITALISED = frozenset(["i", "mr", "mrs", "ms", "dr"])
_SENTENCE_ENDS = frozenset(".?!")
_CLOSERS = frozenset([*".,?!;:%)]}", "..."])
_OPENERS = frozenset("([{$£€¥#@¿¡")


def tokenise(text: str) -> list[str]:
    """Lower-cased words and punctuation marks.

    >>> tokenise("I ’ m right.But don't go!")
    ["i'm", 'right', '.', 'but', "don't", 'go', '!']
    """
    tokens = list(chain.from_iterable(map(_SCANNED.__getitem__, _normalised(text.lower()).split())))
    return _join_contractions(tokens) if "'" in tokens or "n't" in tokens else tokens


def without_punctuation(text: str) -> str:
    """The words of a text, in their own letter case.

    >>> without_punctuation("Well, I ’ m in Oslo!")
    "Well I'm in Oslo"
    """
    letters = "".join(_normalised(text).split())
    lowered = letters.replace("İ", "I").lower()  # The one letter that lower-cases to two.
    words, position = [], 0
    for word in filter(is_word, tokenise(text)):
        start = lowered.find(word, position, position + len(word) + _LONGEST_GAP)
        if start >= 0 and (written := letters[start : start + len(word)]).lower() == word:
            word, position = written, start + len(word)
        words.append(word)
    return _NEEDLESS_SPACE.sub("", " ".join(words))


def may_contract(before: str, after: str) -> bool:
    """Whether two tokens could become one if their texts were joined by a space."""
    return before == "'" or after in ("'", "n't")


@lru_cache(maxsize=1 << 17)
def is_word(token: str) -> bool:
    """False for punctuation; true for words, numbers, addresses and emoji."""
    return token not in _EMOTICONS and _IS_WORD.search(token) is not None


def detokenise(tokens: Iterable[str]) -> str:
    """Text for people to read.

    >>> detokenise(["yes", ",", "i'm", "here", ".", "and", "you", "?"])
    "Yes, I'm here. And you?"
    """
    words = list(tokens)
    pieces: list[str] = []
    open_quotes: set[str] = set()
    glued = sentence_start = True
    for index, token in enumerate(words):
        previous = words[index - 1] if index else ""
        closes, opens = token in _CLOSERS, token in _OPENERS
        if token in ("'", '"'):
            # A lone apostrophe marks a possessive ("parents' house") rather than a quotation.
            opens = token not in open_quotes and (token in words[index + 1 :] or not previous.endswith("s"))
            closes = not opens
            (open_quotes.add if opens else open_quotes.discard)(token)
        initials = _continues_initials(words, index)
        unspaced = _IS_UNSPACED.match(token) and _IS_UNSPACED.match(previous)
        dots = token.startswith(".") and previous.endswith(".")
        if dots or not (glued or closes or initials or unspaced):
            pieces.append(" ")
        capital = (sentence_start and not initials) or token in _CAPITALISED or token.startswith("i'")
        pieces.append(_capitalised(token) if capital else token)
        if token in _SENTENCE_ENDS:
            sentence_start = token != "." or not _continues_initials(words, index - 1)
        elif is_word(token):
            sentence_start = False
        glued = opens
    return "".join(pieces)


def _normalised(text: str) -> str:
    if text.isascii() and text.isprintable() and "`" not in text:
        return text
    return unicodedata.normalize("NFC", text.translate(_SPELLINGS))


class _Scanned(dict[str, tuple[str, ...]]):
    """The tokens of chunks seen lately. A look-up takes half the time of `lru_cache`."""

    def __missing__(self, chunk: str) -> tuple[str, ...]:
        if len(self) >= 1 << 17:
            self.clear()
        tokens = self[chunk] = _scan(chunk)
        return tokens


_SCANNED = _Scanned()


def _scan(chunk: str) -> tuple[str, ...]:
    if (chunk.isascii() and chunk.isalnum()) or chunk in _EMOTICONS:
        return (chunk,)
    if chunk.isascii() and chunk[-1] in ".,?!" and chunk[:-1].isalnum():
        return chunk[:-1], chunk[-1]
    if "://" in chunk:
        # A full address keeps its runs of dots and dashes as they are.
        found = _TOKEN.findall(chunk)
        return tuple(piece for token in found for piece in ([token] if "://" in token else _scan(token)))
    return tuple(_TOKEN.findall(_DASHES.sub("--", _DOTS.sub("...", chunk))))


def _join_contractions(tokens: list[str]) -> list[str]:
    joined: list[str] = []
    for token in tokens:
        if len(joined) > 1 and joined[-1] == "'" and _contracts(joined[-2], token):
            token = f"{joined[-2]}'{token}"
            del joined[-2:]
        if token == "n't" and joined and _PLAIN_WORD.fullmatch(joined[-1]):
            token = joined.pop() + token
        joined.append(token)
    return joined


def _contracts(stem: str, ending: str) -> bool:
    fits = ending in _CLITICS or (ending == "t" and stem.endswith("n")) or (stem, ending) in _ELISIONS
    return fits and _PLAIN_WORD.fullmatch(stem) is not None


def _capitalised(token: str) -> str:
    """Addresses stay as they are, and so do letters such as "ß" that would not come back."""
    capital = token.capitalize()
    return capital if capital.lower() == token and _PLAIN_WORD.fullmatch(token) else token


def _continues_initials(tokens: list[str], index: int) -> bool:
    """Whether this is a later letter of an abbreviation such as "p . m ."."""
    if index < 2 or tokens[index - 1] != "." or tokens[index + 1 : index + 2] != ["."]:
        return False
    return all(len(token) == 1 and token.isalpha() for token in (tokens[index - 2], tokens[index]))
