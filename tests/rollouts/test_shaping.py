import math

import pytest
import torch

from nemo_rl.batch import Batch
from nemo_rl.config.schema.grpo import RolloutConfig
from nemo_rl.environments.interface import Episode
from nemo_rl.rollouts import shaping
from nemo_rl.rollouts.rollout import Rollout

OVERLONG = {"enabled": True, "max_response_length": 8, "overlong_buffer_length": 4}


def rollout(rewards, lengths=(4, 5, 8, 2), group=(0, 0, 1, 1)):
    batch = Batch.from_lists([[1] * (1 + n) for n in lengths], [[0] + [1] * n for n in lengths], group=group)
    batch.samples["rewards"] = torch.tensor(rewards, dtype=torch.float64)
    return Rollout(batch, [Episode("", [], {}, "length" if n == 8 else "stop", [1] * n, "") for n in lengths])


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"reward_shaping": OVERLONG}, [1, -0.25, 1, math.nan]),
        ({"reward_shaping": OVERLONG | {"max_response_length": 6}}, [0.5, -0.75, 1, math.nan]),
        ({"reward_scaling": {"enabled": True, "target_min": -1}, "reward_shaping": OVERLONG}, [1, -1.25, 0, math.nan]),
        ({"reward_shaping": {"enabled": True, "stop_properly_penalty_coef": 0.1}}, [1, 0, 0.2, math.nan]),
    ],
)
def test_rewards_are_scaled_and_then_punished_for_length(keys, expected):
    found = shaping.shaped_rewards(rollout([1, 0, 2, math.nan]), RolloutConfig(**keys))
    assert found.tolist() == pytest.approx(expected, nan_ok=True)


def test_only_groups_whose_scores_differ_are_kept_and_joined_groups_stay_apart():
    first, second = rollout([0, 0, 0, 1]), rollout([1, math.nan, 2, 3])
    assert (shaping.mixed_groups(first), shaping.mixed_groups(second)) == ([1], [1])
    joined = shaping.join([(first, [1]), (second, [1])])
    assert (joined.batch.samples["rewards"].tolist(), joined.batch.samples["group"].tolist()) == (
        [0, 1, 2, 3],
        [0, 0, 1, 1],
    )
    assert [len(episode.completion_ids) for episode in joined.episodes] == [8, 2, 8, 2]
