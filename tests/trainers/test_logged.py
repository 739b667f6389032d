"""Exports for other trainers, and learning from logged conversations."""

import json
import math

import numpy as np
import pytest
import torch
from tiny_models import tiny_llama

import rejoinder
from rejoinder import LearnSettings, RejoinderError
from rejoinder.corpora.logs import read_logs
from rejoinder.runtime.board import read_curves
from rejoinder.trainers.advantages import explained_variance
from rejoinder.trainers.offline import LoggedBatch, OfflineTrainer, reward_weights

PROMPTS = [f"How much are {count} of them?" for count in range(30)]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def chat(*texts):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]


@pytest.fixture
def exports(cli, ncm, tmp_path):
    asked = write_lines(tmp_path / "in.jsonl", [{"context": [prompt]} for prompt in PROMPTS])
    for name, more in (("samples", ()), ("pairs", ("--reward", "length(target=30)"))):
        assert (
            cli(
                "generate", ncm, "--input", asked, "--samples", 4, *more, "--out", tmp_path / f"{name}.jsonl"
            ).status
            == 0
        )
    assert (
        cli("simulate", ncm, "--dialogues", 12, "--turns", 3, "--out", tmp_path / "talks.jsonl").status == 0
    )
    return {
        name: [json.loads(line) for line in (tmp_path / f"{name}.jsonl").open()]
        for name in ("samples", "pairs", "talks")
    }


def test_pairs_are_the_best_and_worst_samples_and_the_model_is_the_assistant(exports, ncm, tmp_path):
    samples = {record["context"][0]: record["replies"] for record in exports["samples"]}
    assert len(exports["pairs"]) > 20 and all(len(replies) == 4 for replies in samples.values())
    for pair in exports["pairs"]:
        replies = samples[pair["prompt"][0]["content"]]
        scores = [
            r["reward"]
            for r in rejoinder.score(ncm, [{"context": [], "reply": r} for r in replies], "length(target=30)")
        ]
        assert {pair["chosen"][0]["content"], pair["rejected"][0]["content"]} <= set(replies)
        assert (pair["score_chosen"], pair["score_rejected"]) == pytest.approx((max(scores), min(scores)))
    assert all(
        talk["messages"] == chat(*(turn["text"] for turn in talk["turns"])) for talk in exports["talks"]
    )
    splits = rejoinder.load_corpus(tmp_path / "talks.jsonl").splits.values()
    assert sum(len(split.speakers) for split in splits) == sum(
        len(talk["turns"]) for talk in exports["talks"]
    )


def test_trl_trains_on_both_exports_as_they_are_and_its_dpo_loss_is_ours(exports, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    import transformers

    base, other = (
        tiny_llama(tmp_path / name, seed, max_position_embeddings=1024) for seed, name in enumerate("ab")
    )
    talks, pairs = (
        datasets.load_dataset("json", data_files=str(tmp_path / f"{n}.jsonl"), cache_dir=tmp_path)["train"]
        for n in ("talks", "pairs")
    )
    options = {
        "output_dir": tmp_path / "o",
        "use_cpu": True,
        "bf16": False,
        "max_steps": 1,
        "report_to": [],
        "save_strategy": "no",
    }
    assert math.isfinite(
        trl.SFTTrainer(str(base), trl.SFTConfig(**options), train_dataset=talks).train().training_loss
    )

    # Our reply ends at its stop token, so the template must not add a newline that TRL would score too.
    tokeniser = transformers.AutoTokenizer.from_pretrained(base)
    tokeniser.chat_template = tokeniser.chat_template.replace("<|im_end|>\n", "<|im_end|>")
    for folder in (base, other):
        tokeniser.save_pretrained(folder)
    own, reference = (transformers.AutoModelForCausalLM.from_pretrained(folder) for folder in (base, other))
    theirs = trl.DPOTrainer(
        own, reference, trl.DPOConfig(**options, beta=0.03), train_dataset=pairs, processing_class=tokeniser
    )
    expected = theirs.compute_loss(theirs.model, theirs.data_collator(list(theirs.train_dataset))).item()
    model, entries = (
        rejoinder.load_model(f"hf:{base}", "cpu"),
        [e for (e,) in read_logs(tmp_path / "pairs.jsonl", True, None)],
    )
    batch = (
        model.context([e.history for e in entries]),
        model.vocabulary.encode(r for e in entries for r in e.replies),
    )
    ours = OfflineTrainer(
        model.policy, lambda _: LoggedBatch(*batch, None), None, None, LearnSettings(beta=0.03)
    )
    ours.reference = rejoinder.load_model(f"hf:{other}", "cpu").policy
    assert (
        ours.losses(None).mean().item() == pytest.approx(expected, rel=1e-4)
        and abs(expected - math.log(2)) > 0.01
    )


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Hi", "chosen": "Good", "rejected": "Bad"},
        {"Prompt": chat("Hi"), "Chosen": chat("", "Good")[1:], "rejected": chat("", "Bad")[1:]},
        {"prompt": "Hi", "chosen": chat("Hi", "Good"), "rejected": chat("Hi", "Bad")},
        {"chosen": "\n\nHuman: Hi\n\nAssistant: Good", "rejected": "\n\nHuman: Hi\n\nAssistant: Bad"},
    ],
)
def test_preference_files_of_each_kind_read_alike(tmp_path, record):
    ((entry,),) = read_logs(write_lines(tmp_path / "p.jsonl", [record]), True, None)
    assert (entry.history, entry.replies) == (["Hi"], ["Good", "Bad"])


@pytest.mark.parametrize(
    "record",
    [
        {"context": ["Hi"], "reply": "Good", "reward": 2},
        {"prompt": "Hi", "completion": "Good", "score": 2},
        {"messages": chat("Hi", "Good", "Bye"), "score": 2},
        {"turns": [{"text": "Hi"}, {"text": "Good", "reward": 2}, {"text": "Bye"}]},
    ],
)
def test_scored_files_of_each_kind_read_alike(tmp_path, record):
    ((entry,),) = read_logs(write_lines(tmp_path / "p.jsonl", [record]), False, None)
    assert (entry.history, entry.replies, entry.score) == (["Hi"], ["Good"], 2)


@pytest.mark.parametrize("objective", ["dpo", "weighted"])
def test_each_objective_moves_the_policy_to_the_better_reply(cli, hred, tmp_path, objective):
    records = [{"prompt": prompt, "chosen": "Thank you.", "rejected": "No."} for prompt in PROMPTS]
    if objective == "weighted":
        records = [
            {"context": [p], "reply": r, "score": s}
            for p in PROMPTS
            for r, s in (("Thank you.", 9), ("No.", 7))
        ]
    options = (
        "--objective",
        objective,
        "--steps",
        30,
        "--batch",
        8,
        "--learning-rate",
        0.005,
        "--micro-batches",
        2,
    )
    assert (
        cli(
            "learn",
            hred,
            "--logs",
            write_lines(tmp_path / "l.jsonl", records),
            *options,
            "--out",
            tmp_path / "m",
        ).status
        == 0
    )

    def margin(model):
        context = model.context([["How much are they?"]] * 2)
        return (
            -model.policy.log_probs(context, model.vocabulary.encode(["Thank you.", "No."], context.device))
            .sum(1)
            .diff()
            .item()
        )

    before, after = (margin(rejoinder.load_model(path)) for path in (hred, tmp_path / "m"))
    if objective == "weighted":
        assert after == pytest.approx(2, abs=1)  # the log of the ratio of the two weights
    else:
        assert after > max(1, before + 1)
        assert read_curves(tmp_path / "m")["validation/loss"][0] == pytest.approx(math.log(2), abs=1e-3)
    assert cli("report", tmp_path / "m", "--out", tmp_path / "r.html").status == 0
    (tmp_path / "c.jsonl").write_text(
        "".join(
            json.dumps({"split": "test" if i else "train", "turns": [p, "Thank you."]}) + "\n"
            for i, p in enumerate(PROMPTS)
        )
    )
    assert "Every test dialogue" in cli("evaluate", tmp_path / "m", "--corpus", tmp_path / "c.jsonl").err


@pytest.mark.parametrize(
    ("records", "objective", "message"),
    [
        (
            [{"prompt": "a", "chosen": "b", "rejected": "c"}, {"prompt": "a"}],
            "dpo",
            'line 2: DPO needs "chosen"',
        ),
        ([{"chosen": ["a", "b"], "rejected": ["c", "d"]}], "dpo", "differ only there"),
        (
            [{"context": "a", "reply": "b", "score": "high"}],
            "weighted",
            "line 1: a score must be a finite number",
        ),
        ([{"turns": ["a", "b"]}] * 5, "weighted", "0 usable lines"),
        ([{"turns": ["a", "b"], "score": 1}] * 5, "weighted", "same score"),
    ],
)
def test_bad_logs_are_named(hred, tmp_path, records, objective, message):
    with pytest.raises(RejoinderError, match=message):
        rejoinder.learn(
            hred, write_lines(tmp_path / "l.jsonl", records), tmp_path / "m", LearnSettings(objective)
        )


def test_weights_and_explained_variance_equal_their_formulas():
    scores = np.array([1.0, 2.0, 6.0])
    expected = np.exp(scores / scores.std() / 2)
    assert reward_weights(1e6 * scores + 3, 2) == pytest.approx(expected / expected.mean())
    values, returns = torch.randn(2, 5, 4, generator=torch.Generator().manual_seed(0))
    mask = torch.arange(4) < torch.tensor([1, 4, 2, 3, 4])[:, None]
    assert explained_variance(values, returns, mask) == pytest.approx(
        1 - ((returns - values)[mask].var() / returns[mask].var()).item(), rel=1e-5
    )
    assert explained_variance(values, returns * 0 + 3, mask) is None
