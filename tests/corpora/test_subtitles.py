import gzip
import zipfile

import pytest

from rejoinder.errors import RejoinderError

SCENE = ["is the café shut ?", "i think so .", "we could try the one by the old bridge .", "fine ."]
VTT = """WEBVTT - a title

NOTE made for a test

opening
00:01.000 --> 00:02.000 align:start
<v Ana>Is the café shut?</v>
<v.loud Ben>I think <c.red>so</c>.

NOTE between cues

second
00:02.000 --> 00:03.000
We could try <00:02.500>the one

00:03.000 --> 00:04.000
by the old bridge.

00:04.000 --> 00:05.000
Fine.
"""
ASS = r"""[Script Info]
ScriptType: v4.00+

[Events]
Format: Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, Effect, Text
Dialogue: 0,0:00:04.00,0:00:05.00,Default,,0,0,0,,Fine.
Dialogue: 0,0:00:01.00,0:00:02.00,Default,,0,0,0,,- Is the café shut?\N- {\i1}I think so.{\i0}
Comment: 0,0:00:01.00,0:00:02.00,Default,,0,0,0,,check this
Dialogue: 0,0:00:02.00,0:00:03.00,Default,,0,0,0,,We could try the one\Nby the old bridge.
"""


def srt(*cues, step=1):
    stamps = [f"00:{i * step // 60:02}:{i * step % 60:02}" for i in range(len(cues))]
    return "".join(f"{i + 1}\n{at},000 --> {at},900\n{cues[i]}\n\n" for i, at in enumerate(stamps))


def opus(sentences, tokenised):
    body = ""
    for second, text in enumerate(sentences):
        words = text.split()
        first, *rest = [f"<w>{word}</w>" for word in words] if tokenised else [f"{word} " for word in words]
        start, end = (f'<time id="T{second}{edge}" value="00:00:{second:02},000" />' for edge in "SE")
        body += f"<s>{start}{first}{end}{''.join(rest)}</s>\n"
    return (
        f'<?xml version="1.0" encoding="utf-8"?>\n<document>\n{body}<meta><year>1999</year></meta></document>'
    )


SRT = srt(
    "Subtitles by nobody\nwww.example.org",
    "- Is the café shut?\n- <i>I think so.</ i>",
    "[door slams]",
    "ANA: (sighs) We could try\nthe one",
    "<font color=red>by the old bridge.</font> ¤",
    "♪ la la\nla la ♪",
    "{\\an8}Fine.",
)


@pytest.mark.parametrize(
    ("name", "content"), [("a.srt", SRT), ("a.vtt", VTT), ("a.ass", ASS), ("a.txt", SRT)]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_formats_and_encodings_give_one_scene(read, name, content, encoding):
    saved = content.replace("♪", "#" if encoding == "cp1252" else "♪").replace("\nla la #", "")
    scene = read(name, saved.replace("\n", "\r\n").encode(encoding))
    assert scene.texts == [SCENE]
    assert scene.column("speaker") == [["Ana", "Ben", "A", "B"] if name == "a.vtt" else list("ABAB")]


def test_every_cue_is_accounted_for(read):
    scene = read("a.srt", SRT)
    assert scene.corpus.report.read["cues"] == 7
    assert [scene.noted("skipped", "cues", why) for why in ("advert", "sound", "lyrics")] == [1, 1, 1]
    assert scene.noted("joined", "cues") == 1


def test_a_trailing_sentence_is_rejoined_only_when_the_next_cue_continues_it(read):
    scene = read("a.srt", srt("Long ago...", "...in a town...", "by the sea.", "Well...", "Go on."))
    assert scene.texts == [["long ago ... in a town ... by the sea .", "well ...", "go on ."]]


def test_cues_without_stops_are_not_run_together(read):
    assert read("a.srt", srt("你去哪", "我回家", "再见")).texts == [["你 去 哪", "我 回 家", "再 见"]]


def test_silence_ends_a_dialogue(read):
    content = srt("One.", "Two.", "[wind]", "[rain]", "Three.", "Four.", step=5)
    assert read("a.srt", content).texts == [["one .", "two ."], ["three .", "four ."]]
    assert len(read("a.srt", content, silence_seconds=30).texts) == 1


@pytest.mark.parametrize(("turns", "lengths"), [(None, [4, 3, 2]), (6, [6, 3]), (0, [9])])
def test_cutting_loses_no_turn(read, turns, lengths):
    scene = read("a.srt", srt(*(f"Line {n}." for n in range(9))), dialogue_turns=turns)
    assert [len(dialogue) for dialogue in scene.texts] == lengths


def test_punctuation_can_be_dropped(read):
    lines = "\"Of all my dogs' tricks.\" said he...\n\n- Stop, it's 2. 000 miles!\n"
    assert read("a.txt", lines, drop_punctuation=True).texts == [
        ["of all my dogs tricks said he", "stop it's 2 000 miles"]
    ]


@pytest.mark.parametrize("tokenised", [True, False])
def test_opus_in_every_wrapping(read, save, load, tmp_path, tokenised):
    xml = opus(["- Is the café shut ?", "- I think so .", "[ bell ]", "We 'll see ."], tokenised)
    expected = [["is the café shut ?", "i think so .", "we'll see ."]]
    assert read("1.xml", xml).texts == read("1.xml.gz", gzip.compress(xml.encode())).texts == expected
    with zipfile.ZipFile(tmp_path / "en.zip", "w") as release:
        release.writestr("README", "About this release\nand its licence")
        release.writestr("OpenSubtitles/xml/en/1999/7/1.xml", xml)
    assert load(tmp_path / "en.zip").texts == expected


def test_plain_text(read):
    loaded = read("a.txt", "One\nTwo\nThree\nFour\nFive\n\n\nAna: Hi\nAna: there\nBen: see www.example.org\n")
    assert loaded.texts == [["one", "two", "three", "four", "five"], ["hi there", "see www.example.org"]]
    assert [len(turns) for turns in read("b.txt", "".join(f"say {n}\n" for n in range(8))).texts] == [4, 4]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.srt", SRT.replace("00:00:01,900", "soon"), r"a\.srt, line 7: .* timing"),
        ("a.srt", "no cues here\n", "holds no SRT cues"),
        ("a.ass", ASS.replace("0:00:04.00", "later"), r"a\.ass, line 6"),
        ("a.xml", "<document>\n<s>Hi\n</document>", r"a\.xml, line 3: is not valid XML"),
        ("a.xml", '<!DOCTYPE d [<!ENTITY a "b">]><d><s>&a;</s></d>', "entities"),
        ("a.xml", "<d>" * 1000 + "</d>" * 1000, "nested past the limit"),
    ],
    ids=["timing", "garbage", "event", "xml", "entities", "nesting"],
)
def test_malformed_files_are_named(read, name, content, message):
    with pytest.raises(RejoinderError, match=message):
        read(name, content)


def vtt(*cues):
    return "WEBVTT\n\n" + "".join(
        f"00:0{n}.000\t-->\t00:0{n + 1}.000\n{cue}\n\n" for n, cue in enumerate(cues)
    )


@pytest.mark.parametrize(
    ("content", "turns"),
    [
        (
            vtt("Is &lt;b&gt; &amp;lt; fine&lrm;?", "&gt;&gt; {Caf&eacute;}."),
            ["Is <b> &lt; fine?", "{Café}."],
        ),
        (vtt("<v Al>Tea", "<v.loud Bo>Yes.", "<v\tBo>Now.</v> <v Al>Fine."), ["Tea", "Yes. Now.", "Fine."]),
        (vtt("Al Li: Tea", "Bo: Yes.", "Bo: Now."), ["Tea", "Yes. Now."]),
        (vtt("Tea?\n\nNOTE\nat 00:01.000 --> late", "Yes.\n\nSTYLE\n::cue {}"), ["Tea?", "Yes."]),
        (vtt("\nTea?", " \n<i.x>Yes</i>, <ruby>茶<rt>cha</ruby>."), ["Tea?", "Yes, 茶."]),
        (
            vtt(" \nhot<00:00.500><c> tea</c>", "hot tea\n ", "hot tea\nyes", "yes\n ", "yes\nnow"),
            ["hot tea", "yes", "now"],
        ),
        (vtt("Is it", "Is it hot?", "Yes,", "Yes, very."), ["Is it hot?", "Yes, very."]),
        (vtt("Tea?", "No.", "No.", "Why?"), ["Tea?", "No.", "No.", "Why?"]),
        (srt("Room?", "12", "- Floor?", "It is\n3"), ["Room?", "12", "Floor?", "It is 3"]),
        (srt("Year?", "1999", "Yes.").replace("\n", "\n\n"), ["Year?", "1999 Yes."]),
        ("0:00:01,0 --> 0:00:02,0\nIn\n1999\n\n0:00:03,0 --> 0:00:04,0\n- Yes.", ["In 1999", "Yes."]),
        (
            srt("Vi åker -", "- i dag till-", "-Lund.", "-Bra.\n-Ja."),
            ["Vi åker i dag till Lund.", "Bra.", "Ja."],
        ),
        (srt("But I-", "- Hush.", "Well--", "no."), ["But I-", "Hush.", "Well--", "no."]),
        (
            srt("行くの？", "うん", "明日は→", "雨だよ", "『本当？』"),
            ["行くの？", "うん", "明日は 雨だよ", "『本当？』"],
        ),
        (srt("今日は", "晴れです｡", "そうですね。"), ["今日は 晴れです｡", "そうですね。"]),
        (srt("\u202b- أين؟\u202c", "هنا،", "في البيت", "حسنا"), ["أين؟", "هنا، في البيت", "حسنا"]),
        (srt(".تعال -\n.لا -", "ٹھیک ہے۔", "Πού;", "Εδώ."), ["تعال.", "لا.", "ٹھیک ہے۔", "Πού;", "Εδώ."]),
        (
            "[Script Info]\n[V4+ Styles]\nFormat: Name, Fontname\n[Events]\nFormat: End, Text, Start\n"
            + "Dialogue: 0:00:04.00,{\\p1}m 0 0{\\p0}Yes, now.,0:00:03.00\n" * 2
            + "Dialogue: 0:00:02.00,Tea?,0:00:01.00\n",
            ["Tea?", "Yes, now."],
        ),
    ],
)
def test_no_markup_leaks_and_no_speech_is_lost(read, content, turns):
    assert read("a.txt", content, dialogue_turns=0).written == [turns]
