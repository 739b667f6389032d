"""Times each job beside its peer, in turns, and prints medians, ratios and peak memory.

    python -m benchmarks --corpus path/to/dailydialog
    python -m benchmarks --corpus path/to/dailydialog --device cuda

On CUDA the default jobs are supervised and policy-update, at the paper's size, against cuDNN's LSTM.
Peak memory is what one call adds to what is held between calls.
"""

from collections.abc import Sequence

from benchmarks import (
    attention,
    decoding,
    environment,
    language_models,
    layers,
    peak,
    runner,
    startup,
    supervised,
    updates,
    whole_commands,
)

JOBS = {
    "sru": layers.sru_layers,
    "supervised": supervised.supervised,
    "seq2seq-training": attention.seq2seq_training,
    "seq2seq-beam": attention.seq2seq_beam,
    "seq2seq-commands": whole_commands.seq2seq_commands,
    "sampling": decoding.sampling,
    "self-play": decoding.self_play,
    "monte-carlo": decoding.monte_carlo,
    "policy-update": updates.policy_update,
    "lm-update": language_models.policy_update,
    "lm-second": language_models.second_architecture,
    "lm-supervised": language_models.supervised,
    "lm-self-play": language_models.self_play,
    "environment": environment.environment_share,
    "startup": startup.startup,
    "peak": peak.peak,
}
LSTM_JOBS = ("supervised", "policy-update")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = runner.options(__doc__, JOBS)
    parser.add_argument("--lstm", action="store_true", help="run CUDA's jobs and baseline on any device")
    given = parser.parse_args(arguments)
    lstm = given.lstm or given.device.startswith("cuda")
    return runner.run(JOBS, given.jobs or (LSTM_JOBS if lstm else list(JOBS)), given, lstm)


if __name__ == "__main__":
    raise SystemExit(main())
