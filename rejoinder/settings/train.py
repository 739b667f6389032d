"""Settings of policy-gradient training."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le

from rejoinder.settings.base import (
    Count,
    Positive,
    Precision,
    Seed,
    Settings,
    Share,
    Weight,
    Whole,
    needing,
    non_defaults,
)
from rejoinder.settings.decoding import Decoding, Temperature
from rejoinder.settings.model import MaxTokens

StopRule = Literal["strict", "li", "none"]
Turns = Annotated[int, Ge(1), Le(10_000)]
Rows = Annotated[int, Ge(1), Le(65_536)]


def takes_prompt(partner: object) -> bool:
    return isinstance(partner, str) and partner.startswith(("api:", "hf:"))


@dataclass(frozen=True)
class TrainSettings(Settings):
    reward: tuple[str, ...] = ()
    """NAME=WEIGHT, 'NAME(option=value)=WEIGHT' or file.py:function=WEIGHT; repeat it for a mixture.
    `rejoinder rewards` lists the names."""
    standardise: bool = False
    """Scale every term to mean 0 and spread 1 on the starting model's replies, before weighting."""
    env: Literal["token", "dialogue"] = "token"
    """In token an episode is one reply; in dialogue it is a conversation, one utterance a step."""
    algorithm: Literal["reinforce", "rloo", "ppo"] = "rloo"
    """rloo is REINFORCE with each sample measured against the others from its prompt."""
    steps: Count = 200
    """Policy updates."""
    seed: Seed = 0
    """Decides the prompts and the samples."""
    prompts: Rows = 48
    """In one update."""
    samples: Rows = 4
    """Episodes from each prompt."""
    learning_rate: Positive = 3e-4
    """Adam's peak rate."""
    schedule: Literal["linear", "constant"] = "linear"
    """linear warms the rate up and then lowers it to 0."""
    kl: Weight = 0.02
    """Penalty for each nat that a reply moves from the starting model."""
    kl_target: Positive | None = None
    """Adapt the penalty so that replies stay this many nats away."""
    supervised: Weight = 1.0
    """Weight of the likelihood of real replies, trained beside each update."""
    supervised_tokens: Count = 1000
    """Real reply tokens in one update."""
    entropy: Weight = 0.0
    """Bonus for each nat of surprise in a reply."""
    baseline: Literal["none", "batch", "group", "learned"] | None = None
    """What returns are measured against: by default batch for reinforce, group for rloo, learned for ppo."""
    normalise: bool = True
    """Scale advantages to a spread of 1, so that only the ratios of the weights matter."""
    discount: Share | None = None
    """For each step: by default 0.8 over the turns of a dialogue, and 1 over tokens or in a task."""
    gae_lambda: Share = 0.95
    """PPO: the decay of generalised advantage estimation."""
    clip: Positive = 0.2
    """PPO: how far a step's probability ratio may leave 1."""
    ppo_epochs: Count = 2
    """PPO: gradient steps on each batch."""
    temperature: Temperature = 1.0
    """Of the policy while it is trained. Below 1, training is closer to greedy decoding."""
    shortlist: Whole = 0
    """Sample only this many of the commonest words; it makes a temperature other than 1 much faster."""
    max_tokens: MaxTokens | None = None
    """Cut replies off at this length; by default, the model's own cap."""
    random_labels: Share = 0.5
    """The share of prompts that ask for a random label, not the real reply's."""
    own_prompts: Share = 0.0
    """The share of prompts taken from the policy's own greedy self-play, not from the corpus."""
    openers_kept: Annotated[float, Gt(0), Le(1)] = 1.0
    """Keep only this share of the corpus's prompts: those least likely to draw a dull reply."""
    mixer: Whole = 0
    """MIXER: the first this many tokens of a reply are the real ones, annealed to 0 over half the steps."""
    turns: Turns = 3
    """Dialogue: the learner's turns in an episode."""
    first_turns: Turns | None = None
    """Dialogue: start with this many turns, and grow evenly to --turns."""
    stop: StopRule = "strict"
    """Dialogue: the rule that ends it early."""
    partner: tuple[str, ...] = ()
    """Dialogue or task: a model's directory, hf:NAME, api:NAME or file.py:function, to play the other side.
    Repeat it for a pool, from which each update draws one."""
    partner_prompt: str | None = None
    """The system prompt of a partner that is api:NAME or hf:NAME."""
    acts: tuple[str, ...] = ()
    """Dialogue: labels to ask for, in a cycle; by default they come from the next-label model."""
    completions: Whole = 0
    """Token: value each token by this many Monte Carlo completions."""
    sampler_refresh: Count = 1
    """Sample from a frozen copy of the policy, refreshed after this many updates (the G-steps)."""
    discriminator_every: Count = 2
    """Train the discriminators after this many policy updates."""
    discriminator_steps: Whole = 1
    """How many updates they then get (the D-steps)."""
    discriminator_batch: Rows = 96
    """Real replies in each, beside as many of the policy's."""
    discriminator_optimiser: Literal["adam", "sgd"] = "adam"
    """The discriminators' optimiser."""
    discriminator_learning_rate: Positive = 5e-4
    """And its rate."""
    max_perplexity_rise: Positive = 0.5
    """A model whose validation perplexity has risen by more than this share has collapsed."""
    max_variety_fall: Share = 0.5
    """So has one whose distinct-2 has fallen by more than this share."""
    on_collapse: Literal["stop", "continue"] = "stop"
    """stop keeps the best healthy checkpoint and fails; continue keeps the last, marked as collapsed."""
    precision: Precision = "auto"
    """Of matrix products. auto takes bfloat16 where the hardware has it."""
    prompts_file: str | None = None
    """A text file of turns to answer, one a line, in place of the corpus's. With --supervised 0,
    training then needs no corpus."""
    micro_batches: Count = 1
    """Work out each update in this many parts. The gradient is the same, and needs less memory."""
    task: str | None = None
    """Play games of this task, negotiation or file.py:Class, for the reward of their outcome."""
    role: str | None = None
    """The learner's side: a role of the task, or else a speaker of the corpus. With a partner the default is
    a task's first role. Without one it plays every role, or this one against its starting self."""
    past_selves: Annotated[int, Ge(0), Le(32)] = 0
    """Add this many of the learner's own checkpoints to the pool, evenly spaced from its start."""

    @property
    def takes_turns(self) -> bool:
        return self.env == "dialogue" or bool(self.task)

    def record(self) -> dict[str, Any]:
        """What format 4 added appears only where it is used, so that an earlier job keeps its name."""
        values = super().record() | {
            "partner": list(self.partner) if self.partner[1:] else next(iter(self.partner), None)
        }
        unused = {"task", "role", "past_selves", "max_variety_fall"} - non_defaults(self).keys()
        return {key: value for key, value in values.items() if key not in unused}

    @property
    def chosen_baseline(self) -> str:
        return self.baseline or {"reinforce": "batch", "rloo": "group", "ppo": "learned"}[self.algorithm]

    @property
    def chosen_discount(self) -> float:
        return (
            (0.8 if self.env == "dialogue" and not self.task else 1.0)
            if self.discount is None
            else self.discount
        )

    @property
    def decoding(self) -> Decoding:
        return Decoding(temperature=self.temperature, shortlist=self.shortlist, max_tokens=self.max_tokens)

    def idle(self, adversarial: bool = True, labelled: bool = True, **facts: bool) -> dict[str, str]:
        d_steps = [f"discriminator_{name}" for name in ("every", "batch", "optimiser", "learning_rate")]
        of_corpus, of_dialogues = (
            ("mixer", "openers_kept", "random_labels"),
            ("turns", "first_turns", "stop", "acts"),
        )
        return (
            needing("--algorithm ppo", self.algorithm == "ppo", "gae_lambda", "clip", "ppo_epochs")
            | needing("--env dialogue", self.env != "token", *of_dialogues)
            | needing("--env dialogue or --task", self.takes_turns, "partner", "past_selves")
            | needing(
                "training without --task",
                not self.task,
                *of_dialogues,
                *of_corpus,
                "own_prompts",
                "prompts_file",
            )
            | needing("--partner api:NAME or hf:NAME", any(map(takes_prompt, self.partner)), "partner_prompt")
            | needing("--supervised above 0", self.supervised, "supervised_tokens")
            | needing("--discriminator-steps above 0", self.discriminator_steps, *d_steps)
            | needing("a discriminator among the rewards", adversarial, "discriminator_steps", *d_steps)
            | needing("a model that takes labels", labelled, "random_labels")
            | needing("prompts from the corpus, not from --prompts-file", not self.prompts_file, *of_corpus)
        )

    def conflict(self) -> str | None:
        if self.chosen_baseline == "group" and self.samples < 2:
            return "Leave-one-out needs --samples of at least 2."
        if self.chosen_baseline in ("batch", "learned") and self.prompts * self.samples < 2:
            return "A baseline needs at least 2 episodes in an update; raise --prompts."
        if self.algorithm == "ppo" and self.chosen_baseline != "learned":
            return "ppo needs the learned baseline."
        if self.algorithm == "ppo" and (self.completions or self.sampler_refresh > 1):
            return "--completions and --sampler-refresh need --algorithm reinforce or rloo."
        if self.completions and (self.takes_turns or self.chosen_discount != 1):
            return "--completions needs --env token, without a discount."
        if self.role and self.own_prompts:
            return "--own-prompts has the learner play both sides, so it cannot have a --role."
        if self.first_turns and self.first_turns > self.turns:
            return f"--first-turns ({self.first_turns}) is above --turns ({self.turns})."
        if self.prompts * self.samples * (self.turns if self.env == "dialogue" else 1) > 65_536:
            return "An update may hold at most 65,536 replies; lower --prompts, --samples or --turns."
        return None
