"""`tasks`."""

import inspect
import textwrap

from rejoinder.cli.options import Json
from rejoinder.cli.output import say, say_json


def tasks(check: str | None = None, json: Json = False) -> None:
    """List the built-in tasks.

    Args:
        check: Test this task, such as my_file.py:Haggle, against the contract, in place of listing.
    """
    if check is None:
        from rejoinder.envs.tasks.negotiation import Negotiation

        rules = " ".join(str(inspect.getdoc(Negotiation)).split())
        if json:
            return say_json({"negotiation": {"description": rules, "roles": Negotiation.roles}})
        say("negotiation", textwrap.fill(rules, 100, initial_indent="    ", subsequent_indent="    "), "")
        return say("Your own is a subclass of rejoinder.Task, named as --task my_file.py:Class.")
    from rejoinder.jobs.check_task import check_task

    found = check_task(check)
    if json:
        return say_json(found)
    sizes = ", ".join(f"{count:,} {split}" for split, count in found["scenarios"].items())
    ranges = ", ".join(f"{role} got {low:g} to {high:g}" for role, (low, high) in found["rewards"].items())
    say(
        f"{found['name']} passes. Its scenarios are {sizes}. In {found['games']} games of nonsense, {ranges}."
    )
