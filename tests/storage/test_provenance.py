"""No model is scored on dialogues that it was trained on."""

import json
import shutil

import pytest

import rejoinder
from rejoinder import CorpusSettings, EvaluateSettings, PretrainSettings, RejoinderError, TrainSettings

BRIEF = PretrainSettings(width=16, embedding=16, steps=2)
PERPLEXITY = EvaluateSettings(measure="perplexity")


def write_corpus(path, numbers=range(100), **fields):
    records = [{"turns": [f"ask {i}", f"answer {i}", f"thanks {i}"], **fields} for i in numbers]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def dialogues(corpus, name):
    split = corpus.splits[name]
    return set(split.texts(split.dialogue_offsets[:-1]))


def as_format_2(directory):
    card = json.loads((directory / "model.json").read_text())
    del card["files"]["trained-on.safetensors"]
    (directory / "trained-on.safetensors").unlink()
    (directory / "model.json").write_text(json.dumps(card | {"format": 2}))
    return directory


@pytest.fixture
def seeded(tmp_path):
    corpus = write_corpus(tmp_path / "c.jsonl")
    return rejoinder.pretrain(corpus, tmp_path / "a", BRIEF, reading=CorpusSettings(split_seed=3)).directory


def test_recorded_options_hold_for_a_moved_corpus_however_it_is_given(cli, seeded, tmp_path):
    expected = rejoinder.evaluate(seeded, PERPLEXITY)["models"]
    moved = (tmp_path / "c.jsonl").rename(tmp_path / "elsewhere.jsonl")
    for corpus in (moved, str(moved), rejoinder.load_corpus(moved)):
        assert rejoinder.evaluate(seeded, PERPLEXITY, corpus=corpus)["models"] == expected
    command = ("evaluate", seeded, "--measure", "perplexity", "--corpus", moved, "--json")
    assert json.loads(cli(*command).out)["models"][0]["perplexity"] == expected[0]["perplexity"]
    tuned = rejoinder.train(seeded, tmp_path / "t", TrainSettings(("length",), steps=1), corpus=moved)
    assert tuned.card.corpus.reading.split_seed == 3
    # Even an option's default overrides, and what that lets into test is left out.
    trained = dialogues(rejoinder.load_corpus(moved, CorpusSettings(split_seed=3)), "train")
    leaked = len(dialogues(rejoinder.load_corpus(moved), "test") & trained)
    assert json.loads(cli(*command, "--split-seed", 0).out)["trained_dialogues_left_out"] == leaked > 0


def test_options_of_one_file_do_not_spoil_another(tmp_path):
    rows = "".join(f"{i},ask {i}\n{i},caf\xe9 {i}\n" for i in range(50))
    (tmp_path / "t.csv").write_bytes(f"id,said\n{rows}".encode("cp1252"))
    reading = CorpusSettings(text_column="said", dialogue_column="id", encoding="cp1252", held_out_share=0.2)
    model = rejoinder.pretrain(tmp_path / "t.csv", tmp_path / "m", BRIEF, reading=reading)
    results = rejoinder.evaluate(
        model, PERPLEXITY, corpus=write_corpus(tmp_path / "o.jsonl", range(200, 300))
    )
    assert results["pairs"] == 2 * 20


@pytest.mark.parametrize("prepare", [lambda directory: directory, as_format_2], ids=["format 3", "format 2"])
def test_every_compared_models_training_dialogues_are_left_out(cli, seeded, tmp_path, prepare):
    corpus = tmp_path / "c.jsonl"
    first = rejoinder.pretrain(corpus, tmp_path / "b", BRIEF).directory
    test = dialogues(rejoinder.load_corpus(corpus), "test")
    clean = test - dialogues(rejoinder.load_corpus(corpus, CorpusSettings(split_seed=3)), "train")
    results = rejoinder.evaluate([first, prepare(seeded)], PERPLEXITY)
    assert (results["pairs"], results["trained_dialogues_left_out"]) == (2 * len(clean), len(test - clean))
    assert (
        f"trained on them: {len(test - clean)} dialogues"
        in cli("evaluate", first, seeded, "--measure", "perplexity").out
    )
    assert rejoinder.evaluate([first, seeded], PERPLEXITY.changed(split="train"))["pairs"] == 160


def test_every_stage_of_training_counts(seeded, tmp_path):
    new = write_corpus(tmp_path / "new.jsonl", range(500, 540))
    adapted = rejoinder.pretrain(new, tmp_path / "b", PretrainSettings(steps=1), init=seeded)
    settings = TrainSettings(("length",), steps=1, prompts=2, on_collapse="continue")
    tuned = rejoinder.train(adapted, tmp_path / "t", settings)
    first = dialogues(rejoinder.load_corpus(tmp_path / "c.jsonl", CorpusSettings(split_seed=3)), "train")
    leaky = write_corpus(
        tmp_path / "leaky.jsonl", sorted(int(text.split()[1]) for text in first), split="test"
    )
    leaky.write_text(
        leaky.read_text() + write_corpus(tmp_path / "x", range(900, 920), split="train").read_text()
    )
    with pytest.raises(RejoinderError, match="Every test dialogue"):
        rejoinder.evaluate(tuned, PERPLEXITY, corpus=leaky)


def test_a_changed_corpus_is_described_and_cannot_leak(cli, seeded, tmp_path):
    old = as_format_2(shutil.copytree(seeded, tmp_path / "old"))
    trained = dialogues(rejoinder.load_corpus(tmp_path / "c.jsonl", CorpusSettings(split_seed=3)), "train")
    changed = write_corpus(tmp_path / "c.jsonl", range(30, 200))
    changed.write_text(changed.read_text().replace("thanks", "cheers"))
    test = dialogues(rejoinder.load_corpus(changed, CorpusSettings(split_seed=3)), "test")
    result = cli("evaluate", seeded, "--measure", "perplexity", "--json")
    assert "words no longer occur in it, such as thanks" in result.err
    assert json.loads(result.out)["pairs"] == 2 * len(test - trained)
    refused = cli("evaluate", old, "--measure", "perplexity")
    assert refused.status == 1 and "--assume-held-out" in refused.err
    assert cli("evaluate", old, "--measure", "perplexity", "--assume-held-out").status == 0


def test_perplexities_of_other_vocabularies_are_not_tested(cli, seeded, tmp_path):
    options = {"reading": CorpusSettings(split_seed=3)}
    same = rejoinder.pretrain(tmp_path / "c.jsonl", tmp_path / "same", BRIEF.changed(seed=1), **options)
    fewer = rejoinder.pretrain(
        tmp_path / "c.jsonl", tmp_path / "fewer", BRIEF.changed(max_words=5), **options
    )
    entries = rejoinder.evaluate([seeded, same, fewer], PERPLEXITY)["models"]
    assert ["perplexity" in entry["p_values"] for entry in entries] == [False, True, False]
    assert "not tested for fewer" in cli("evaluate", seeded, fewer.directory, "--measure", "perplexity").out


def test_intervals_resample_whole_dialogues(tmp_path):
    """Saying each dialogue's reply over and over adds no evidence, so the interval must not shrink."""
    model = rejoinder.pretrain(
        "starter", tmp_path / "m", BRIEF.changed(policy="hred", context_turns=1, steps=30)
    )
    words, widths = model.words.words, []
    for times in (1, 25):
        records = [
            {"split": "test" if i else "train", "turns": [words[7 * i + 9]] * (times + 1)} for i in range(40)
        ]
        (tmp_path / "c.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        entry = rejoinder.evaluate(model, PERPLEXITY, corpus=tmp_path / "c.jsonl")["models"][0]
        low, high = entry["intervals"]["perplexity"]
        widths.append(high / low)
    assert widths[1] == pytest.approx(widths[0], rel=0.02) and widths[0] > 1.1


def test_labels_that_only_test_has_are_reported(cli, tmp_path):
    def record(i):
        act = "novel" if i < 3 else "ab"[i % 2]
        split = "test" if i < 10 else "validation" if i < 20 else "train"
        return {
            "split": split,
            "turns": [{"text": f"ask {i}", "act": "a"}, {"text": f"answer {i}", "act": act}],
        }

    (tmp_path / "c.jsonl").write_text("".join(json.dumps(record(i)) + "\n" for i in range(60)))
    model = rejoinder.pretrain(tmp_path / "c.jsonl", tmp_path / "m", BRIEF.changed(max_tokens=3))
    out = cli("evaluate", model.directory, "--measure", "replies", "--runs", 1).out
    assert "leaves out 3 replies whose label never occurs in train: novel" in out


def test_a_report_never_shows_old_figures_under_a_retrained_model(finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    assert "Comparison" in (before := (run / "report.html").read_text()) and "commonest three words" in before
    rejoinder.train(run / "pretrained", run / "tuned", TrainSettings(("length",), steps=1), overwrite=True)
    rejoinder.write_report(run, run / "report.html", overwrite=True)
    page = (run / "report.html").read_text()
    assert "Comparison" not in page and "trained again: tuned" in page
