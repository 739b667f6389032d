import json
import os
import shutil
import sys

import pytest
import torch
from tiny_models import tiny_classifier, tiny_gpt2, tiny_llama

from rejoinder.agents.pretrained import hub
from rejoinder.agents.pretrained.hub import CLASSIFIER, load_pretrained
from rejoinder.errors import RejoinderError

transformers = pytest.importorskip("transformers")


@pytest.fixture
def llama(tmp_path):
    return tiny_llama(tmp_path / "llama")


def configure(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("make", [tiny_llama, tiny_gpt2])
def test_a_folder_loads_quietly_under_its_absolute_path(make, tmp_path, monkeypatch, capfd):
    folder = make(tmp_path / "model")
    monkeypatch.setenv("HOME", str(tmp_path))
    capfd.readouterr()
    loaded = load_pretrained("~/model", dtype=torch.bfloat16)
    assert capfd.readouterr() == ("", "")
    assert loaded.name == str(folder) and loaded.network.dtype == torch.bfloat16
    assert loaded.tokeniser.decode(loaded.tokeniser.encode("Héllo there")) == "Héllo there"


def test_a_revision_survives_a_copy_but_not_new_weights(llama, tmp_path):
    revision = load_pretrained(str(llama)).revision
    copy = shutil.copytree(llama, tmp_path / "copy")
    (copy / "README.md").write_text("notes")
    assert load_pretrained(str(copy), revision=revision).revision == revision
    tiny_llama(copy, seed=1)
    with pytest.raises(RejoinderError, match="have changed since"):
        load_pretrained(str(copy), revision=revision)


def test_unsuitable_models_are_refused(llama, tmp_path):
    with pytest.raises(RejoinderError, match=r"not a causal language model: it is an encoder \(bert\)"):
        load_pretrained(str(tiny_classifier(tmp_path / "bert")))
    with pytest.raises(RejoinderError, match=r"score\.weight, which would be left random"):
        load_pretrained(str(llama), CLASSIFIER)
    transformers.T5Config().save_pretrained(tmp_path / "t5")
    with pytest.raises(RejoinderError, match="it is an encoder-decoder"):
        load_pretrained(str(tmp_path / "t5"))
    with pytest.raises(RejoinderError, match=r"has no config\.json"):
        load_pretrained(str(tmp_path))
    with pytest.raises(RejoinderError, match="is not a folder"):
        load_pretrained(str(tmp_path / "absent"))


def test_a_model_without_its_tokeniser_is_refused(tmp_path):
    for file in tiny_gpt2(tmp_path).glob("tokenizer*"):
        file.unlink()
    with pytest.raises(RejoinderError, match="no tokeniser"):
        load_pretrained(str(tmp_path))


@pytest.mark.parametrize("pointer", [None, "config", "index"])
def test_pickled_weights_are_never_read(llama, pointer):
    weights = load_pretrained(str(llama)).network.state_dict()
    name = "adapter_model.bin" if pointer else "pytorch_model.bin"
    torch.save(weights, llama / name)
    (llama / "model.safetensors").unlink()
    if pointer == "config":
        configure(llama, transformers_weights=name)
    if pointer == "index":
        index = {"metadata": {}, "weight_map": dict.fromkeys(weights, name)}
        (llama / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(RejoinderError, match="safetensors"):
        load_pretrained(str(llama))


def test_code_beside_the_weights_is_never_run(llama, tmp_path):
    (llama / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    configure(llama, model_type="own", auto_map={"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"})
    with pytest.raises(RejoinderError, match="needs code of its own"):
        load_pretrained(str(llama))
    assert not (tmp_path / "ran").exists()


def test_a_config_cannot_choose_the_attention_code(llama):
    configure(llama, attn_implementation="eager", _attn_implementation="eager")
    assert load_pretrained(str(llama)).network.config._attn_implementation == "sdpa"


def test_memory_is_checked_before_loading(llama):
    configure(llama, hidden_size=2**18, intermediate_size=2**20)
    with pytest.raises(RejoinderError, match=r"need \d+\.\d GB of memory, but only"):
        load_pretrained(str(llama))


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(RejoinderError, match=r"pip install 'rejoinder\[transformers\]'"):
        load_pretrained("owner/model")


def test_no_network(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(RejoinderError, match="not downloaded, and the Hugging Face hub cannot be reached"):
        load_pretrained("owner/model")


@pytest.mark.skipif(
    not os.environ.get("REJOINDER_TEST_DOWNLOADS"), reason="REJOINDER_TEST_DOWNLOADS is not set"
)
def test_a_hub_model_is_pinned_and_then_needs_no_network(monkeypatch):
    name = "distilbert/distilgpt2"
    revision = load_pretrained(name).revision
    assert len(revision) == 40 and hub.current_revision(name) == revision
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert load_pretrained(name, revision=revision).revision == revision
