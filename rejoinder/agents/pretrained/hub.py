"""Loading a model by name, as data only: no code from the hub is run, and nothing is unpickled."""

import copy
import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rejoinder.errors import RejoinderError

CAUSAL_LM, CLASSIFIER = "AutoModelForCausalLM", "AutoModelForSequenceClassification"
_KINDS = {CAUSAL_LM: "a causal language model", CLASSIFIER: "a text classifier or reward model"}
# The files that decide what a model computes. A README or a training log may change freely.
_MODEL_FILES = (
    *("*.safetensors", "*.safetensors.index.json", "config.json", "*.jinja", "chat_template.json"),
    *("tokenizer*", "vocab*", "merges.txt", "*.model", "special_tokens_map.json", "added_tokens.json"),
)


class Pretrained(NamedTuple):
    network: Any  # a transformers.PreTrainedModel, on the CPU and in eval mode
    tokeniser: Any
    name: str  # the hub's name, or a folder's absolute path
    revision: str  # the hub's commit, or a digest of the folder's files


def load_pretrained(
    name: str, auto_class: str = CAUSAL_LM, revision: str | None = None, dtype: torch.dtype = torch.float32
) -> Pretrained:
    """`auto_class` names one of transformers' classes. `revision` is from an earlier `Pretrained`."""
    name = locate(name)
    with _loading(name) as transformers:
        revision = _revision(name, revision)
        source = _source(name, revision)
        config = _config(name, auto_class, source)
        _check_memory(name, _count(config, auto_class), dtype)
        _check_shards(name, config, source["revision"])
        tokeniser = transformers.AutoTokenizer.from_pretrained(name, **source)
        # Without its files, transformers makes a tokeniser that knows only its special tokens.
        if len(tokeniser) <= len(tokeniser.added_tokens_decoder) + 1:
            raise RejoinderError(f"hf:{name} has no tokeniser. Save one beside the weights.")
        network, report = getattr(transformers, auto_class).from_pretrained(
            name,
            config=config,
            dtype=dtype,
            use_safetensors=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # refused below, where the weights can be named
            **source,
        )
    if absent := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
        raise RejoinderError(
            f"hf:{name} is not {_KINDS.get(auto_class, auto_class)}: it has no weights that fit "
            f"{', '.join(absent[:3])}{' and others' * (len(absent) > 3)}, which would be left random."
        )
    return Pretrained(network.eval(), tokeniser, name, revision)


def current_revision(name: str) -> str:
    """The revision that `load_pretrained` would load now."""
    name = locate(name)
    with _loading(name):
        return _revision(name, None)


def locate(name: str) -> str:
    """A folder's absolute path, or else the name as it stands. As in transformers, a folder comes first."""
    if not name.strip():
        raise RejoinderError("hf: needs a name or a folder, such as hf:HuggingFaceTB/SmolLM2-135M-Instruct.")
    path = Path(name).expanduser()
    if path.is_dir():
        return str(path.resolve())
    if path.is_absolute() or path.exists() or name.startswith(".") or name.count("/") > 1:
        raise RejoinderError(f"hf:{name} is not a folder, nor a Hugging Face name such as owner/model.")
    return name


def _revision(name: str, wanted: str | None) -> str:
    if not Path(name).is_absolute():
        from huggingface_hub import hf_hub_download

        # The cache keeps each commit's files in a folder of that name. A cached commit needs no network.
        return Path(hf_hub_download(name, "config.json", revision=wanted)).parent.name
    if not Path(name, "config.json").is_file():
        raise RejoinderError(f"hf:{name} has no config.json, so it is not a model that transformers saved.")
    files = sorted({file for pattern in _MODEL_FILES for file in Path(name).glob(pattern) if file.is_file()})
    found = _digest(tuple((file, (stat := file.stat()).st_size, stat.st_ctime_ns) for file in files))
    if wanted not in (None, found):
        raise RejoinderError(
            f"The files in {name} have changed since this model was made from them (their digest was "
            f"{wanted}, and is now {found}). Restore them, or train again."
        )
    return found


@lru_cache
def _digest(files: tuple[tuple[Path, int, int], ...]) -> str:
    """Sizes and times are only the cache's key, so a copy of the folder has the same digest."""
    whole = hashlib.sha256()
    for path, *_ in files:
        with path.open("rb") as file:
            whole.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()[:16]


def _source(name: str, revision: str) -> dict[str, Any]:
    return {"revision": None if Path(name).is_absolute() else revision, "trust_remote_code": False}


def _config(name: str, auto_class: str, source: dict[str, Any]) -> Any:
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, **source)
    # A config may name kernels on the hub, which transformers would fetch and run.
    config._attn_implementation = config._experts_implementation = None
    kind, problem = config.model_type, None
    if getattr(config, "quantization_config", None):
        raise RejoinderError(f"hf:{name} is quantised. Name the model that it was made from.")
    if auto_class == CAUSAL_LM and getattr(config, "is_encoder_decoder", False):
        problem = f"it is an encoder-decoder ({kind})"
    elif auto_class == CAUSAL_LM and type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        problem = None if getattr(config, "is_decoder", False) else f"it is an encoder ({kind})"
    elif type(config) not in getattr(transformers, auto_class)._model_mapping:
        problem = f"transformers has no {auto_class} for its architecture ({kind})"
    if problem:
        raise RejoinderError(f"hf:{name} is not {_KINDS.get(auto_class, auto_class)}: {problem}.")
    return config


def _check_shards(name: str, config: Any, revision: str | None) -> None:
    """A config or an index can point at a pickle, even when transformers is asked for safetensors."""
    from transformers.utils import cached_file

    def find(file: str) -> str | None:
        return cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)

    files = [getattr(config, "transformers_weights", None) or "model.safetensors"]
    if index := find(files[0] if files[0].endswith(".index.json") else "model.safetensors.index.json"):
        files = list(json.loads(Path(index).read_bytes())["weight_map"].values())
    if find("adapter_config.json"):
        raise RejoinderError(f"hf:{name} holds a PEFT adapter. Merge it into its base model first.")
    if not all(file.endswith(".safetensors") and find(file) for file in set(files)):
        raise RejoinderError(
            f"hf:{name} has no weights in safetensors format, or they are not all downloaded. "
            "Other formats are pickles, which can run code, so they are never loaded."
        )


def _count(config: Any, auto_class: str) -> int:
    import transformers

    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        network = getattr(transformers, auto_class).from_config(
            copy.deepcopy(config), trust_remote_code=False
        )
    return sum(weight.numel() for weight in network.parameters())


def free_memory() -> int:
    """In bytes, within a container's limit if there is one."""
    import psutil

    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no limit reads "max"
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return free


def _check_memory(name: str, weights: int, dtype: torch.dtype) -> None:
    if (needed := weights * dtype.itemsize) > (free := free_memory()):
        raise RejoinderError(
            f"hf:{name} has {weights:,} weights, which need {needed / 1e9:.1f} GB of memory, but only "
            f"{free / 1e9:.1f} GB is free. Choose a smaller model."
        )


@contextmanager
def _loading(name: str) -> Iterator[Any]:
    """Gives transformers, silenced but for the hub's download bars, and words its errors for the user."""
    if not (find_spec("transformers") and find_spec("psutil")):
        raise RejoinderError(f"hf:{name} needs transformers: pip install 'rejoinder[transformers]'.")
    import transformers

    loggers = {log: log.level for log in map(logging.getLogger, ("transformers", "huggingface_hub"))}
    hook = transformers.logging.set_tqdm_hook(
        lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True})
    )
    for log in loggers:
        log.setLevel(logging.CRITICAL)
    try:
        yield transformers
    except RejoinderError:
        raise
    except Exception as error:
        raise RejoinderError(f"hf:{name} {_cause(error)}") from error
    finally:
        transformers.logging.set_tqdm_hook(hook)
        for log, level in loggers.items():
            log.setLevel(level)


def _cause(error: BaseException) -> str:
    from huggingface_hub import errors

    chain = [error]
    while (cause := chain[-1].__cause__) and cause not in chain:
        chain.append(cause)
    statuses = {getattr(getattr(link, "response", None), "status_code", None) for link in chain}
    log_in = "log in with `hf auth login`, or set HF_TOKEN."
    missing = f"was not found on the Hugging Face hub, and is not a folder. If it is private, {log_in}"
    causes = {
        errors.GatedRepoError: f"is gated. Accept its terms on its Hugging Face page, then {log_in}",
        errors.RevisionNotFoundError: "no longer has the revision that this model was made from.",
        errors.RepositoryNotFoundError: missing,
        errors.HFValidationError: missing,
        errors.RemoteEntryNotFoundError: f"{missing} It must have a config.json.",
        errors.LocalEntryNotFoundError: missing
        if statuses & {401, 403, 404}
        else "is not downloaded, and the Hugging Face hub cannot be reached. Check the network and "
        "HF_HUB_OFFLINE, or give a folder.",
    }
    for kind, words in causes.items():
        if any(isinstance(link, kind) for link in chain):
            return words
    if "trust_remote_code" in str(error):
        return "needs code of its own, which is never run. Choose an architecture that transformers has."
    return f"could not be loaded. {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
