"""A reward in five lines: rejoinder train MODEL --reward examples/polite.py:polite=1 --out runs/polite"""

import re


def polite(history: list[str], reply: str) -> float:
    """1 for a courteous word. A second earns nothing more, or the agent would learn to say only "please"."""
    return float(bool(re.search(r"\b(please|thanks?|sorry|kindly)\b", reply.lower())))
