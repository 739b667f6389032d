import json
import os
from pathlib import Path

import pytest

import rejoinder
from rejoinder.runtime.board import read_curves
from rejoinder.runtime.plugins import load_object

EXAMPLES = Path(__file__).parents[2] / "examples"

downloads = pytest.mark.skipif(
    os.environ.get("REJOINDER_TEST_DOWNLOADS") != "1", reason="REJOINDER_TEST_DOWNLOADS is not 1"
)


def scores(cli, model, reward, replies, folder):
    lines = [json.dumps({"context": ["How was it?"], "reply": reply}) for reply in replies]
    (folder / "in.jsonl").write_text("\n".join(lines))
    result = cli("score", model, "--input", folder / "in.jsonl", "--reward", f"{EXAMPLES}/{reward}")
    assert result.status == 0, result.err
    return [json.loads(line)["reward"] for line in result.out.splitlines()]


def test_polite(cli, hred, tmp_path):
    replies = ["Thank you.", "Please, please, sorry.", "That displeases me."]
    assert scores(cli, hred, "polite.py:polite=2", replies, tmp_path) == [2, 2, 0]


def test_the_secret_word_is_a_sound_task_and_the_manual_shows_it():
    found = rejoinder.check_task(f"{EXAMPLES}/secret_word.py:SecretWord")
    assert found["rewards"]["hinter"] == [0, 1] and found["figures"] == ["success", "told"]
    source = (EXAMPLES / "secret_word.py").read_text()
    assert source[source.index("class ") :] in (EXAMPLES.parent / "docs" / "tasks.md").read_text()


def test_stable_baselines_raises_the_reward(hred):
    pytest.importorskip("stable_baselines3")
    before, after = load_object(f"{EXAMPLES}/sb3_ppo.py:main")(str(hred), steps=2048)
    assert after > before + 0.15


def test_a_custom_policy_learns_the_language_and_then_the_reward(hred, tmp_path):
    before, after = load_object(f"{EXAMPLES}/custom_policy.py:main")(tmp_path, pretraining=200, tuning=20)
    assert before["perplexity"] < len(rejoinder.load_model(hred).vocabulary) / 10
    assert after["tokens_sampled"] > before["tokens_sampled"] + 0.5
    assert "from rejoinder." not in (EXAMPLES / "custom_policy.py").read_text()


def test_the_pipeline(tmp_path, capsys):
    load_object(f"{EXAMPLES}/pipeline.py:main")(tmp_path, pretraining=10, tuning=2)
    assert "very busy" in capsys.readouterr().out
    assert list(read_curves(tmp_path / "tuned")["reward_raw/asks"]) == [1, 2]
    assert "Before tuning" in (tmp_path / "report.html").read_text()


@downloads
def test_sentiment(cli, hred, tmp_path):
    pytest.importorskip("transformers")
    replies = ["It was wonderful, I loved every minute of it.", "Awful."]
    good, bad = scores(cli, hred, "sentiment.py:Sentiment", replies, tmp_path)
    assert good > 0.9 and bad < 0.1
    assert scores(cli, hred, "sentiment.py:Sentiment", replies[1:], tmp_path) == pytest.approx(
        [bad], abs=1e-4
    )
    reward = f"{EXAMPLES}/sentiment.py:Sentiment(label=NEGATIVE)"
    assert (
        cli("train", hred, "--reward", reward, "--steps", 2, "--prompts", 2, "--out", tmp_path / "t").status
        == 0
    )


@downloads
def test_an_instruction_tuned_partner(hred):
    pytest.importorskip("transformers")
    settings = rejoinder.SimulateSettings(turns=2, early_stop=False)
    partner = f"{EXAMPLES}/flan_partner.py:reply"
    (dialogue,) = rejoinder.simulate(hred, partner, settings, openers=["What shall we cook tonight?"])
    *history, theirs = (turn["text"] for turn in dialogue["turns"])
    letters = [list(filter(str.isalpha, text.lower())) for text in (theirs, load_object(partner)(history))]
    assert letters[0] == letters[1] and theirs != "Go on."
