"""Get a partner to pick a secret word, without saying it. It needs no corpus: see docs/tasks.md."""

import random
import re

from rejoinder import Outcome, Task

WORDS = """apple banana orange lemon grape carrot potato tomato onion bread cheese butter honey sugar coffee
milk water wine pizza chocolate rice salt dog cat horse cow sheep pig lion tiger elephant monkey rabbit mouse
snake spider bee shark whale dolphin eagle owl duck chicken frog bear wolf camel penguin sun moon star rain
snow wind cloud river ocean mountain forest desert island volcano fire ice tree flower rose grass car train
bicycle airplane boat bus rocket bridge house school hospital library museum church castle kitchen garden door
window chair table bed clock mirror lamp phone computer camera piano guitar drum book pencil paper money gold
diamond key knife hammer umbrella shoe hat ring doctor teacher farmer soldier king queen baby heart brain
tooth hair eye winter summer night football tennis chess music dream""".split()  # noqa: SIM905


class SecretWord(Task):
    """The hinter gives one hint, and the guesser picks one of six words."""

    roles = ("hinter", "guesser")
    max_turns = 1
    temperature = 0.7

    def scenarios(self, split):
        fifths = {"train": (0, 1, 2), "validation": (3,), "test": (4,)}[split]
        words, draw = [word for at, word in enumerate(WORDS) if at % 5 in fifths], random.Random(0)
        return [draw.sample(words, 6) for _ in range(200)]  # the first word is the secret

    def brief(self, scenario, role):
        if role == "guesser":
            return "Say in one word what the user describes."
        return f"Give a short definition of the word '{scenario[0]}', without using that word."

    def choices(self, scenario, role):
        return sorted(scenario) if role == "guesser" else []

    def outcome(self, scenario, turns, chosen):
        # Spelling it out, or saying only its start, is saying it.
        told = scenario[0][:4] in re.sub("[^a-z]", "", turns[0].text.lower())
        won = chosen["guesser"] == scenario[0] and not told
        return Outcome({"hinter": won, "guesser": won}, {"success": won, "told": told})
