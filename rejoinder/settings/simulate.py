"""Settings of self-play without training."""

from dataclasses import dataclass

from rejoinder.settings.base import Count, Precision, Seed, needing
from rejoinder.settings.evaluate import SplitName
from rejoinder.settings.play import PlaySettings
from rejoinder.settings.train import StopRule, Turns


@dataclass(frozen=True)
class SimulateSettings(PlaySettings):
    dialogues: Count | None = None
    """How many; by default 100, or one for each line of --openers or scenario of --task, which are reused in
    a cycle."""
    turns: Turns = 10
    """Replies after the opener, by both sides together."""
    stop: StopRule = "strict"
    """The rule that ends a dialogue early."""
    early_stop: bool = True
    """Without it, every dialogue runs to --turns."""
    split: SplitName = "test"
    """Where a task's scenarios come from, or the openers, without --openers."""
    reward: tuple[str, ...] = ()
    """Terms to score each turn with; by default, the built-in ones that the model was tuned on."""
    acts: tuple[str, ...] = ()
    """Labels to ask for, in a cycle; by default they come from each model's next-label model."""
    seed: Seed = 0
    """Decides the openers, the labels and the samples."""
    precision: Precision = "auto"
    """Of matrix products. auto takes bfloat16 for many dialogues, where the hardware has it."""
    partner_prompt: str | None = None
    """The system prompt of a partner that is api:NAME or hf:NAME."""

    def idle(self, own_openers: bool = False, prompted: bool = True, **facts: bool) -> dict[str, str]:
        return (
            super().idle()
            | needing("a dialogue without --task", not self.task, "turns", "stop", "early_stop", "acts")
            | needing("--early-stop", self.early_stop, "stop")
            | needing("openers from the corpus, not from --openers", not own_openers, "split")
            | needing("a partner that is api:NAME or hf:NAME", prompted, "partner_prompt")
        )
