"""Tiny random Hugging Face models, built from configs without the network. Each returns its folder."""

import pytest
import torch

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
TEXT = [
    "Hello, how are you today? I am fine, thank you. And you?",
    "What would you like to do this evening? Let's go to the cinema.",
    "That is a good idea. I don't know. Yes, please! No, I am sorry.",
    "system user assistant question inform directive commissive 0 1 2 3 4 5 6 7 8 9",
]


def _transformers():
    return pytest.importorskip("transformers")


def _byte_pairs(special):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokeniser = Tokenizer(models.BPE())
    tokeniser.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokeniser.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=384, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokeniser.train_from_iterator(TEXT, trainer)
    return tokeniser


def _save(folder, kind, config, tokeniser, seed):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        kind(config).save_pretrained(folder)
    tokeniser.save_pretrained(folder)
    return folder


def _llama(template, changes):
    transformers = _transformers()
    tokeniser = transformers.PreTrainedTokenizerFast(
        tokenizer_object=_byte_pairs(["<|endoftext|>", "<|im_start|>", "<|im_end|>"]),
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=template,
    )
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    # Large weights, so that the context makes a difference that a test can see.
    sizes |= {"num_key_value_heads": 2, "max_position_embeddings": 256, "initializer_range": 0.2}
    ids = {"vocab_size": len(tokeniser), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return transformers.LlamaConfig(**sizes | ids | {"tie_word_embeddings": True} | changes), tokeniser


def tiny_llama(folder, seed=0, template=CHATML, **config):
    """Rotary positions, grouped queries and a ChatML template. `config` changes its LlamaConfig."""
    return _save(folder, _transformers().LlamaForCausalLM, *_llama(template, config), seed)


def tiny_reward_model(folder, seed=0, **config):
    """A Llama with a chat template and one output, as TRL's reward trainer leaves it."""
    kind = _transformers().LlamaForSequenceClassification
    return _save(folder, kind, *_llama(CHATML, {"num_labels": 1} | config), seed)


def tiny_gpt2(folder, seed=0, **config):
    """Learned positions, no chat template and no pad token."""
    transformers, end = _transformers(), "<|endoftext|>"
    tokeniser = transformers.PreTrainedTokenizerFast(
        tokenizer_object=_byte_pairs([end]), bos_token=end, eos_token=end
    )
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256, "initializer_range": 0.2}
    ids = {"vocab_size": len(tokeniser), "bos_token_id": 0, "eos_token_id": 0}
    made = transformers.GPT2Config(**sizes | ids | config)
    return _save(folder, transformers.GPT2LMHeadModel, made, tokeniser, seed)


def tiny_classifier(folder, seed=0, labels=("negative", "positive"), **config):
    """A BERT that reads one text or a pair."""
    transformers = _transformers()
    from tokenizers.processors import TemplateProcessing

    pieces = _byte_pairs(["[PAD]", "[CLS]", "[SEP]"])
    pieces.post_processor = TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[("[CLS]", 1), ("[SEP]", 2)],
    )
    tokeniser = transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces,
        pad_token="[PAD]",
        cls_token="[CLS]",
        sep_token="[SEP]",
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
    )
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    sizes |= {"max_position_embeddings": 128, "initializer_range": 0.2, "vocab_size": len(tokeniser)}
    made = transformers.BertConfig(**sizes | {"id2label": dict(enumerate(labels))} | config)
    return _save(folder, transformers.BertForSequenceClassification, made, tokeniser, seed)
