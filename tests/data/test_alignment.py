"""Alignment and projection, against the tokenizers' own decoders."""

import itertools
import runpy
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from safetensors.numpy import load_file
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from nemo_rl.data.chat.alignment import END, align, token_bytes
from nemo_rl.data.chat.projection import Projection
from nemo_rl.errors import UserError
from tests import teaching, tiny

TOKENIZERS = {
    "english": teaching.byte_level(teaching.ENGLISH, 290),
    "mixed": teaching.byte_level(teaching.MIXED, 330),
    "pieces": teaching.sentence_piece(),
    "bytes": tiny.tokenizer(),
}
ACCENTS, EMOJI = ["é", "e\u0301", "café", "naïve", "ß", "Å"], ["🙂", "👍🏽", "👨\u200d👩\u200d👧", "🇯🇵", "❤\ufe0f"]
CJK, SPACES = ["日本", "語", "한국어", "こんにちは", "。"], [" ", "  ", "     ", "\n\n", "\t", "\u00a0", "\u3000"]
FRAGMENTS = st.sampled_from([*ACCENTS, *EMOJI, *CJK, *SPACES, "the", " cat", "123", "at"])
# SentencePiece cannot tell its own mark from a space.
TEXTS = st.lists(FRAGMENTS | st.characters(codec="utf-8", exclude_characters="▁"), max_size=30).map("".join)


def pieces_of(tokenizer, text):
    table, ids = token_bytes(tokenizer), tokenizer.encode(text, add_special_tokens=False)
    return ids, [table[token] for token in ids]


def check_alignment(student, teacher, text, tables):
    (ids, other_ids) = (own.encode(text, add_special_tokens=False) for own in (student, teacher))
    ours, theirs = ([table[token] for token in own] for table, own in zip(tables, (ids, other_ids), strict=True))
    assert b"".join(ours) == b"".join(theirs) == text.encode()
    pairs = align(ours, theirs)
    every = itertools.product(range(len(ours)), range(len(theirs)))
    assert pairs == [(i, j) for i, j in every if b"".join(ours[:i]) == b"".join(theirs[:j])]
    for i, j in pairs:
        before = student.decode(ids[:i]), teacher.decode(other_ids[:j])
        assert before[0] == before[1] or all(own.endswith("\ufffd") for own in before)  # inside a character


@pytest.mark.parametrize(("student", "teacher"), [("english", "mixed"), ("mixed", "pieces"), ("pieces", "bytes")])
def test_tokens_are_aligned_exactly_where_the_same_text_comes_before_them(student, teacher):
    tokenizers = TOKENIZERS[student], TOKENIZERS[teacher]
    tables = list(map(token_bytes, tokenizers))

    @given(TEXTS)
    @example("".join(ACCENTS + EMOJI + CJK + SPACES))
    def check(text):
        check_alignment(*tokenizers, text, tables)

    check()


@pytest.mark.nightly
def test_gpt2_and_smollm2_are_aligned():
    try:
        names = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-360M-Instruct"
        tokenizers = [AutoTokenizer.from_pretrained(name) for name in names]
    except OSError:
        pytest.skip("needs the Hub")
    tables = list(map(token_bytes, tokenizers))

    @given(st.lists(FRAGMENTS, max_size=40).map("".join))
    def check(text):
        check_alignment(*tokenizers, text, tables)

    check()


@given(TEXTS, TEXTS)
def test_a_text_that_one_side_cuts_short_is_aligned_as_far_as_it_goes(text, more):
    (_, ours), (_, theirs) = (pieces_of(TOKENIZERS[name], text + more) for name in ("english", "mixed"))
    kept = len(theirs) // 2
    assert align(ours, theirs[:kept]) == [(i, j) for i, j in align(ours, theirs) if j < kept]


@pytest.mark.parametrize(
    ("teacher", "before"),
    [
        (teaching.byte_level(teaching.MIXED, 330, normalizers.NFC()), ""),
        (teaching.sentence_piece(space_first=True), ""),
        (TOKENIZERS["mixed"], "<think>\n\n</think>\n"),
    ],
    ids=["normalised", "a space first", "a template's words"],
)
def test_alignment_goes_on_after_the_texts_differ(teacher, before):
    text = "Zoe\u0301 met 日本   cats, cafe\u0301 🙂 then 123 rats sat on the mat"
    (_, ours), (_, theirs) = pieces_of(TOKENIZERS["english"], text), pieces_of(teacher, before + text)
    assert b"".join(ours) != b"".join(theirs)
    pairs = align(ours, theirs)
    for i, j in pairs:
        rests = (unicodedata.normalize("NFC", b"".join(own).decode(errors="ignore")) for own in (ours[i:], theirs[j:]))
        assert len(set(rests)) == 1
    assert {b" sat", b" the", b" mat"} <= {ours[i] for i, _ in pairs}


def test_a_tokenizer_whose_tokens_are_not_stretches_of_text_is_refused():
    core = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1, "##b": 2}, unk_token="[UNK]"))
    core.decoder = decoders.WordPiece()
    with pytest.raises(UserError, match="neither byte-level BPE nor SentencePiece"):
        token_bytes(PreTrainedTokenizerFast(tokenizer_object=core))


@pytest.mark.parametrize(("student", "teacher"), list(itertools.combinations(TOKENIZERS, 2)))
def test_a_class_is_one_shared_token_and_tokens_that_begin_with_it(student, teacher):
    tokenizers = TOKENIZERS[student], TOKENIZERS[teacher]
    projection, (ours, theirs) = Projection.build(*tokenizers), map(token_bytes, tokenizers)
    members = {}
    for piece, number in zip(ours + theirs, [*projection.student, *projection.teacher], strict=True):
        members.setdefault(number, set()).add(piece)
    special = {token.encode() for own in tokenizers for token in map(str, own.added_tokens_decoder.values())}
    assert {piece[2:] for piece in members.pop(0, ())} <= special
    for pieces in members.values():
        (shared,) = pieces & set(ours) & set(theirs)
        assert all(piece.startswith(shared) for piece in pieces)
    assert {END} in members.values()


def test_a_token_that_the_other_lacks_goes_with_the_first_that_the_other_would_write():
    student, teacher = TOKENIZERS["english"], TOKENIZERS["pieces"]
    projection = Projection.build(student, teacher)
    for ours, theirs in [("ther", "the"), ("Ġsat", "▁"), ("Ġ", "<0x20>"), ("<done>", "</s>"), ("<stop>", "</s>")]:
        assert projection.student[student.vocab[ours]] == projection.teacher[teacher.vocab[theirs]] > 0


def test_the_tool_writes_what_a_run_would_build_and_a_wrong_file_is_refused(tmp_path, capsys):
    student, teacher, path = TOKENIZERS["english"], TOKENIZERS["mixed"], tmp_path / "projection.safetensors"
    student.save_pretrained(tmp_path / "student")
    teacher.save_pretrained(tmp_path / "teacher")
    tool = runpy.run_path(str(Path(__file__).parents[2] / "tools/build_projection.py"))["main"]
    assert tool([f"--student={tmp_path}/student", f"--teacher={tmp_path}/teacher", f"--output={path}"]) == 0
    loaded, built = Projection.load(str(path), "key", student, teacher), Projection.build(student, teacher)
    assert np.array_equal(loaded.student, built.student) and np.array_equal(load_file(path)["teacher"], built.teacher)
    assert tool([f"--student={tmp_path}", f"--teacher={tmp_path}/teacher", f"--output={path}"]) == 2

    with pytest.raises(UserError, match="built for other tokenizers"):
        Projection.load(str(path), "key", teacher, student)
    for damaged in (built.student[1:], -built.student, built.student.astype(float)):
        Projection(damaged, built.teacher, built.digest).save(path)
        with pytest.raises(UserError, match="needs an int64 class"):
            Projection.load(str(path), "key", student, teacher)
    path.write_bytes(b"PK\x03\x04 not safetensors")
    for name in (path, tmp_path / "absent"):
        with pytest.raises(UserError, match=r"cannot be read as a projection.*key=null"):
            Projection.load(str(name), "key", student, teacher)
