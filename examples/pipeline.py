"""The whole pipeline from Python, on the starter corpus, which is synthetic and model-written.

python examples/pipeline.py runs/curious
"""

import sys
from pathlib import Path

import rejoinder


def asks(history: list[str], reply: str) -> float:
    """Ask something, unless you have just been asked."""
    return float(reply.endswith("?") != history[-1].endswith("?"))


def main(out: Path, pretraining: int = 400, tuning: int = 60) -> None:
    settings = rejoinder.PretrainSettings(policy="hred", steps=pretraining)
    pretrained = rejoinder.pretrain("starter", out / "pretrained", settings, reuse=True)

    mixture = rejoinder.TrainSettings(reward=("repetition=1",), steps=tuning, learning_rate=1e-3)
    own = rejoinder.Term("asks", 1.0, rejoinder.TextReward(asks))
    tuned = rejoinder.train(pretrained, out / "tuned", mixture, rewards=[own], reuse=True)

    results = rejoinder.evaluate([pretrained, tuned], rejoinder.EvaluateSettings(measure="perplexity"))
    for model, figures in zip((pretrained, tuned), results["models"], strict=True):
        reply = model.reply("I went to the museum yesterday.", seed=0)
        print(f"{model.directory.name}: perplexity {figures['perplexity']:.1f}, says {reply!r}")

    # The partner is any function of the turns so far.
    short = rejoinder.SimulateSettings(dialogues=1, turns=3, early_stop=False)
    for dialogue in rejoinder.simulate(tuned, lambda history: "I have been very busy.", short):
        print(*(f"{turn['speaker']}: {turn['text']}" for turn in dialogue["turns"]), sep="\n")
    rejoinder.write_report([tuned.directory], out / "report.html", overwrite=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
