"""A pretrained model's weights. Every policy made from it shares them, and none changes them."""

import copy
import re
from collections.abc import Mapping
from functools import cached_property, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rejoinder.agents.pretrained import attention, linear
from rejoinder.agents.pretrained.hub import load_pretrained
from rejoinder.agents.pretrained.subwords import Subwords
from rejoinder.errors import RejoinderError
from rejoinder.runtime.devices import has_bfloat16
from rejoinder.runtime.terminal import log

MOST_TOKENS = 4096
"""No context is longer than this, whatever the model could read."""


class Base:
    def __init__(self, name: str, revision: str | None) -> None:
        self.dtype = torch.bfloat16 if has_bfloat16("cpu") else torch.float32
        network, self.tokeniser, self.name, self.revision = load_pretrained(
            name, revision=revision, dtype=self.dtype
        )
        self._networks = {(self.dtype, torch.device("cpu")): network.requires_grad_(False)}
        self.vocabulary, self.config = Subwords(self.tokeniser, network), network.config.get_text_config()
        # Within a sliding window, attention is plain attention.
        limits = (getattr(self.config, key, None) for key in ("max_position_embeddings", "sliding_window"))
        self.window: int = min(filter(None, [*limits, MOST_TOKENS]))
        self.latest: dict[tuple[object, ...], attention.Cache] = {}
        """The last cache that a policy filled, by what its states below the adapter depend on."""

    def __deepcopy__(self, memo: object) -> "Base":
        return self

    def network(self, dtype: torch.dtype | None = None, device: torch.device | None = None) -> Any:
        """transformers' own model, which must not be changed."""
        key = (dtype or self.dtype, device or torch.device("cpu"))
        if key not in self._networks:
            loaded = load_pretrained(self.name, revision=self.revision, dtype=key[0]).network
            self._networks[key] = loaded.requires_grad_(False).to(key[1])
        return self._networks[key]

    def view(self, dtype: torch.dtype | None = None, device: torch.device | None = None) -> Any:
        """A model of its own over the same weights."""
        network = self.network(dtype, device)
        return copy.deepcopy(network, {id(weight): weight for weight in network.parameters()})

    @cached_property
    def packed(self) -> dict[int, linear.Packed]:
        return linear.pack(self.network()) if self.dtype is torch.bfloat16 else {}

    @cached_property
    def is_fast(self) -> bool:
        """Whether our attention gives the model's own logits, which it cannot where a model has recurrent
        layers, biases for distance, or a step of its own after the output layer."""
        tokens = self.vocabulary.template.prompt([("user", "Is it far from here?")])[-16:]
        sequences = [tokens, tokens[:3] + tokens[:2:-1]]
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            exact = self.network()(torch.tensor(sequences), use_cache=False).logits.flatten(0, 1).float()
            try:
                whole, top = (attention.use_tree_attention(self.view(), 1, only) for only in (False, True))
                (cache := attention.Cache(whole, self.window)).fill(sequences)
                states = attention.last_states(whole, sequences, [len(tokens)] * 2, self.window, cache, top)
                error = (whole.get_output_embeddings()(states).float() - exact).norm()
                close = (
                    error
                    < (1e-3 if self.dtype is torch.float32 else 0.1) * (exact - exact.mean(1, True)).norm()
                )
                if close and len(cache.kept) == 2 * self.config.num_hidden_layers + 1:
                    return True
            except (AttributeError, LookupError, RuntimeError, StopIteration, TypeError, ValueError):
                pass
        log.info("%s cannot share the tokens of its prompts, so it takes a slower way.", self.name)
        return False

    def lora_config(self, rank: int, layers: int) -> Any:
        """For every linear map in the top `layers` layers."""
        try:
            from peft import LoraConfig
        except ImportError:
            raise RejoinderError(
                f"hf:{self.name} needs PEFT: pip install 'rejoinder[transformers]'."
            ) from None
        first, kinds = self.config.num_hidden_layers - layers, {}
        for name, module in self.network().named_modules():
            number = re.search(r"\.(\d+)\.", name)
            if number and int(number[1]) >= first and type(module).__name__ in ("Linear", "Conv1D"):
                kinds[name] = type(module).__name__
        transposed = "Conv1D" in kinds.values()
        return LoraConfig(
            r=rank,
            lora_alpha=2 * rank,
            target_modules=list(kinds),
            fan_in_fan_out=transposed,
            task_type="CAUSAL_LM",
        )


@lru_cache(maxsize=4)
def open_base(name: str, revision: str) -> Base:
    return Base(name, revision)


def is_downloaded(name: str, revision: str) -> bool:
    if not find_spec("peft"):
        return False
    from huggingface_hub import try_to_load_from_cache

    if Path(name).is_absolute():
        return Path(name).is_dir()
    return isinstance(try_to_load_from_cache(name, "config.json", revision=revision), str)


def with_lora(view: Any, config: Any) -> Any:
    from peft import inject_adapter_in_model

    try:
        inject_adapter_in_model(config, view)
    except ValueError as error:
        raise RejoinderError(f"PEFT cannot adapt this model. Pretrain with --lora-rank 0. {error}") from error
    for module in view.modules():
        if hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = False  # autocast would only cast it back
    return view.eval()


def use_weights(view: Any, weights: Mapping[str, nn.Parameter]) -> Any:
    """Puts `weights` in the places that they are named for, and in any place that is tied to one of those."""
    replaced = {id(view.get_parameter(name)): weight for name, weight in weights.items()}
    for name, old in list(view.named_parameters(remove_duplicate=False)):
        owner, _, own = name.rpartition(".")
        setattr(view.get_submodule(owner), own, replaced.get(id(old), old))
    return view
