"""SFT on documents, which have no messages."""

import json

import pytest
import torch
from tokenizers.processors import TemplateProcessing

from nemo_rl.data import documents
from nemo_rl.data.examples import Dropped
from nemo_rl.errors import UserError
from tests import tiny
from tests.checkpoints.runs import TinyRun

BOOK = "[1] It was, he said, a question.\nAnd so on.\n\n \nThe énd\n"


def texts(dataset, tokenizer):
    examples = dataset.usable()
    assert all(own.loss_mask == [False] + [True] * (len(own.token_ids) - 1) and not own.cut for own in examples)
    return [tokenizer.decode(example.token_ids) for example in examples]


def test_a_text_column_is_trained_on_whole_and_ends_with_one_eos(load, write, tokenizer):
    rows = [{"text": "a b", "id": 1}, {"text": " "}, {"text": "c<eos>"}]
    dataset = load(rows).train
    assert texts(dataset, tokenizer) == ["a b<eos>", "c<eos>"] and isinstance(dataset[1], Dropped)
    assert texts(load(rows, add_bos=True, add_eos=False).train, tokenizer) == ["<bos>a b", "<bos>c<eos>"]
    both = write([{"input": "Q", "output": "A", "text": "Q A"}], "both.jsonl")
    assert "u:Q" in tokenizer.decode(load({"data_path": both}).train[0].token_ids)
    assert texts(load({"data_path": both, "text_key": "text"}).train, tokenizer) == ["Q A<eos>"]
    assert texts(load({"data_path": write('text\n"a, b"\n', "t.csv")}).train, tokenizer) == ["a, b<eos>"]


def test_a_long_document_is_split_so_that_each_token_is_predicted_once(load, tokenizer):
    rows = [{"text": "ab"}, {"text": "0123456789"}, {"text": "xyz"}, {"text": "ABCD"}]
    expected = ["ab<eos>", "0123", "3456", "6789", "9<eos>", "xyz<eos>", "ABCD", "D<eos>"]
    assert texts(dataset := load(rows, length=4).train, tokenizer) == expected
    assert dataset[2].source.endswith("rows.jsonl:2 (piece 2)")
    with_bos = tiny.tokenizer()
    with_bos.backend_tokenizer.post_processor = TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 1)])
    expected = ["<bos>012", "<bos>345", "<bos>678", "<bos>9<eos>"]
    assert texts(load(rows[1:2], length=4, tokenizer=with_bos).train, tokenizer) == expected


def test_the_blocks_of_a_very_long_text_make_up_the_whole():
    text = "a line\n" * 200_000 + "x" * 1_200_000
    blocks = documents._BLOCK.findall(text)
    assert "".join(blocks) == text and blocks[0].endswith("\n") and max(map(len, blocks)) <= 1_000_001


def test_pieces_of_one_file_are_held_out(load, write, tokenizer, caplog):
    splits = load({"data_path": write("abcdefghijklmnopqrs", "one.txt"), "split_validation_size": 2}, length=4)
    train, held = texts(splits.train, tokenizer), texts(splits.validation["default"], tokenizer)
    assert len(held) == 2 and "".join(piece[1:] for piece in sorted(train + held)) == "bcdefghijklmnopqrs<eos>"
    assert "may look better" not in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("sample_by", "expected"),
    [
        (None, {1: BOOK}),
        ("paragraph", {1: "[1] It was, he said, a question.\nAnd so on.", 5: "The énd"}),
        ("line", {1: "[1] It was, he said, a question.", 2: "And so on.", 5: "The énd"}),
    ],
)
def test_a_txt_file_is_one_document_or_several(load, write, tokenizer, encoding, sample_by, expected):
    path = write(BOOK.replace("\n", "\r\n").encode(encoding), "book.txt")
    dataset = load({"data_path": path, "sample_by": sample_by}).train
    assert texts(dataset, tokenizer) == [f"{text}<eos>" for text in expected.values()]
    assert [example.source for example in dataset.usable()] == [f"{path}:{line}" for line in expected]


def test_a_txt_file_that_holds_a_table_stays_one_and_bad_bytes_are_named(read, write):
    chat = 'messages\n"[{""role"": ""user"", ""content"": ""Q""}, {""role"": ""assistant"", ""content"": ""A""}]"\n'
    for content in ("Title\ninput\toutput\nQ\tA\n", "Title\ninput,output\nQ,A\n", [{"input": "Q", "output": "A"}]):
        assert read(write(content, "rows.txt"), "conversation") == [("u:Q", "a:A")]
    assert read(write(chat, "rows.txt"), "conversation") == [("", "u:Q | a:A")]
    with pytest.raises(UserError, match=r"old\.txt:2: this is not UTF-8"):
        read(write("one\ntwö\n".encode("cp1252"), "old.txt"), "conversation")


@pytest.mark.parametrize(
    "text",
    [
        "# API\n\n| Input | Output |\n| --- | --- |\n| a | b |\n",
        "Problem\nOnce upon a time.\n",
        "A talk\n\nThe fields are id, context, question, answer, and more.\nThe end.\n",
    ],
)
def test_a_document_that_mentions_the_names_of_columns_is_no_table(load, write, tokenizer, text):
    assert texts(load({"data_path": write(text, "notes.md")}).train, tokenizer) == [f"{text}<eos>"]


def test_a_folder_of_documents_is_divided_only_if_every_file_has_a_split(load, write, tokenizer, tmp_path):
    for name in ("books/b.md", "books/training day.txt", "wiki/wiki.train.txt", "wiki/wiki.test.txt"):
        write(name, name)
    assert len(load({"data_path": str(tmp_path / "books")}).train) == 2
    assert texts(load({"data_path": str(tmp_path / "wiki")}).train, tokenizer) == ["wiki/wiki.train.txt<eos>"]


def test_the_loss_is_that_of_transformers_on_the_same_text(tmp_path, tiny_model, tokenizer):
    run, rows = TinyRun(tmp_path, "sft", tiny_model(), steps=1), ["one", "and two", "a third one", "4 4"]
    for name in ("train", "validation"):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in rows))
    assert run() == 0
    model, ids = tiny.plain(tiny_model()), [torch.tensor([tokenizer.encode(f"{text}<eos>")]) for text in rows]
    total = sum(model(input_ids=row, labels=row).loss.item() * (row.numel() - 1) for row in ids)
    assert run.metrics()[1]["train/loss"] == pytest.approx(total / sum(row.numel() - 1 for row in ids), abs=1e-5)
