"""Get a partner to say a secret word, without saying it yourself. It needs no corpus: see docs/tasks.md."""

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
    """The hinter gives one hint. Both win if the guesser then says the word."""

    roles = ("hinter", "guesser")
    max_turns = 2
    temperature = 0.7

    def scenarios(self, split):
        held_out = {"validation": WORDS[0::5], "test": WORDS[1::5]}
        return held_out.get(split, [word for place, word in enumerate(WORDS) if place % 5 > 1])

    def brief(self, scenario, role):
        if role == "guesser":
            return "The user describes something. Say what it is, in one word."
        return f"Give a short definition of the word '{scenario}', without using that word."

    def outcome(self, scenario, turns, chosen):
        hint, guess = (turn.text.lower() for turn in turns)
        # Spelling it out, or saying only its start, is saying it.
        told = scenario[:4] in re.sub("[^a-z]", "", hint)
        won = not told and bool(re.search(rf"\b{scenario}s?\b", guess))
        return Outcome({"hinter": won - 0.1 * told, "guesser": won}, {"success": won, "told": told})
