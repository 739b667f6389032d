"""The `export` job: a tuned language model as a folder that transformers, or PEFT, loads without us."""

import copy
import json
import tempfile
from pathlib import Path
from typing import Any

import torch

from rejoinder.agents.pretrained.base import use_weights
from rejoinder.agents.pretrained.policy import PretrainedPolicy
from rejoinder.errors import RejoinderError
from rejoinder.runtime.arguments import checks_arguments
from rejoinder.runtime.files import read_record, remove, write_json, writing
from rejoinder.storage.model import Model, ModelSource, open_model

RECORD = "rejoinder-export.json"
"""Lists the files that were exported, which are all that another export may replace."""


@checks_arguments
def export(model: ModelSource, out: str | Path, *, adapter: bool = False, overwrite: bool = False) -> None:
    """The whole model, in float32 and with its adapter merged in, or else just the `adapter`. Either has the
    tokeniser, a chat template that takes the `label`, the settings of greedy decoding, and a model card."""
    model, out = open_model(model, "cpu"), Path(out).expanduser()
    if not isinstance(policy := model.policy, PretrainedPolicy):
        raise RejoinderError(
            f"{model.directory} was not made from hf:NAME, so transformers could not load it."
        )
    if adapter and not policy.shape.lora_rank:
        raise RejoinderError(f"Every weight of {model.directory} was tuned, so it has no adapter to export.")
    earlier = read_record(out / RECORD).get("exported", [])
    if out.is_file() or (not earlier and any(out.glob("[!.]*"))):
        raise RejoinderError(f"{out} holds other files. Choose a new or empty folder for --out.")
    if earlier and not overwrite:
        raise RejoinderError(f"{out} already holds an export. Choose another --out, or pass --overwrite.")
    with writing(out / RECORD), tempfile.TemporaryDirectory(prefix=".", dir=out) as scratch:
        _network(policy, adapter).save_pretrained(scratch)
        _generation(policy).save_pretrained(scratch)
        tokeniser = copy.deepcopy(policy.base.tokeniser)
        tokeniser.chat_template = _template(policy)
        tokeniser.save_pretrained(scratch)
        Path(scratch, "README.md").write_text(_card(model, policy, adapter), encoding="utf-8")
        made = sorted(path.name for path in Path(scratch).iterdir())
        for name in (name for name in made if name not in earlier and (out / name).exists()):
            raise RejoinderError(
                f"{out / name} was not exported by rejoinder, and would be replaced. Move it away."
            )
        write_json(out / RECORD, {"exported": sorted({*made, *earlier})})
        for name in made:
            Path(scratch, name).replace(out / name)
        for path in (path for path in out.iterdir() if path.name in set(earlier) - set(made)):
            remove(path)
        write_json(out / RECORD, {"exported": made})


def _network(policy: PretrainedPolicy, adapter: bool) -> Any:
    from peft import get_peft_model

    network = copy.deepcopy(policy.base.network(torch.float32))
    weights = {
        name: torch.nn.Parameter(weight.detach().cpu()) for name, weight in policy.named_weights.items()
    }
    if not policy.shape.lora_rank:
        return use_weights(network, weights)
    revision = None if Path(policy.base.name).is_absolute() else policy.base.revision
    adapted = get_peft_model(network, copy.deepcopy(policy.lora), revision=revision)
    use_weights(adapted.base_model.model, weights)
    return adapted if adapter else adapted.merge_and_unload()


def _generation(policy: PretrainedPolicy) -> Any:
    from transformers import GenerationConfig

    subwords = policy.base.vocabulary
    return GenerationConfig(
        max_new_tokens=policy.max_tokens,
        eos_token_id=subwords.stops,
        pad_token_id=subwords.stops[0],
        begin_suppress_tokens=subwords.stops,
        suppress_tokens=subwords.banned or None,
    )


def _template(policy: PretrainedPolicy) -> str:
    """The model's own, and then the label; by default the commonest."""
    template = policy.base.vocabulary.template
    if policy.label_prior is None:
        return template.source
    usual, (before, after) = policy.labels[int(policy.label_prior.argmax())], template.label("\0").split("\0")
    before, usual, after = (json.dumps(text, ensure_ascii=False) for text in (before, usual, after))
    start = f"{{{{ {before} ~ (label | default({usual})) ~ {after} }}}}"
    # Jinja drops a template's last newline, which would now be in the middle.
    return template.source.removesuffix("\n") + "{% if add_generation_prompt %}" + start + "{% endif %}"


def _card(model: Model, policy: PretrainedPolicy, adapter: bool) -> str:
    base = Path(policy.base.name).name if Path(policy.base.name).is_absolute() else policy.base.name
    facts = {
        "base_model": base,
        "revision": policy.base.revision,
        "corpus": Path(model.card.corpus.name).name or None,
        "labels": model.labels,
        "stages": [
            {"command": job["command"], "steps": job["settings"].get("steps")}
            | {"rewards": {name: term["weight"] for name, term in job.get("terms", {}).items()}}
            for job in (*model.card.earlier_jobs, model.card.job)
            if job["command"] != "download"
        ],
        "collapsed": bool(model.card.collapse),
    }
    loader = "AutoPeftModelForCausalLM" if adapter else "AutoModelForCausalLM"
    label = f", label={model.labels[0]!a}" if model.labels else ""
    # Indented, so that nothing in a name or a label is read as Markdown.
    listing = "\n".join(f"    {key}: {json.dumps(value)}" for key, value in facts.items())
    return f"""---
library_name: {"peft" if adapter else "transformers"}
base_model: {json.dumps(base)}
pipeline_tag: text-generation
---

# A dialogue agent trained with rejoinder

{listing}

The licences of the base model and of the corpus both apply to it. Nobody has checked what it says for truth
or safety. To get its greedy reply:

    from {"peft" if adapter else "transformers"} import {loader}
    from transformers import AutoTokenizer, GenerationConfig

    model, tokenizer = {loader}.from_pretrained(FOLDER), AutoTokenizer.from_pretrained(FOLDER)
    messages = [{{"role": "user", "content": "Any plans for tonight?"}}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt"{label})
    ids = model.generate(**prompt, generation_config=GenerationConfig.from_pretrained(FOLDER))
    print(tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True).strip())
"""
