import base64
import json
import re
import shutil
from html import escape
from xml.etree import ElementTree

import pytest

import rejoinder
from rejoinder.metrics.control import confusion, control_report
from rejoinder.reports import charts
from rejoinder.reports.page import write_report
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
        assert f"<td>{model['perplexity']:.2f}</td>" in page
        assert "[{:.3f}, {:.3f}]".format(*model["intervals"]["control_any"]) in page
    assert [page.count(f'class="{kind}"') for kind in ("confusion", "curves", "chat")] == [2, 3, 12]
    assert page.count('class="term">discriminator') == 48
    assert "synthetic and model-written" in page
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)"', page))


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
        assert len(widths) == 5 and all(widths)
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
