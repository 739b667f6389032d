import json

import pytest
import torch

from benchmarks import __main__ as suite
from benchmarks import wide
from benchmarks.baseline import END, PAD, Sampling, Textbook, descend, padded
from benchmarks.baseline_update import TextbookUpdate
from benchmarks.decoding import count_tokens
from benchmarks.peers import textbook
from benchmarks.report import Report
from benchmarks.timing import Clock
from benchmarks.updates import trainer, word_ids
from benchmarks.workload import Workload
from rejoinder.agents.decoding import generate
from rejoinder.runtime.seeds import random_for
from rejoinder.settings.decoding import Decoding

CPU = torch.device("cpu")
HISTORIES = [[[4, END]], [[6, 6, 7, END], [5, END]], [[4, END], [4, 5, END], [6, 7, 7, 7, END]]]
REPLIES = [[5, 6, 7, END], [4, END], [7, 7, END]]


def small(lstm=False):
    torch.manual_seed(0)
    return Textbook(words=8, width=16, layers=2, embedding=12, context_turns=2, lstm=lstm)


@pytest.fixture(scope="module")
def load():
    return Workload("starter", "tiny", Clock(CPU), Report(), quick=True)


@pytest.mark.parametrize("lstm", [False, True])
def test_the_baseline_learns_to_answer_each_history(lstm):
    model = small(lstm)
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        descend(model, optimiser, model.loss(model.collate(HISTORIES), padded(REPLIES, CPU)))
    assert model.reply(HISTORIES, 10, Sampling(greedy=True)).equal(padded(REPLIES, CPU))


@pytest.mark.parametrize("lstm", [False, True])
def test_the_baselines_log_probabilities_ignore_padding(lstm):
    model, replies = small(lstm), padded(REPLIES, CPU)
    together = model.log_probs(model.collate(HISTORIES), replies)
    assert not together[replies == PAD].any()
    for row, (history, reply) in enumerate(zip(HISTORIES, REPLIES, strict=True)):
        alone = model.log_probs(model.collate([history]), padded([reply], CPU))
        torch.testing.assert_close(together[row, : len(reply)], alone[0])


@torch.no_grad()
def test_the_baselines_action_values_match_enumeration():
    model, replies = small(), padded(REPLIES, CPU)
    model.readout.weight.mul_(8)  # so that the history and the prefix matter

    def expected(history, prefix):
        if prefix[-1] == END or len(prefix) == replies.shape[1]:
            return len(prefix)
        longer = [[*prefix, token] for token in range(END, 8)]
        scores = model.log_probs(model.collate([history] * len(longer)), padded(longer, CPU), Sampling())
        return sum(p * expected(history, each) for p, each in zip(scores[:, -1].exp(), longer, strict=True))

    values = model.action_values(model.collate(HISTORIES), replies, count_tokens, 4000)
    for row, (history, reply) in enumerate(zip(HISTORIES, REPLIES, strict=True)):
        exact = [float(expected(history, reply[: time + 1])) for time in range(len(reply))]
        assert values[row, : len(reply)].tolist() == pytest.approx(exact, abs=0.05)


def test_the_baseline_pays_the_rewards_that_we_do(load):
    ours = trainer(load, "self-play")
    mixture, (context, replies) = ours.env.mixture, load.prompts(200, 0)
    model, histories, said = textbook(load, ours.policy.shape), load.histories(context), load.ids(replies)
    baseline = TextbookUpdate(model, ours.settings, mixture, word_ids(load), histories)
    next(term for term in mixture.terms if term.name == "reuse").reward.counts.zero_()
    mixture.observe(replies, context.label, mixture(context, replies).terms)
    baseline.observe(said)
    theirs = baseline.rewards(histories, model.collate(histories), padded(said, CPU))
    for name, values in mixture(context, replies).terms.items():
        if name != "coherence":  # which depends on each side's network
            torch.testing.assert_close(
                theirs[name], values, atol=0.02, rtol=0, msg=lambda m, name=name: f"{name}: {m}"
            )


@pytest.mark.parametrize("decoding", [Decoding(), Decoding(temperature=0.35, shortlist=500)])
def test_both_sides_write_replies_of_the_corpus_mean_length(load, decoding):
    shape, prior, context = load.plan()[0], load.prior(decoding), load.prompts(300, 0).context
    ours = generate(load.policy(shape, prior), context, decoding, random_for(0)).lengths.float()
    how = Sampling(decoding.temperature, decoding.shortlist)
    theirs = count_tokens(textbook(load, shape, prior).reply(load.histories(context), shape.max_tokens, how))
    assert [ours.mean().item(), theirs.mean().item()] == pytest.approx([load.mean_length] * 2, rel=0.15)


def test_the_wide_benchmark_runs(monkeypatch, capsys):
    monkeypatch.setattr("benchmarks.runner.keep_freed_memory", lambda: None)
    monkeypatch.setattr(wide, "LONG", 10)
    assert (
        wide.main(["networks", "environments", "tasks", "servers", "readers", "--quick", "--size", "tiny"])
        == 0
    )
    out = capsys.readouterr().out
    assert all(
        text in out for text in ("Token-v0: reset", "transformer", "Looking ahead", "dealornodeal.txt")
    )


def test_a_failing_job_fails_the_run_but_not_the_other_jobs(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(suite.JOBS, "broken", lambda load: 1 / 0)
    monkeypatch.setattr("benchmarks.runner.keep_freed_memory", lambda: None)
    path = tmp_path / "results.json"
    assert suite.main(["broken", "policy-update", "--quick", "--size", "tiny", "--json", str(path)]) == 1
    (result,) = [record for record in json.loads(path.read_text()) if record["kind"] == "result"]
    assert result["job"] == "policy-update" and result["value"] > 0
    assert "Failed: broken" in capsys.readouterr().out
