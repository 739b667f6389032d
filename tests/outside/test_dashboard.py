import json
import re
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data
from tensorboard.plugins.text.text_plugin import text_array_to_html

from rejoinder import TrainSettings, load_model, train
from rejoinder.corpora.vocabulary import WordVocabulary
from rejoinder.reports import dashboard
from rejoinder.runtime.board import Board, read_curves


def loaded(directory):
    """By TensorBoard's own reader."""
    return EventAccumulator(str(directory), {"scalars": 0}).Reload()


@pytest.fixture(scope="module")
def run(finished_run, tmp_path_factory):
    """A moved run, logged to twice."""
    run = shutil.copytree(finished_run, tmp_path_factory.mktemp("board") / "run")
    for _ in range(2):
        dashboard.log_model(load_model(run / "tuned"))
        dashboard.log_evaluation(json.loads((run / "results.json").read_text()) | {"directory": str(run)})
    return run


def test_late_additions_neither_purge_nor_double_steps(run):
    events, card = loaded(run / "tuned"), load_model(run / "tuned").card
    assert [event.step for event in events.Scalars("reward/total")] == list(range(1, 11))
    events = loaded(*(run / "tuned").glob("final-*"))
    (final,), (control,) = events.Scalars("final/perplexity"), events.Scalars("test_split/control_any")
    # HParams opens on the first five columns, and has only those of these runs.
    assert all(tag.startswith("final/") for tag in sorted(events.Tags()["scalars"])[:4])
    assert "test_split/control_beam_5" in events.Tags()["scalars"]
    assert final.value == read_curves(run / "tuned")["validation/perplexity"][card.steps_kept]
    results = json.loads((run / "results.json").read_text())
    assert control.value == pytest.approx(results["models"][1]["control_any"])
    assert len(events.Images("evaluation/confusion")) == 1


def test_hparams_hold_the_weights_and_settings(run):
    content = loaded(*(run / "tuned").glob("final-*")).PluginTagToContent("hparams")[SESSION_START_INFO_TAG]
    values = parse_session_start_info_plugin_data(content).hparams
    for name, term in load_model(run / "tuned").card.job["terms"].items():
        assert values[f"Weight/{name}"].number_value == term["weight"]
    assert (values["steps"].number_value, values["env"].string_value) == (10, "token")


def test_a_replaced_model_has_a_row_under_another_name(run, tmp_path):
    out = shutil.copytree(run / "tuned", tmp_path / "m")
    (before,) = out.glob("final-*")
    train(run / "pretrained", out, TrainSettings(("length",), steps=1, prompts=2), overwrite=True)
    (after,) = out.glob("final-*")
    assert after != before and "test_split/perplexity" not in read_curves(after)


def test_every_chart_of_the_layout_has_one_tag_and_every_tag_is_documented(run):
    *_, event = (
        EventAccumulator(str(run / "tuned"), {"tensors": 0}).Reload().Tensors("custom_scalars__config__")
    )
    layout, own = Layout.FromString(event.tensor_proto.string_val[0]), read_curves(run / "tuned")
    charts = {chart.title: chart.multiline.tag for category in layout.category for chart in category.chart}
    assert {"reward_raw/length", "reward_raw/overuse", "phrase_share/question, real"} <= charts.keys()
    assert all(
        [tag for tag in own if re.match(pattern, tag)] == [title] for title, (pattern,) in charts.items()
    )
    assert "validation/perplexity" not in read_curves(run / "pretrained")
    tags = {tag for folder in run.glob("*ed/**/") for tag in read_curves(folder)}
    manual = (Path(__file__).parents[2] / "docs" / "tensorboard.md").read_text()
    known = [re.sub("[A-Z]+", ".+", name) for name in re.findall(r"`(\w+/[\w-]+)`", manual)]
    assert [tag for tag in tags if not any(re.fullmatch(name, tag) for name in known)] == []


def test_the_projector_gets_the_commonest_words_with_harmless_labels(hred, tmp_path, monkeypatch):
    monkeypatch.setattr(dashboard, "PROJECTED_WORDS", 50)
    model = load_model(shutil.copytree(hred, tmp_path / "model"))
    words = model.vocabulary.words
    model.policy.vocabulary = WordVocabulary(["<img onerror=x>", "a\tb\nc", *words[2:]])
    model = replace(model, words=model.vocabulary)
    dashboard.log_model(model)
    config = (model.directory / "projector_config.pbtxt").read_text()
    vectors, labels = (model.directory / path for path in re.findall(r'_path: "(.*)"', config))
    assert str(tmp_path) not in config
    lines = labels.read_text().splitlines()
    assert len(lines) == 50 and lines[7] == words[7] and not set("<>\t") & set("".join(lines))
    (index,) = model.vocabulary.ids([words[7]])
    assert np.loadtxt(vectors)[7] == pytest.approx(
        model.policy.output.embedding.table()[index].tolist(), abs=1e-3
    )


def test_curves_are_read_as_tensorboard_reads_them(tmp_path):
    for first, last in ((0, 9), (4, 6)):
        with closing(Board(tmp_path, first)) as board:
            for step in range(first, last):
                board.scalars({"a": step + first / 8}, step)
    theirs = {event.step: event.value for event in loaded(tmp_path).Scalars("a")}
    assert read_curves(tmp_path) == {"a": theirs} == {"a": {0: 0, 1: 1, 2: 2, 3: 3, 4: 4.5, 5: 5.5}}
    newest = sorted(tmp_path.iterdir())[-1]
    newest.write_bytes(newest.read_bytes()[:-9])
    assert list(read_curves(tmp_path)["a"]) == [0, 1, 2, 3, 4]


def test_text_is_not_markdown(tmp_path):
    with closing(Board(tmp_path)) as board:
        board.text("t", "# **a** <b>x</b>\r![i](p.png)\n\n[l](q)", 0)
    (event,) = loaded(tmp_path).Tensors("t/text_summary")
    html = text_array_to_html(np.array(event.tensor_proto.string_val[0]), enable_markdown=True)
    assert set(re.findall(r"<(\w+)", html)) == {"pre", "code"} and "**a**" in html
