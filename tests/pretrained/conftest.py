import pytest
from tiny_models import tiny_gpt2, tiny_llama

import rejoinder

pytest.importorskip("peft")


def tiny_bloom(folder, like):
    """Its attention has biases for distance, so it cannot take the fast way."""
    import torch
    import transformers

    tokeniser = transformers.AutoTokenizer.from_pretrained(like)
    torch.manual_seed(0)
    config = transformers.BloomConfig(
        vocab_size=len(tokeniser), hidden_size=32, n_layer=2, n_head=4, initializer_range=0.2
    )
    transformers.BloomForCausalLM(config).save_pretrained(folder)
    tokeniser.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hf")
    llama = tiny_llama(folder / "llama", max_position_embeddings=512)
    made = {"llama": llama, "gpt2": tiny_gpt2(folder / "gpt2"), "bloom": tiny_bloom(folder / "bloom", llama)}
    return {name: f"hf:{path}" for name, path in made.items()}


@pytest.fixture(scope="session")
def adapted(bases, tmp_path_factory):
    settings = rejoinder.PretrainSettings(
        steps=12, batch_tokens=300, learning_rate=0.02, max_tokens=8, lora_rank=4
    )
    return rejoinder.pretrain(
        "starter", tmp_path_factory.mktemp("lm") / "m", settings, init=bases["llama"]
    ).directory
