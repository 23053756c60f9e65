import base64
import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from nemo_rl.config.schema.data import DataConfig
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.data.chat.tokenizer import load_tokenizer
from nemo_rl.data.formats.columns import ParsedRow
from nemo_rl.data.formats.images import place_images
from nemo_rl.data.formats.shapes import shapes
from nemo_rl.data.loading import load_data
from nemo_rl.data.readers.rows import BadRow
from nemo_rl.errors import UserError
from tests.tiny_vision import picture

A, B = picture(0), picture(1, kind="JPEG")
URL = "data:image/png;base64," + base64.b64encode(A).decode()
ASKED, REPLY = {"type": "text", "text": "Q"}, {"role": "assistant", "content": "R"}
PLAIN = {"input": "Q", "output": "R"}


@pytest.fixture
def load(tiny_vlm, write):
    write(A, "pictures/a.png"), write(B, "pictures/b.jpg")

    def load(rows, kind="conversation", family="gemma3", policy=(), **keys):
        policy = PolicyConfig.model_validate({"model_name": tiny_vlm(family), "is_vlm": True} | dict(policy))
        data = DataConfig.model_validate(
            {"train": {"data_path": rows if isinstance(rows, str) else write(rows)} | keys}
        )
        return load_data(data, policy, load_tokenizer(policy), kind, seed=0).train

    return load


def chat(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}, REPLY]}


def test_every_way_of_giving_an_image_comes_to_the_same(load, write, tmp_path):
    stored = [PLAIN | {"image": {"bytes": A, "path": "gone.png"}}]
    pq.write_table(pa.Table.from_pylist(stored), tmp_path / "rows.parquet")
    path = tmp_path / "pictures" / "a.png"
    files = [
        str(tmp_path / "rows.parquet"),
        *([PLAIN | {"image": name}] for name in ("pictures/a.png", "pictures\\a.png", str(path), path.as_uri(), URL)),
        write("input,output,Images\nQ,R,['pictures/a.png']\n", "rows.csv"),
        [PLAIN | {"image": write(A, "é.png").replace("é", "e\u0301")}],
        [{"input": "<image>Q", "output": "R", "images": ["pictures/a.png"]}],
        [{"conversations": [{"from": "human", "value": "<image>Q"}, {"from": "gpt", "value": "R"}], "image": URL}],
        [chat({"type": "image"}, ASKED) | {"images": ["pictures/a.png"]}],
        [chat({"type": "image", "image": "pictures/a.png"}, ASKED)],
        [chat({"type": "image_url", "image_url": {"url": URL}}, ASKED)],
        [{"messages": [{"role": "user", "content": "Q", "images": ["pictures/a.png"]}, REPLY]}],
    ]
    first, *others = [load(rows)[0] for rows in files]
    others += [load([PLAIN | {"scan": "a.png"}], image_key="scan", image_folder=str(path.parent))[0]]
    assert [image.file for image in first.images] == [A]
    assert all((other.token_ids, other.images) == (first.token_ids, first.images) for other in others)


def test_both_sides_of_a_pair_have_the_images_and_a_reward_sees_only_text(load):
    row = {"prompt": "<image> or <image>", "images": ["pictures/b.jpg", URL]}
    pair = load([row | {"chosen": "This", "rejected": "That"}], "pair")[0]
    assert [image.file for image in pair.chosen.images] == [B, A] and pair.chosen.images == pair.rejected.images
    assert load([row | {"answer": "1"}], "prompt")[0].messages == [{"role": "user", "content": "<image> or <image>"}]


def sized(width, height):
    """A small file whose header claims a size."""
    header = b"IHDR" + struct.pack(">II", width, height) + A[24:29]
    return A[:12] + header + struct.pack(">I", zlib.crc32(header)) + A[33:]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "is missing"),
        (b"", "is damaged"),
        (b"<html>Not found</html>", "is damaged"),
        (A[: len(A) // 2], r"cannot be read \(image file is truncated"),
        (sized(8001, 8000), "has more than the limit of 64,000,000 pixels"),
        (sized(90_000, 90_000), "has more than the limit of 64,000,000 pixels"),
        (2**26 + 1, "has 67,108,865 bytes, more than the limit of 64 MiB"),
    ],
    ids=["missing", "empty", "no image", "cut short", "large", "huge", "long"],
)
def test_a_bad_image_is_reported_with_its_file_and_row(load, write, content, message):
    if content is not None:
        with Path(write(A, "bad.png")).open("r+b") as file:
            file.truncate(content if isinstance(content, int) else file.write(content))
    with pytest.raises(UserError, match=rf"rows\.jsonl:2: the image \S+/bad\.png {message}"):
        dataset = load([PLAIN | {"image": URL}, PLAIN | {"image": "bad.png"}])
        assert "truncated" in message, "any other shows at load"
        dataset[1]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (PLAIN | {"image": "https://example.invalid/a.png"}, "is not fetched"),
        (PLAIN | {"image": "data:image/png;base64,AAA"}, "cannot be read"),
        ({"input": "<image>Q", "output": "R", "image": None}, r"lists 0 image\(s\)"),
        (PLAIN | {"image": "~cat.png"}, "~cat.png is missing"),
        (PLAIN | {"image": 7}, "must be a path, bytes or a data URL"),
        (PLAIN | {"images": ["pictures/a.png"] * 257}, "more than the limit of 256"),
        (
            {"input": "<image><image>", "output": "R", "image": URL},
            r"lists 1 image\(s\), but its text has a place for 2",
        ),
        (chat({"type": "image"}, ASKED), r"lists 0 image\(s\)"),
        (chat({"type": "video", "video": "a.mp4"}), "use only text and images"),
        ({"input": "Q", "output": [REPLY | {"images": [URL]}]}, "an assistant's message has an image"),
    ],
)
def test_a_malformed_row_is_refused(load, row, message):
    with pytest.raises(UserError, match=rf"rows\.jsonl:1: .*{message}"):
        load([row])


def test_an_array_is_not_taken_for_an_image():
    with pytest.raises(BadRow, match="must be a path, bytes or a data URL"):
        place_images(ParsedRow([{"role": "user", "content": "Q"}], [], None), np.zeros((4, 4, 3)), [], whole=True)


@pytest.mark.parametrize("kind", ["AVIF", "PNG", "WEBP"])
def test_damage_that_pillow_meets_in_other_ways_is_reported_too(load, write, kind):
    damaged = picture(0, kind=kind)
    if kind != "AVIF":
        Image.new("RGB", (8, 8)).save(file := io.BytesIO(), kind, exif=b"Exif\0\0garbagegarbage")
        damaged = file.getvalue()
    else:
        damaged = damaged[: damaged.index(b"mdat") + 4].ljust(len(damaged), b"\xff")
    with pytest.raises(UserError, match=r"rows\.jsonl:1: the image \S+/bad cannot be read"):
        load([PLAIN | {"image": write(damaged, "bad")}])


def test_a_dataset_in_which_no_image_is_found_is_announced(load, caplog):
    load([PLAIN | {"image": URL}])
    assert "has no images" not in caplog.text
    load([PLAIN | {"img": URL}])
    assert "has no images; if one of `input`, `output`, `img` holds them, set data.train.image_key" in caplog.text


def test_rows_with_one_question_and_different_images_are_different_prompts(load):
    rows = [PLAIN | {"image": image} for image in ("pictures/a.png", "pictures/b.jpg") * 3]
    assert load(rows, split_validation_size=1).parts[0].rows.tolist() in ([0, 2, 4], [1, 3, 5])


def test_text_cannot_pass_for_an_image(load):
    assert "holds the token for an image" in load([PLAIN, PLAIN | {"input": "<soft>", "image": URL}])[1].reason


def test_a_cut_never_goes_through_an_image(load):
    turns = [{"role": "user", "content": "<image>"}, REPLY]
    rows = [{"messages": turns * 2, "images": [URL, URL]}]
    whole = load(rows)[0]
    cut = load(rows, policy={"max_total_sequence_length": whole.images[1].places[2]})[0]
    assert cut.cut and cut.images == whole.images[:1] and cut.token_ids == whole.token_ids[: whole.images[1].places[0]]


def test_a_photograph_is_turned_upright(load, write):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (32, 16)).save(file := io.BytesIO(), "JPEG", exif=exif)
    assert load([PLAIN | {"image": write(file.getvalue(), "c.jpg")}], family="qwen3_vl")[0].images[0].grid == (4, 2)


@pytest.mark.parametrize(
    ("tokenizer", "message"),
    [
        ({"processor_kwargs": {"max_pixel": 9}}, "max_pixel is not a setting of the processor"),
        ({"processor_kwargs": {"size": "big"}}, "mend policy.tokenizer.processor_kwargs"),
        ({"chat_template": None}, "the chat template does not show each image"),
    ],
)
def test_settings_that_cannot_work_are_refused(load, tokenizer, message):
    with pytest.raises(UserError, match=message):
        load([PLAIN | {"image": URL}], policy={"tokenizer": tokenizer})


def test_images_that_the_model_will_not_see_are_announced(read, write, caplog):
    assert read(write([PLAIN | {"image": URL}])) == [("u:Q", "R")]
    assert "the model does not see `image`; for images, set policy.is_vlm=true" in caplog.text


def test_the_shapes_tasks_answers_are_in_its_pictures():
    rows = shapes()
    assert len({row["image"] for row in rows}) == len(rows)
    code = [(255, 0, 0), (0, 128, 0), (0, 0, 255), (255, 255, 0), (0, 0, 0), (255, 0, 255)]
    for row in rows[:40]:
        found = {rgb for _, rgb in Image.open(io.BytesIO(row["image"])).getcolors()}
        assert found == {(255, 255, 255), code[int(row["ground_truth"]) - 1]}
        assert row["output"].endswith(row["ground_truth"])
