import base64
import json
import re
import shutil
from html import escape
from xml.etree import ElementTree

import pytest

import rejoinder
from rejoinder.experiments.report import write_report
from rejoinder.metrics.control import confusion, control_report
from rejoinder.reports import charts
from rejoinder.reports.comparison import comparison
from rejoinder.reports.transcripts import transcripts
from rejoinder.rewards.catalogue import parse_terms
from rejoinder.storage.mixtures import build_mixture
from rejoinder.storage.provenance import ModelCorpus
from rejoinder.trainers.loop import Trainer

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script> {{7*7}} $\\bad{$'
FEW = {"steps": 3, "prompts": 4, "supervised_tokens": 100}


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """A model whose dialogues, labels, words and folder all hold markup."""
    folder = tmp_path_factory.mktemp("marked")
    lines = [
        {"turns": [{"text": f"hello {n} <u> & co", "act": MARKUP}, {"text": f"<u> bye {n}", "act": "日本語"}]}
        for n in range(60)
    ]
    (folder / "corpus.jsonl").write_text("\n".join(map(json.dumps, lines)))
    settings = rejoinder.PretrainSettings(width=16, embedding=16, steps=5, max_tokens=6)
    start = rejoinder.pretrain(folder / "corpus.jsonl", folder / "start", settings)
    return rejoinder.train(start, folder / "<i>tuned", rejoinder.TrainSettings(reward=("length",), **FEW))


def test_a_run_shows_its_figures_with_intervals(finished_run, tmp_path, cli):
    assert cli("report", finished_run, finished_run / "tuned", "--out", tmp_path / "r.html").status == 0
    page = (tmp_path / "r.html").read_text()
    for model in json.loads((finished_run / "results.json").read_text())["models"]:
        assert f"<b>{model['perplexity']:.2f}</b>" in page
        assert "[{:.3f}, {:.3f}]".format(*model["intervals"]["control_any"]) in page
    assert [page.count(f'class="{kind}"') for kind in ("confusion", "chat")] == [2, 12]
    assert all(
        text in page
        for text in ("perplexity ↓", "Surprise at each word", "On 200 replies × 2 runs", "not in train:")
    )
    assert page.count('class="term">discriminator') == 48
    assert "synthetic and model-written" in page
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)"', page))


def test_lone_models_share_a_table_and_their_charts_and_are_told_apart(hred, tmp_path):
    for target in (3, 30):
        rejoinder.train(
            hred,
            tmp_path / str(target) / "tuned",
            rejoinder.TrainSettings((f"length(target={target})",), **FEW),
        )
    write_report(tmp_path, tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert page.count('class="models"') == page.count('alt="Reward a reply, in training"') == 1
    assert all(
        text in page for text in ("3/tuned", "30/tuned", "1 × length(target=3)", "1 × length(target=30)")
    )


def test_self_play_transcripts_run_to_their_end_with_the_terms_of_training(hred, tmp_path):
    settings = rejoinder.TrainSettings(
        ("reuse(memory=300)",), env="dialogue", own_prompts=0.9, temperature=0.3, **FEW
    )
    talk = transcripts(rejoinder.train(hred, tmp_path, settings))
    dialogues = [dialogue for column in talk.columns.values() for dialogue in column]
    assert all(dialogue["stop"] != "cap" or len(dialogue["turns"]) == 21 for dialogue in dialogues)
    assert all(dialogue["turns"][1]["terms"]["reuse"] < 0 for dialogue in dialogues)


def test_a_gain_and_a_loss_look_different_and_a_huge_figure_stays_short():
    first = {"perplexity": 30.0, "reuse": 0.8, "p_values": {}, "intervals": {}, "unseen": {}}
    second = first | {"perplexity": 4e17, "reuse": 0.5, "p_values": {"perplexity": 0.001, "reuse": 0.01}}
    rows = [
        row
        for rows in comparison({"models": [first, second], "pairs": 9, "openers": 7}).values()
        for row in rows
    ]
    found = [(row["on"], *(row["cells"][1][key] for key in ("value", "change", "verdict"))) for row in rows]
    assert found == [
        ("9 replies", "4.00e+17", "+4.00e+17", "worse"),
        ("7 dialogues", "0.500", "-0.300", "better"),
    ]


def test_the_terms_shown_are_the_rewards_of_those_turns(marked):
    talk = transcripts(marked)
    for dialogue in talk.columns["After"]:
        for turn in dialogue["turns"][1:]:
            reward = build_mixture(parse_terms("length"), ModelCorpus(marked))
            expected = reward(marked.context([["hi"]]), marked.vocabulary.encode([turn["text"]])).total.item()
            assert turn["terms"] == {"length": pytest.approx(expected, abs=1e-4)}


def test_nothing_is_imported_or_trained(finished_run, tmp_path, monkeypatch):
    model = shutil.copytree(finished_run / "tuned", tmp_path / "lone")
    (tmp_path / "plug.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    card = json.loads((model / "model.json").read_text())
    card["job"]["settings"]["reward"] = [f"{tmp_path / 'plug.py'}:mine", "implicit-discriminator", "length"]
    card["job"]["terms"] = {name: {"weight": 1} for name in ("mine", "implicit-discriminator", "length")}
    (model / "model.json").write_text(json.dumps(card))
    monkeypatch.setattr(Trainer, "train", None)
    write_report([model], tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "trains nothing: mine, implicit-discriminator." in page and 'class="term">length' in page
    assert not (tmp_path / "imported").exists()


def test_a_model_whose_corpus_has_gone_still_talks(marked, tmp_path):
    model = shutil.copytree(marked.directory, tmp_path / "moved")
    card = json.loads((model / "model.json").read_text())
    card["corpus"]["name"] = str(tmp_path / "gone.jsonl")
    (model / "model.json").write_text(json.dumps(card))
    write_report([model], tmp_path / "r.html")
    assert (tmp_path / "r.html").read_text().count('class="bubble"') == 30


def test_mistakes_are_named_and_no_page_is_replaced(cli, hred, tmp_path):
    out = tmp_path / "r.html"
    assert "no such folder" in cli("report", tmp_path / "missing", "--out", out).err
    assert "at least one" in cli("report", "--out", out).err
    (tmp_path / "sweep.json").write_text('{"job": {}}')
    assert "has not finished" in cli("report", tmp_path, "--out", out).err
    (tmp_path / "sweep.json").write_text('{"mixtures": [1]}')
    assert "damaged" in cli("report", tmp_path, "--out", out).err
    assert not out.exists()
    assert cli("report", hred, "--out", out).status == 0
    assert "already exists" in cli("report", hred, "--out", out).err
    assert cli("report", hred, "--out", out, "--overwrite").status == 0 and "bubble" in out.read_text()


@pytest.mark.filterwarnings("error")
def test_labels_stay_text_in_plots():
    names = ["$\\bad{$ <b>", "日本語\x1b"]
    figure = charts.confusion(control_report(confusion([0, 0, 0, 0, 1], [0, 1, 1, 1, 1], 2), names))
    drawing = ElementTree.fromstring(base64.b64decode(charts.svg(figure).partition(",")[2]))
    texts = [node.text for node in drawing.iter("{http://www.w3.org/2000/svg}text")]
    assert {"$\\bad{$ <b>", "日本語\\x1b"} <= set(texts)
    assert [text for text in texts if text.endswith("%")] == ["25%", "75%", "0%", "100%"]
    assert charts.pixels(figure).shape[2] == 3


@pytest.fixture(scope="module")
def marked_page(marked, finished_run, tmp_path_factory):
    out = tmp_path_factory.mktemp("page") / "report.html"
    with pytest.MonkeyPatch.context() as patch:
        # The tokeniser spaces markup out, so an opener is the way to get it into a bubble whole.
        patch.setattr("rejoinder.reports.transcripts._openers", lambda _: [MARKUP])
        write_report([marked.directory, finished_run], out)
    return out


def test_markup_is_escaped(marked_page):
    page = marked_page.read_text()
    assert "<script" not in page and "<i>tuned" not in page and escape("<i>tuned") in page


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_in_a_browser_it_needs_no_network_and_markup_stays_text(marked_page):
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        quiet = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        # Without the page's own policy, so that the escaping is tested alone.
        page, requests = browser.new_page(offline=True, bypass_csp=True), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(marked_page.as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [marked_page.as_uri()]
        assert page.title().startswith("<i>tuned")
        assert page.locator(".bubble").first.inner_text() == MARKUP
        assert page.locator(".label").first.inner_text().removeprefix("asked for: ") in (MARKUP, "日本語")
        assert page.locator("script, .turn img, u").count() == 0
        widths = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
        assert len(widths) > 20 and all(widths)
        light = page.evaluate("getComputedStyle(document.body).backgroundColor")
        page.set_viewport_size({"width": 390, "height": 800})
        page.emulate_media(color_scheme="dark")
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light
        assert page.eval_on_selector_all(
            "td, img", "all => all.every(one => one.getBoundingClientRect().right <= 390)"
        )
        assert page.eval_on_selector_all(
            "img.curves", "all => all.every(one => one.width == one.naturalWidth)"
        )
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
