import pytest

from rejoinder.corpora.readers.callhome import speech
from rejoinder.corpora.tokeniser import tokenise
from rejoinder.errors import RejoinderError

CALL = """# Language: eng

1.00 2.50 A: %uh, is &Rosa {cough} in?
2.60 3.00 B: [static]
3.10 4.00 A: or ((maybe)) she left
for the day
4.20 5.00 B1: she's at the @YMCA. [[faint]]
"""
CHAT = """@UTF8
@Begin
@Participants:\tMOT Mother, CHI Child
*MOT:\twhere 's the
\tred ball ? \x15100_900\x15
%mor:\tpro|where
*CHI:\t0 .
*CHI:\t<under> [>] xxx there &=laughs &*MOT:mhm .
*CHI:\tI ca n't reach +...
@End
"""


@pytest.mark.parametrize(
    ("marked", "words"),
    [
        ("((soon)) , {{fine}}, [um]", "soon , fine , um"),
        ("a {laugh} b [door] c [/door] d [[sung]] e (( )) f -- g", "a b c d e f g"),
        ("<French ((bon)) &Paris (( ))> then", "bon paris then"),
        ("#both at once# //to the cat// +libary+ **blorp**", "both at once to the cat libary blorp"),
        ("**uh**m. %er @NATO tomor- well-known", "uhm . er nato tomor well-known"),
    ],
)
def test_callhome_marks(marked, words):
    assert tokenise(speech(marked)) == words.split()


def test_callhome_lines_wrap_and_fold(read):
    call = read("call.txt", CALL)
    assert call.texts == [["uh , is rosa in ? or maybe she left for the day", "she's at the ymca ."]]
    assert call.column("speaker") == [["A", "B1"]]
    assert call.corpus.report.read["utterances"] == 4
    assert (call.noted("skipped", "utterances"), call.noted("folded", "utterances")) == (1, 1)
    assert len(read("call.txt", CALL, fold_turns=False).texts[0]) == 3


def test_a_broken_callhome_line_is_named(read):
    with pytest.raises(RejoinderError, match=r"call\.txt, line 8: expected `start end"):
        read("call.txt", CALL + "6.00 B: no end time\n")


@pytest.mark.parametrize("name", ["play.cha", "play.txt"])
def test_chat_keeps_only_what_was_said(read, name):
    play = read(name, CHAT)
    assert play.texts == [["where's the red ball ?", "under there . i can't reach ..."]]
    assert play.column("speaker") == [["MOT", "CHI"]]


def test_a_broken_chat_line_is_named(read):
    with pytest.raises(RejoinderError, match=r"play\.cha, line 7"):
        read("play.cha", CHAT.replace("*CHI:\t0", "CHI 0"))


@pytest.mark.parametrize(
    "line",
    [
        "so we go . •10_900•",
        'so we go . \x15%snd:"a"_10_900\x15',
        "+≈ ⌈2so⌉2 ⁎we⁎ ∬go::∬ ⇘ . 10_900",
        "∙hhh ◉so◉ (0.4) §w:e§ ∮go∮= .",
        "&{l=laughs Ϋso we &}l=laughs ⁇go⁇ ∞ .",
    ],
)
def test_chat_bullets_and_conversation_analysis_marks(read, line):
    assert read("a.cha", f"*AAA:\t{line}\n*BBB:\tyes .\n").written == [["so we go .", "yes ."]]


def test_a_talkbank_folder(save, load):
    save("bank/0metadata.cdc", "@UTF8\nTitle:\tPlay\n")
    folder = save("bank/play.cha", CHAT.replace("%mor", "*:\t(1.5)\n\tmore\n%mor")).parent
    assert load(folder).column("speaker") == [["MOT", "CHI"]]
