"""A pretrained language model under rejoinder and under TRL, with the same weights, LoRA, data and precision.

Each side has a process of its own, so that its peak memory is its own. TRL runs without gradient
checkpointing, which only costs time here, and at the best of several batch sizes.
"""

import json
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

import rejoinder
from benchmarks.report import EQUAL
from benchmarks.startup import launch
from benchmarks.timing import Timing, status_mb
from benchmarks.whole_commands import compare
from benchmarks.workload import Skipped, Workload
from rejoinder import Context, Resources, TrainSettings, Utterances
from rejoinder.agents.pretrained.hub import current_revision
from rejoinder.agents.pretrained.policy import PretrainedPolicy
from rejoinder.corpora.examples import Batch
from rejoinder.corpora.vocabulary import WordVocabulary
from rejoinder.envs.dialogue import DialogueEnv
from rejoinder.envs.prompts import Drawn
from rejoinder.envs.tokens import TokenEnv
from rejoinder.rewards.catalogue import parse_terms
from rejoinder.rewards.mixture import Mixture
from rejoinder.runtime.devices import has_bfloat16
from rejoinder.runtime.memory import keep_freed_memory
from rejoinder.settings.model import Adaptation
from rejoinder.trainers.learner import Learner
from rejoinder.trainers.objectives import likelihood, supervised_losses
from rejoinder.trainers.policy_gradient import PolicyGradientTrainer

MODEL, SECOND = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
RANK, PROMPTS, SAMPLES, TOKENS, KL, RATE, UPDATES = 16, 8, 8, 32, 0.02, 1e-6, 2
Dialogues = list[list[str]]


def _dialogues(load: Workload, turns: int | None) -> Dialogues:
    """PROMPTS for each update: whole ones that end in the assistant's turn, or their first `turns`."""
    if load.quick or not (find_spec("trl") and find_spec("peft")):
        raise Skipped("needs the bench extra, and downloads a model")
    split = load.train.split
    sizes, starts = np.diff(split.dialogue_offsets), split.dialogue_offsets[:-1]
    chosen = np.random.default_rng(0).choice(np.flatnonzero(sizes > 3), 3 * PROMPTS * UPDATES, replace=False)
    return [split.texts(starts[row] + np.arange(turns or sizes[row] // 2 * 2)) for row in chosen]


def _measured(job: Callable[..., list[float]], *arguments: Any) -> tuple[list[float], float]:
    keep_freed_memory()
    return job(*arguments), status_mb("VmHWM")


@dataclass
class _Process(Timing):
    """Of the updates after the first."""

    whole: float = 0.0
    """The seconds from launch to exit."""


def _timing(job: Callable[..., list[float]], *arguments: Any) -> _Process:
    start = time.perf_counter()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        seconds, peak = pool.submit(_measured, job, *arguments).result()
    rates, whole = [1 / each for each in seconds[1:]], time.perf_counter() - start
    return _Process(1 / fmean(seconds[1:]), fmean(seconds[1:]), peak, rates=rates, whole=whole)


def _timed(update: Callable[[int], object], count: int) -> list[float]:
    ends = [time.perf_counter(), *(time.perf_counter() for _ in map(update, range(count)))]
    return np.diff(ends).tolist()


def _policy(name: str, device: str) -> PretrainedPolicy:
    return (
        PretrainedPolicy(Adaptation(name, current_revision(name), RANK, lora_layers=10**6)).to(device).eval()
    )


class _InOrder:
    def __init__(self, context: Context) -> None:
        self.context, self.used = context, 0

    def draw(self, count: int, random: np.random.Generator) -> Drawn:
        self.used += count
        return Drawn(
            self.context[self.used - count : self.used], Utterances.blank(count, 1, self.context.device)
        )


def _our_rloo(
    name: str, device: str, prompts: Dialogues, turns: int = 0, samples: int = SAMPLES
) -> list[float]:
    policy = _policy(name, device)
    context = Context.of(prompts, policy.vocabulary, device)
    mixture = Mixture(parse_terms("length(target=32)"), Resources(WordVocabulary(()), 1), policy.vocabulary)
    common = (mixture, _InOrder(context), PROMPTS, TOKENS, samples)
    env = DialogueEnv(*common, turns=turns, rule="none") if turns else TokenEnv(*common)
    # As TRL does, it scores a few prompts' replies at a time.
    settings = TrainSettings(
        prompts=PROMPTS,
        samples=samples,
        kl=KL,
        learning_rate=RATE,
        supervised=0,
        micro_batches=1 if turns else 4,
    )
    settings = replace(settings, env="dialogue", turns=turns) if turns else settings
    return _timed(
        PolicyGradientTrainer(policy, env, None, Batch(context, context.last()), settings).update,
        UPDATES + (not turns),
    )


def _our_supervised(name: str, device: str, dialogues: Dialogues) -> list[float]:
    learner = Learner(policy := _policy(name, device), RATE)

    def update(step: int) -> None:
        pairs = [
            (turns[:at], turns[at])
            for turns in dialogues[step * PROMPTS :][:PROMPTS]
            for at in range(1, len(turns), 2)
        ]
        histories, replies = zip(*pairs, strict=True)
        batch = Batch(
            Context.of(histories, policy.vocabulary, device), policy.vocabulary.encode(replies, device)
        )
        learner.step(supervised_losses(policy, likelihood, batch, 1.0))

    return _timed(update, len(dialogues) // PROMPTS)


def _trl(name: str, device: str, dialogues: Dialogues, batch: int, supervised: bool) -> list[float]:
    import datasets
    import peft
    import transformers
    import trl

    class Stopwatch(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            seconds.append(-time.perf_counter())

        def on_step_end(self, *_: Any, **__: Any) -> None:
            seconds[-1] += time.perf_counter()

    seconds: list[float] = []
    template = rejoinder.load_model(f"hf:{name}", "cpu").vocabulary.template.source if name != MODEL else None
    tokeniser, lowered = (
        transformers.AutoTokenizer.from_pretrained(name),
        has_bfloat16(torch.device(device).type),
    )
    tokeniser.chat_template, tokeniser.pad_token = template or tokeniser.chat_template, tokeniser.eos_token
    messages = [
        [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
        for turns in dialogues
    ]
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.bfloat16 if lowered else torch.float32
    )
    common = {"model": model, "processing_class": tokeniser, "callbacks": [Stopwatch()]}
    common["peft_config"] = peft.LoraConfig(
        r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    with tempfile.TemporaryDirectory() as folder:
        options = {"output_dir": folder, "learning_rate": RATE, "bf16": lowered, "use_cpu": device == "cpu"}
        options |= {"gradient_checkpointing": False, "per_device_train_batch_size": batch, "report_to": []}
        options |= {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
        if supervised:
            # Its loss on the assistant's turns alone needs them marked in the template.
            turn = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
            assert turn in tokeniser.chat_template
            tokeniser.chat_template = tokeniser.chat_template.replace(turn, _MARKED_TURN)
            config = trl.SFTConfig(
                **options,
                gradient_accumulation_steps=PROMPTS // batch,
                num_train_epochs=1,
                assistant_only_loss=True,
                train_sampling_strategy="sequential",
            )
            trainer = trl.SFTTrainer(
                **common, args=config, train_dataset=datasets.Dataset.from_dict({"messages": messages})
            )
        else:
            config = trl.RLOOConfig(
                **options,
                gradient_accumulation_steps=PROMPTS * SAMPLES // batch,
                max_steps=UPDATES,
                num_generations=SAMPLES,
                max_completion_length=TOKENS,
                beta=KL,
                shuffle_dataset=False,
                # Without a template of its own, a turn ends with its line.
                generation_kwargs={"eos_token_id": tokeniser.encode("\n")} if template else None,
            )
            data = datasets.Dataset.from_dict({"prompt": messages})
            trainer = trl.RLOOTrainer(**common, args=config, train_dataset=data, reward_funcs=_words)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return seconds


_MARKED_TURN = (
    "{{ '<|im_start|>' + message['role'] + '\n' }}{% if message['role'] == 'assistant' %}{% generation %}"
    "{{ message['content'] + '<|im_end|>' }}{% endgeneration %}{% else %}"
    "{{ message['content'] + '<|im_end|>' }}{% endif %}{{ '\n' }}"
)


def _words(completions: list[Any], **_: Any) -> list[float]:
    return [min(len(reply[0]["content"].split()) / 32, 1.0) for reply in completions]


def _race(load: Workload, case: str, ours: Timing, theirs: Mapping[int, Timing]) -> None:
    load.report.timings(
        case, "updates", {"rejoinder": ours} | {f"TRL, batches of {n}": t for n, t in theirs.items()}
    )
    load.report.ratio(
        EQUAL, f"{case}, against TRL", ours, max(theirs.values(), key=lambda timing: timing.rate)
    )


def _our_command(name: str, device: str, prompts: Dialogues) -> float:
    """`train` also validates, saves and logs, which TRL's script does not. An adapter on every layer takes
    a `pretrain` first, which is not timed."""
    with tempfile.TemporaryDirectory() as folder:
        file, model = Path(folder, "prompts.jsonl"), Path(folder, "model")
        file.write_text("".join(json.dumps({"context": turns}) + "\n" for turns in prompts))
        Path(folder, "corpus.jsonl").write_text("".join(json.dumps({"turns": t}) + "\n" for t in prompts))
        options = f"--lora-rank {RANK} --lora-layers 1000 --steps 1 --learning-rate 1e-9 --device {device}"
        launch(
            "pretrain",
            "--corpus",
            f"{folder}/corpus.jsonl",
            f"--init=hf:{name}",
            *options.split(),
            "--out",
            model,
        )
        options = f"--steps {UPDATES} --prompts {PROMPTS} --samples {SAMPLES} --max-tokens {TOKENS} --kl {KL}"
        options += f" --reward length(target=32) --supervised 0 --learning-rate {RATE} --micro-batches 4"
        options += f" --on-collapse continue --device {device}"
        return launch("train", model, "--prompts-file", file, *options.split(), "--out", f"{folder}/tuned")


def policy_update(load: Workload, name: str = MODEL) -> None:
    given = (name, str(load.device), _dialogues(load, 3))
    ours, theirs = _timing(_our_rloo, *given), {n: _timing(_trl, *given, n, False) for n in (4, 16)}
    _race(load, f"RLOO on {name}", ours, theirs)
    quickest = min(timing.whole for timing in theirs.values())
    compare(load, f"{UPDATES} updates of {name}, launch to exit", "TRL", _our_command(*given), quickest)


def second_architecture(load: Workload) -> None:
    policy_update(load, SECOND)


def supervised(load: Workload) -> None:
    given = (MODEL, str(load.device), _dialogues(load, None))
    _race(
        load,
        f"Fine-tuning {MODEL}",
        _timing(_our_supervised, *given),
        {n: _timing(_trl, *given, n, True) for n in (1, 2)},
    )


def self_play(load: Workload) -> None:
    given = (MODEL, str(load.device), _dialogues(load, 1))
    timings = {f"{turns} turns": _timing(_our_rloo, *given, turns, 2) for turns in (1, 5)}
    load.report.timings(f"A self-play update of {2 * PROMPTS} dialogues", "updates", timings)
    load.report.figure(
        "Five turns of self-play, over one", timings["5 turns"].seconds / timings["1 turns"].seconds, "times"
    )
