"""An instruction-tuned Hugging Face model as the other speaker. Needs the `transformers` extra.

rejoinder simulate MODEL examples/flan_partner.py:reply --dialogues 3 --turns 4
"""

import re

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

NAME = "google/flan-t5-small"
tokeniser, network = AutoTokenizer.from_pretrained(NAME), AutoModelForSeq2SeqLM.from_pretrained(NAME)


def reply(history: list[str]) -> str:
    """Any function from the turns so far, oldest first, to the next one can be a partner."""
    turns = [f"{'AB'[index % 2]}: {text}" for index, text in enumerate(history)]
    prompt = " ".join(["Write the next line of this conversation.", *turns[-6:], f"{'AB'[len(turns) % 2]}:"])
    # A model this small tends to echo its prompt unless it is forbidden to.
    ids = network.generate(
        **tokeniser(prompt, return_tensors="pt"),
        min_new_tokens=3,
        max_new_tokens=24,
        encoder_no_repeat_ngram_size=3,
    )
    text = tokeniser.decode(ids[0], skip_special_tokens=True)
    return re.sub(r"^\w+:", "", text).strip() or "Go on."  # without a speaker's tag
