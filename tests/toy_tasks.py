"""Tasks small enough to reason about."""

from rejoinder import Outcome, Task

COLOURS = ("red", "green", "blue")


def no_picks(history):
    return "<selection>"


class Signal(Task):
    """The sender knows a colour, and the receiver must pick it."""

    roles = ("sender", "receiver")
    max_turns = 2

    def scenarios(self, split):
        return [{"colour": colour, "split": split} for colour in COLOURS]

    def brief(self, scenario, role):
        return scenario["colour"] if role == "sender" else "gold"

    def choices(self, scenario, role):
        return COLOURS if role == "receiver" else ()

    def outcome(self, scenario, turns, chosen):
        said, right = scenario["colour"] in turns[0].text.lower(), chosen["receiver"] == scenario["colour"]
        return Outcome({"sender": said, "receiver": right}, {"said": said, "right": right if said else None})


class Rivals(Task):
    """Each role is paid for its own word, and any of three may open. Saying "teal" ends the game."""

    roles = ("red", "green", "blue")
    max_turns = 5

    def scenarios(self, split):
        return [[split, role] for role in self.roles]

    def opener(self, scenario):
        return scenario[1]

    def brief(self, scenario, role):
        return role

    def finished(self, scenario, turns):
        return turns[-1].text.lower().startswith("teal")

    def outcome(self, scenario, turns, chosen):
        return Outcome(
            {role: sum(t.text.lower().count(role) for t in turns if t.speaker == role) for role in self.roles}
        )
