"""How a corpus is read, cleaned and split."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CorpusSettings:
    """How a corpus is read, cleaned and split."""

    label: str | None = None
    """The label set or table column to condition on. By default "act", if the corpus has it."""
    format: str | None = None
    """Recognised by default. One of: dialogues, messages, table, text, parlai, whatsapp, subtitles, opus,
    callhome, chat, convokit, cornell, dailydialog, dealornodeal."""
    encoding: str | None = None
    """The text encoding of the files, such as utf-8 or cp1252. Detected by default."""
    text_column: str | None = None
    """Tables: the column that holds the utterance, or the response of a pair."""
    context_column: str | None = None
    """Tables: the column that holds what the response answers."""
    dialogue_column: str | None = None
    """Tables: the column that says which dialogue a row belongs to."""
    speaker_column: str | None = None
    """Tables: the column that says who speaks."""
    order_column: str | None = None
    """Tables: the column of turn numbers."""
    split_column: str | None = None
    """Tables: the column that says train, validation or test."""
    source_column: str | None = None
    """Tables: the column that names the film or call, whose dialogues stay in one split."""
    dialogue_turns: int | None = None
    """Cut dialogues to at most this many turns; 0 never cuts. By default subtitles and unbroken plain
    text are cut to 4, and other formats are left whole."""
    silence_seconds: float = 10.0
    """Subtitles: a longer silence starts a new dialogue."""
    fold_turns: bool = True
    """Join a speaker's consecutive turns in transcripts, tables and chat logs, unless their labels differ."""
    drop_punctuation: bool = False
    """Keep only words."""
    augment: bool = False
    """Deal or No Deal: add copies of each training dialogue in which books, hats and balls change places,
    and copies with other values, from which only the picks are learnt."""
    held_out_share: float = 0.1
    """The share that goes to validation, and again to test, where the corpus gives no splits."""
    split_seed: int = 0
    """Decides which sources are held out."""
