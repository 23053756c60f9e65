import json

import pytest

from nemo_rl.config.schema.data import DataConfig, DatasetConfig
from nemo_rl.config.schema.policy import PolicyConfig, TokenizerConfig
from nemo_rl.data.examples import Unusable
from nemo_rl.data.loading import load_data
from nemo_rl.data.sources import Source


@pytest.fixture
def write(tmp_path):
    """Writes rows as JSON Lines, or text or bytes as they are, and returns the path."""

    def write(content, name="rows.jsonl"):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture
def read():
    """Each row as its turns, `role initial:content`, followed by its answer if it is a prompt, or why it is dropped."""

    def flat(turns):
        return " | ".join(f"{turn['role'][0]}:{turn['content']}" for turn in turns)

    def read(path, kind="prompt", role="train", **keys):
        config = DatasetConfig(data_path=path and str(path), **keys)
        source = Source(config, f"data.{role}", kind, validating=role == "validation")
        source.check()
        rows = []
        for index in range(len(source)):
            try:
                sample, _ = source.read(index)
            except Unusable as error:
                rows.append(error.args[0])
                continue
            rest = [sample.ground_truth] if kind == "prompt" else map(flat, sample.replies)
            rows.append((flat(sample.context), *rest))
        return rows

    return read


@pytest.fixture
def tokenizer():
    from tests import tiny

    return tiny.tokenizer()


@pytest.fixture
def load(tokenizer, write):
    """The splits of these rows, or of `train` settings. Other keywords go under `data`."""

    def load(
        train,
        kind="conversation",
        length=4096,
        seed=0,
        only_last_turn=False,
        tokenizer=tokenizer,
        own_rewards=(),
        template_kwargs=None,
        **data,
    ):
        if isinstance(train, list) and not train[0].keys() & {"data_path", "dataset_name"}:
            train = {"data_path": write(train)}
        policy = PolicyConfig(model_name="tiny", max_total_sequence_length=length)
        policy.tokenizer = TokenizerConfig(chat_template_kwargs=template_kwargs)
        data = DataConfig(train=train, **data)
        return load_data(
            data, policy, tokenizer, kind, seed=seed, only_last_turn=only_last_turn, own_rewards=dict(own_rewards)
        )

    return load
