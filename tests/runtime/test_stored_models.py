import errno
import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

import rejoinder
from rejoinder import Decoding, PretrainSettings, RejoinderError
from rejoinder.runtime.board import read_curves
from rejoinder.runtime.checkpoint import load_checkpoint, save_checkpoint
from rejoinder.runtime.files import digest
from rejoinder.runtime.workspace import locked
from rejoinder.settings.helper_models import helper_plan
from rejoinder.storage.helpers import backward_model
from rejoinder.storage.provenance import ModelCorpus

FORMAT_1 = Path(__file__).parent.parent / "fixtures" / "format-1"
BRIEF = PretrainSettings(width=16, embedding=16, steps=2)


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(FORMAT_1, tmp_path / "copy"))


def write_corpus(path, word):
    path.write_text(
        "".join(json.dumps({"turns": [f"hello {i}", f"{word} {i % 5}"]}) + "\n" for i in range(40))
    )
    return path


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_model_of_each_format_opens_and_says_what_it_was_taught(version):
    model = rejoinder.load_model(FORMAT_1.with_name(f"format-{version}"))
    assert model.card.format == version
    replies = [model.reply("Tea or coffee?", act, Decoding("greedy")) for act in ("inform", "question")]
    assert replies == ["I like tea.", "Is it hot?"]
    assert not torch.equal(model.supervised().readout.weight, model.policy.readout.weight)


def test_a_model_of_format_4_keeps_its_role_and_games():
    card = rejoinder.load_model(FORMAT_1.with_name("format-4")).card
    assert card.role == "host" and card.games["After"][0]["chosen"].keys() == {"receiver"}


def test_runs_interrupted_under_format_2_go_on_from_their_checkpoints(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1.with_name("interrupted-2"), tmp_path / "runs"))
    write_corpus(Path("c.jsonl"), "yes")
    for command in (
        "pretrain --corpus c.jsonl --width 8 --embedding 8 --layers 1 --steps 4 --out pretraining",
        "train start --reward length --steps 4 --prompts 2 --on-collapse continue --out tuning",
    ):
        result, out = cli(*command.split()), command.split()[-1]
        assert result.status == 0, result.err
        assert list(read_curves(Path(out))["loss/supervised"]) == [3, 4]
        assert rejoinder.load_model(out).card.format == 4


@pytest.mark.parametrize(
    ("size", "name"), [("small", "5b9835d290ba"), ("medium", "4e1fa3e5413b"), ("paper", "c70aed8508f7")]
)
def test_the_helpers_stored_beside_format_1_models_are_still_found(size, name):
    plans = [
        helper_plan(role, size)
        for role in ("backward", "classifier", "discriminator", "implicit-discriminator")
    ]
    assert digest([[shape.record(), asdict(schedule)] for shape, schedule in plans]) == name


@pytest.mark.parametrize("name", ["model.json", "vocabulary.json", "weights.safetensors"])
def test_a_truncated_or_missing_file_is_named(copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:-9])
    with pytest.raises(RejoinderError, match=f"{name} is damaged or truncated"):
        rejoinder.load_model(copy)
    (copy / name).unlink()
    with pytest.raises(RejoinderError, match=name):
        rejoinder.load_model(copy)


def test_a_newer_format_asks_for_an_upgrade(copy):
    (copy / "model.json").write_text(json.dumps({"format": 5}))
    with pytest.raises(RejoinderError, match=r"format version 5.*Upgrade"):
        rejoinder.load_model(copy)


def test_a_moved_model_simulates_without_its_corpus_and_imports_no_plugin(cli, tmp_path):
    corpus, plugin, mark = (
        write_corpus(tmp_path / "c.jsonl", "yes"),
        tmp_path / "plugin.py",
        tmp_path / "imported",
    )
    plugin.write_text(f"open({str(mark)!r}, 'w').close()\ndef own(history, reply):\n    return len(reply)\n")
    settings = rejoinder.TrainSettings((f"{plugin}:own", "stock-phrases"), steps=1, prompts=2)
    rejoinder.train(rejoinder.pretrain(corpus, tmp_path / "a", BRIEF), tmp_path / "b", settings)
    for path in (corpus, mark):
        path.unlink()
    plugin.write_text(plugin.read_text() + "\n")
    shutil.rmtree(tmp_path / "a")
    moved = (tmp_path / "b").rename(tmp_path / "moved")
    assert json.loads(cli("simulate", moved, "--dialogues", 3, "--json").out)["dialogues"] == 3
    assert cli("chat", moved, stdin="hello\n").out.startswith("bot: ")
    assert not mark.exists()
    assert "Say where it is with --corpus" in cli("evaluate", moved).err


def test_simulating_a_model_moved_without_its_helpers_trains_none(cli, finished_run, tmp_path):
    moved = shutil.copytree(finished_run / "tuned", tmp_path / "moved")
    result = cli("simulate", moved, "--dialogues", 2, "--json")
    assert set(json.loads(result.out)["rewards"]) == {
        "total",
        "coherence",
        "overuse",
        "overuse-2",
        "catchphrase",
        "length",
    }
    assert "name them with --reward: discriminator" in result.err
    assert not list(moved.glob("helpers/*"))


def test_a_result_is_never_overwritten_unasked_and_other_files_never_at_all(tmp_path, cpu_only):
    corpus, out = write_corpus(tmp_path / "c.jsonl", "yes"), tmp_path / "m"
    first = rejoinder.pretrain(corpus, out, BRIEF).card.files
    with pytest.raises(RejoinderError, match=r"seed was 0, now 1.*--overwrite"):
        rejoinder.pretrain(corpus, out, BRIEF.changed(seed=1))
    assert rejoinder.load_model(out).card.files == first
    (out / "notes.txt").write_text("mine")
    assert rejoinder.pretrain(corpus, out, BRIEF.changed(seed=1), overwrite=True).card.files != first
    assert rejoinder.pretrain(corpus, out, BRIEF, overwrite=True).card.files == first
    assert (out / "notes.txt").read_text() == "mine"
    with pytest.raises(RejoinderError, match="holds other files"):
        rejoinder.pretrain(corpus, tmp_path, BRIEF, overwrite=True)


def test_two_commands_cannot_write_one_directory(tmp_path):
    with locked(tmp_path / "m"), pytest.raises(RejoinderError, match="Another command is writing"):
        rejoinder.pretrain("starter", tmp_path / "m", BRIEF)


def test_a_helper_is_reused_until_its_corpus_changes(tmp_path):
    corpus = write_corpus(tmp_path / "c.jsonl", "yes")
    model = rejoinder.pretrain(corpus, tmp_path / "m", BRIEF)

    def helpers():
        backward_model(ModelCorpus(model))
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("m/helpers/*/weights.safetensors")}

    first = helpers()
    assert len(first) == 1
    assert helpers() == first
    write_corpus(corpus, "no")
    assert len(helpers()) == 2


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    state = {"step": 1, "parts": {0: [torch.arange(3), None, {"betas": [0.9, 0.98]}]}}
    save_checkpoint(tmp_path / "c", state)

    def half(path, data, write=Path.write_bytes):
        write(path, data[: len(data) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", half)
    with pytest.raises(RejoinderError, match="No space left"):
        save_checkpoint(tmp_path / "c", {"step": 2})
    loaded = load_checkpoint(tmp_path / "c")
    assert (loaded["step"], loaded["parts"][0][0].tolist(), loaded["parts"][0][1:]) == (
        1,
        [0, 1, 2],
        state["parts"][0][1:],
    )
    assert [path.name for path in tmp_path.iterdir()] == ["c"]
