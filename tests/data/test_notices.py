import json

import pytest

from nemo_rl.data.chat.tokenizer import JOIN_CONTENTS

ROW = {"input": "Q", "output": "A"}
PAIR = {"prompt": "Q", "chosen": "A", "rejected": "B"}


@pytest.mark.parametrize(
    ("kind", "row", "keys", "warning"),
    [
        ("prompt", ROW, {"split": "train"}, "data.train.split=train has no effect"),
        ("prompt", ROW, {"subset": "main"}, "data.train.subset=main has no effect"),
        ("prompt", ROW, {"seed": 0}, "data.train.seed=0 has no effect"),
        ("prompt", ROW, {"input_key": "input", "prompt_key": "x"}, "prompt_key=x has no effect beside input_key"),
        ("conversation", ROW, {"chosen_key": "x"}, "data.train.chosen_key=x has no effect for SFT"),
        ("conversation", ROW, {"env_name": "math"}, "data.train.env_name=math has no effect for SFT"),
        ("pair", PAIR, {"output_key": "x"}, "data.train.output_key=x has no effect"),
        ("prompt", ROW | {"answer": "B"}, {}, "`output`, not `answer`; set data.train.output_key"),
        ("conversation", {"input": "Q", "response": "A", "label": "B"}, {}, "`response`, not `label`"),
        ("prompt", ROW | {"context": "C"}, {"input_key": "input"}, "`context` is filled, but the model does not see"),
        ("prompt", ROW | {"instruction": "I"}, {"input_key": "input"}, "`instruction` is filled"),
        ("prompt", ROW | {"context": ["C"]}, {}, "`context` is filled"),
        ("prompt", {"input": json.dumps([{"role": "user", "content": "Q"}])}, {}, "is used as text"),
        ("prompt", ROW, {"dataset_name": "arithmetic"}, "scored by `arithmetic`; if this is your own data"),
        ("conversation", ROW, {"dataset_name": "gsm8k"}, "override with ~data.train.dataset_name"),
    ],
)
def test_what_may_not_be_meant_gets_one_warning(write, read, caplog, kind, row, keys, warning):
    read(write([row]), kind, **keys)
    [message] = caplog.messages
    assert warning in message


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        (ROW | {"answer": "B"}, {"output_key": "answer"}),
        (ROW | {"context": "C"}, {"system_key": "context"}),
        (ROW | {"context": ""}, {"input_key": "input"}),
        ({"prompt": "Solve Q", "question": "Q", "answer": "A"}, {}),
        ({"problem": "Q", "solution": "A", "answer": "4"}, {"dataset_name": "MATH-500"}),
    ],
)
def test_what_is_clear_gets_none(write, read, caplog, row, keys):
    read(write([row]), **keys)
    assert caplog.messages == []


def test_validation_is_compared_with_training(load, write, tmp_path, caplog):
    files = {"prompt_file": write("<{}>", "p.txt"), "system_prompt_file": write("S", "s.txt")}
    train = {"data_path": write([ROW])}
    load(train, validation={"data_path": write([{"input": "Another", "output": "A"}], "v.txt")}, default=files)
    assert caplog.messages == []
    load(train | files, validation={"data_path": str(tmp_path / "*.jsonl")})
    assert all(f"set data.default.{name}" in caplog.text for name in files)
    assert "data.validation and data.train both read" in caplog.text


@pytest.mark.parametrize(
    ("text", "command"),
    [
        (r"\frac{4}{2}", r"\frac"),
        (r"so \boxed{2}", r"\boxed"),
        (r"2 \times 3", r"\times"),
        (r"5 \text{ cm}", r"\text"),
        (r"\textbf{(A)}", r"\textbf"),
        (r"x \neq 0", r"\neq"),
        (r"a \rightarrow b", r"\rightarrow"),
        (r"$x \to 0$", r"\to"),
        (r"$\nu = 2$", r"\nu"),
        (r"\\frac{4}{2} \\times 3", None),
        (r"if x:\n\ttext = 1\n\to = 2\neq = 3\r\nu = 4", None),
        (r"d) $4$\ne) $5$\n\fChapter", None),
    ],
)
@pytest.mark.parametrize(
    ("kind", "line"),
    [
        ("prompt", '{"input": "%s", "output": "A"}'),
        ("prompt", '{"input": "Q", "output": "%s"}'),
        ("conversation", '{"input": "Q", "output": [{"role": "assistant", "content": "A", "thinking": "%s"}]}'),
        ("pair", '{"prompt": "Q", "chosen": "A", "rejected": "%s"}'),
    ],
    ids=["prompt", "answer", "reasoning", "rejected"],
)
def test_latex_with_single_backslashes_is_reported_with_its_row(write, read, caplog, kind, line, text, command):
    read(write("\n".join(line % own for own in ("B", text, text))), kind)
    assert len(caplog.messages) == bool(command)
    if command:
        assert f"rows.jsonl:2: the LaTeX command {command} seems" in caplog.text
        assert f"write \\{command} (2 rows are like it)" in caplog.text


@pytest.mark.parametrize("kind", ["prompt", "conversation"])
def test_a_special_tokens_name_in_a_users_text_is_reported_with_its_row(load, tokenizer, caplog, kind):
    tokenizer.add_tokens(["<think>"])
    rows = [{"input": "Use <think>.", "output": "A<eos>"}, {"input": "What is <eos>?", "output": "A"}]
    load(rows, kind)
    [message] = caplog.messages
    assert "rows.jsonl:2: a user, system or tool message holds <eos>" in message
    caplog.clear()
    tokenizer.chat_template = JOIN_CONTENTS
    load(rows, kind)
    assert caplog.messages == []
