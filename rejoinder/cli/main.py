"""Finds the command, and turns the errors that users can fix into a message and an exit status."""

import logging
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from rejoinder.cli.output import is_first
from rejoinder.cli.startup import long_lived
from rejoinder.errors import Interrupted, RejoinderError, unknown

COMMANDS = {
    "run": ("training:run", "pretrain, tune and evaluate an agent, from a recipe"),
    "pretrain": ("training:pretrain", "train a model on a corpus"),
    "train": ("training:train", "improve a model by reinforcement learning on a mixture of rewards"),
    "learn": ("training:learn", "improve a model on logged preferences or scores, without sampling"),
    "chat": ("chat:chat", "talk to a model, or play a task with it"),
    "generate": ("talking:generate", "reply to each line of a file"),
    "simulate": ("talking:simulate", "let one or two models talk to each other"),
    "evaluate": ("evaluating:evaluate", "measure and compare models"),
    "sweep": ("sweep:sweep", "try many reward weights, and find the best trade-offs"),
    "report": ("report:report", "write one HTML page about one or several runs"),
    "export": ("export:export", "write a tuned language model for transformers or PEFT"),
    "rewards": ("rewards:rewards", "list the rewards, or check your own"),
    "tasks": ("tasks:tasks", "list the tasks, or check your own"),
    "audit": ("rewards:audit", "see what a mixture would pay for, before training"),
    "score": ("rewards:score", "give the reward terms of any replies"),
    "corpus inspect": ("corpus:inspect", "show what a corpus holds"),
    "corpus convert": ("corpus:convert", "write a corpus as a dialogue file of cleaned text"),
    "corpus label": ("corpus:label", "add acts to a corpus with a model's classifier"),
    "ratings export": ("evaluating:export_ratings", "write a blind sheet of replies for people to rate"),
    "ratings score": ("evaluating:score_ratings", "score the filled-in sheets"),
}


def main(arguments: Sequence[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        words = list(sys.argv[1:] if arguments is None else arguments)
        with long_lived() if words[-1:] in (["-h"], ["--help"]) else _sigterm_as_ctrl_c():
            _dispatch(words)
        sys.stdout.flush()
    except (Interrupted, KeyboardInterrupt) as stop:
        _fail(str(stop) or "Stopped.", 130)
    except BrokenPipeError:
        # Whoever read our output, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(141) from None
    except (RejoinderError, OSError, MemoryError) as error:
        _fail(f"Error: {error}" if str(error) else "Error: out of memory.", 1)
    except RuntimeError as error:
        if "gloo" in str(error) and re.search("Connection (closed|reset) by peer|Broken pipe", str(error)):
            _fail("Error: another process of this job has stopped; see its message.", 1)
        if not any(sign in str(error) for sign in ("out of memory", "can't allocate memory")):
            raise
        _fail("Error: out of memory. Choose a smaller --size, or smaller batches.", 1)
    finally:
        if ranks := sys.modules.get("rejoinder.runtime.ranks"):
            ranks.leave()


@contextmanager
def _sigterm_as_ctrl_c() -> Iterator[None]:
    """Outside the training loop, which saves first, SIGTERM would leave scratch files and no word."""
    # Python runs no handler while a rank waits for the others, so there SIGTERM must stay fatal.
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 or threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _fail(message: str, status: int) -> None:
    from rejoinder.runtime.terminal import plain

    print(plain(message), file=sys.stderr)
    raise SystemExit(status)


def _dispatch(arguments: list[str]) -> None:
    name = next((name for name in COMMANDS if name.split() == arguments[: len(name.split())]), None)
    if name is None:
        return _overview(arguments)
    import tyro

    from rejoinder.cli.options import command_line
    from rejoinder.runtime.memory import keep_freed_memory

    command_line.set(tuple(arguments))
    module, function = COMMANDS[name][0].split(":")
    _log_to_stderr()
    keep_freed_memory()
    tyro.cli(
        getattr(import_module(f"rejoinder.cli.{module}"), function),
        prog=f"rejoinder {name}",
        args=[re.sub(r"^(--[\w-]+=)?~(?=/)", _at_home, word) for word in arguments[len(name.split()) :]],
    )


def _at_home(match: re.Match[str]) -> str:
    """Shells leave a ~ alone in --out=~/x, and in quotes."""
    return (match[1] or "") + str(Path.home())


def _overview(arguments: list[str]) -> None:
    if arguments == ["--version"]:
        from importlib.metadata import version

        return print("rejoinder", version("rejoinder"))
    words = [word for word in arguments if word not in ("-h", "--help")]
    group = [name for name in COMMANDS if name.split()[:1] == words[:1]]
    if len(words) > bool(group):
        raise unknown("command", " ".join(words[: 1 + bool(group)]), group or COMMANDS)
    print("Train dialogue agents with reinforcement learning.\n\nusage: rejoinder COMMAND [--help]\n")
    print("\n".join(f"  {name:<16}{COMMANDS[name][1]}" for name in group or COMMANDS))
    print("\nNew here? `rejoinder run` trains a small agent in a minute or two.")


class _Plain(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        from rejoinder.runtime.terminal import plain

        return plain(record.getMessage())


def _log_to_stderr() -> None:
    handler, log = logging.StreamHandler(), logging.getLogger("rejoinder")
    handler.setFormatter(_Plain())
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO if is_first() else logging.ERROR)
