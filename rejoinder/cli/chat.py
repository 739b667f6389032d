"""`chat`."""

import sys

from rejoinder.cli.options import (
    READING,
    Device,
    Flat,
    ModelPath,
    OtherCorpus,
    Reading,
    checked,
    for_reranking,
    typed,
)
from rejoinder.cli.output import note, read_line, say
from rejoinder.cli.startup import long_lived
from rejoinder.errors import RejoinderError, unknown
from rejoinder.settings.base import Seeded
from rejoinder.settings.decoding import SAMPLE, Decoding
from rejoinder.settings.play import PlaySettings

_PLAY = PlaySettings()
_COMMANDS = ("act", "auto", "reset", "quit", "exit", "help")


def chat(
    model: ModelPath,
    act: str | None = None,
    decoding: Flat[Decoding] = SAMPLE,
    seed: int | None = None,
    settings: Flat[PlaySettings] = _PLAY,
    corpus: OtherCorpus = None,
    device: Device = "auto",
    reading: Reading = READING,
) -> None:
    """Talk to a model. Start a line with an act, as in `/question I went to Paris`, to choose the reply's.

    With --task, you play the roles that the model does not.

    Args:
        act: The act of every reply until it is changed; by default the model picks one that suits.
        seed: Decides the samples; by default they differ each time.
    """
    decoding, seed = checked(decoding), seed and Seeded.of({"seed": seed}).seed
    if (settings := checked(settings)).task and act is None:
        from rejoinder.cli.playing import play_with_person

        return play_with_person(model, settings, typed(decoding), seed, corpus, typed(reading), device)
    if settings.task or settings.role:
        raise RejoinderError("--role needs --task, and --act needs a chat without one.")
    options = for_reranking(corpus, reading, decoding)
    with long_lived():
        import numpy as np

        from rejoinder.agents.partners import label_index
        from rejoinder.storage.model import load_model

        agent, random, backward = load_model(model, device), np.random.default_rng(seed), None
    if act is not None:
        label_index(act, agent.labels)
    if decoding.rerank:
        from rejoinder.storage.helpers import backward_model
        from rejoinder.storage.provenance import ModelCorpus

        backward = backward_model(ModelCorpus(agent, corpus, options))
    history: list[str] = []
    acts = [label.casefold() for label in agent.labels]
    note(_help(agent.labels))
    while (line := read_line()) is not None:
        command, _, text = line[1:].partition(" ") if line.startswith("/") else ("", "", line)
        command, text, asked = command.casefold(), text.strip(), act
        try:
            if command in acts and text:
                asked = command
            elif command in acts or command == "act":
                act = agent.labels[label_index(text or command, agent.labels)]
                note(f"Replies will be: {act}.")
                continue
            elif command and command not in _COMMANDS:
                raise unknown("command", f"/{command}", [f"/{name}" for name in (*acts, *_COMMANDS)])
        except RejoinderError as error:
            note(str(error))
            continue
        if command in ("quit", "exit"):
            break
        if command == "auto":
            act = None
        elif command == "reset":
            history.clear()
        elif command == "help":
            note(_help(agent.labels))
        elif text:
            [(reply, label)] = agent.replies([[*history, text]], [asked], decoding, random, backward)
            history += [text, reply]
            say(f"bot{f' [{label}]' if label else ''}: {reply}")
            sys.stdout.flush()


def _help(labels: tuple[str, ...]) -> str:
    general = "/reset starts a new dialogue, and /quit leaves."
    if not labels:
        return f"Type a line. {general}"
    return (
        f"Type a line. Start it with {', '.join('/' + label for label in labels)} to steer the reply.\n"
        f"One of those alone keeps the choice, until /auto. {general}"
    )
