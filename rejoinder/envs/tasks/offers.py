"""Reads plain English offers by rule, as a check on negotiators that owes nothing to any model.

It gives up on whatever is not plain, such as a refusal, an alternative or a remark about value.
"""

import re
from collections.abc import Sequence
from functools import lru_cache

from rejoinder.corpora.bargaining.scenarios import ITEMS, Share, rest_of
from rejoinder.corpora.tokeniser import is_word, tokenise

_OWNERS = {
    **dict.fromkeys(["i", "i'll", "ill", "i'd", "id", "i'm", "im", "me", "mine"], 0),
    **dict.fromkeys(["you", "you'll", "youll", "u", "yours"], 1),
}
_NUMBERS = {"a": 1, "an": 1, "one": 1, "two": 2, "both": 2, "three": 3, "four": 4} | {
    str(n): n for n in range(5)
}
_ITEM = re.compile(rf"(?:basket)?({'|'.join(ITEMS)})(s?)")
_PLAIN = re.compile(
    "the|all|of|and|rest|everything|else|other|remaining|can|could|will|would|like|want|need|take|have|get"
    "|keep|give|to|for|is|are|how|about|what|if|then|so|just|only|really|please|hi|hello|hey|ok|okay|no|sorry"
    "|deal|sure|yes|well|that|works|sounds|good|let|must|at|least"
)
"""An offer that has any word beyond these, the owners, the numbers and the items is not read."""
_REFUSAL = re.compile(r"n't\b|\b(?:no|nope|nah|not|dont|cant|cannot|sorry)\b")
_ASSENT = re.compile(
    r"\b(?:deal|ok|okay|k|yes|yeah|yep|sure|fine|good|great|works|agreed?|alright|perfect|done|thanks)\b"
)
_YES = re.compile(r"\W*(?:(?:that|sounds|it's|its|well|oh|ah)\W+(?:a )?)?" + _ASSENT.pattern)

Claim = tuple[int | None, int | None, int]
"""Whose it is to be, 0 for the speaker's; the item, or None for the rest; and how many."""


def is_selection(text: str) -> bool:
    return "selection" in text.lower() and [*filter(is_word, tokenise(text))] == ["selection"]


def names_items(text: str) -> bool:
    return bool(re.search(rf"\b(?:{_ITEM.pattern}|rest|everything|each|all)\b", text.lower()))


def refuses(text: str) -> bool:
    return bool(_REFUSAL.search(text.lower())) and not names_items(text)


def assents(text: str) -> bool:
    return bool(_ASSENT.search(text.lower())) and not names_items(text) and not refuses(text)


def qualifies(text: str, before: str, counts: Share) -> bool:
    """Whether a turn begins by agreeing, and then names terms that are not plainly those offered."""
    if not (_YES.match(text.lower()) and names_items(text)):
        return False
    offer, own = offer_in(before, counts), offer_in(text, counts)
    return offer is None or own != rest_of(counts, offer)


@lru_cache(maxsize=1 << 14)
def offer_in(text: str, counts: Share) -> Share | None:
    """The share that the speaker asks for."""
    words = [word for word in tokenise(text) if is_word(word) or word in ",.?!"]
    claims: list[Claim] = []
    owner, number, phrase = None, None, 0
    for place, word in enumerate(words):
        if word in _OWNERS:
            owner, number = _OWNERS[word], None
            if words[place - 1 : place] in (["for"], ["to"], ["is"], ["are"]):  # as in "the hats for me"
                claims[phrase:] = [(owner, *claim[1:]) for claim in claims[phrase:]]
            phrase = len(claims)
        elif word in _NUMBERS:
            number = _NUMBERS[word]
        elif found := _ITEM.fullmatch(word):
            item, before = ITEMS.index(found[1]), words[max(0, place - 3) : place]
            if before[:2] == ["rest", "of"]:
                claims.pop()
            if number is None:
                left = counts[item] - sum(count for _, other, count in claims if other == item)
                number = left if found[2] or "the" in before[-1:] else 1
            claims.append((owner, item, number))
            number = None
        elif word in ("rest", "everything"):
            phrase = len(claims)
            claims.append((owner, None, 0))
        elif word in ",.?!":
            phrase = len(claims)
        elif not _PLAIN.fullmatch(word):
            return None
    return _share(claims, counts)


def _share(claims: Sequence[Claim], counts: Share) -> Share | None:
    owners, rests = {owner for owner, _, _ in claims}, {owner for owner, item, _ in claims if item is None}
    # "I get the rest" means nothing by itself.
    if not owners or None in owners or len(rests) > 1 or (rests and len(owners) == 1):
        return None
    mine, yours = (
        [sum(n for who, its, n in claims if (who, its) == (owner, item)) for item in range(len(ITEMS))]
        for owner in (0, 1)
    )
    left = rest_of(rest_of(counts, mine), yours)
    if min(left) < 0 or (any(left) and len(owners) > 1 and not rests):
        return None
    return rest_of(counts, yours) if rests == {0} or owners == {1} else tuple(mine)


def deal_in(texts: Sequence[str], counts: Share) -> Share | None:
    """From alternating turns: the opener's share, if the last offer was plain and was accepted."""
    talk = [text for text in texts if not is_selection(text)]
    last = max((place for place, text in enumerate(talk) if names_items(text)), default=None)
    if last is None or not talk[last + 1 :] or not all(map(assents, talk[last + 1 :])):
        return None
    offer = offer_in(talk[last], counts)
    return offer and (rest_of(counts, offer) if last % 2 else offer)
