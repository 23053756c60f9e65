"""What an asynchronous run does with the images of its rollouts, of which a checkpoint stores none."""

from contextlib import closing
from unittest import mock

import pytest
import torch

from nemo_rl.batch import Image
from nemo_rl.config.schema.recipe import GRPORecipe
from nemo_rl.config.secrets import Secrets
from nemo_rl.data.examples import Prompt
from nemo_rl.environments.interface import Episode
from nemo_rl.metrics import Step
from nemo_rl.rollouts.rollout import Rollout
from nemo_rl.rollouts.schedule import Rollouts
from nemo_rl.rollouts.tree import batch_of_calls
from tests.rollouts.test_tree import call

CAT, DOG = (Image(file, (1,), None, dict) for file in (b"cat", b"dog"))
PROMPTS = [Prompt([1, 9], [], {}, "env", "row 1", images=(CAT,))]


@pytest.mark.parametrize(
    ("sent", "expected", "sampled_again"),
    [([CAT, CAT], [(b"cat", (1,))], 0), ([CAT, DOG], [(b"cat", (1,)), (b"dog", (3,))], 1)],
)
def test_a_rollout_keeps_its_own_images_also_after_a_resume(tmp_path, sent, expected, sampled_again):
    def rollout():
        batch = batch_of_calls([[call([1, 9], [2], (image,)) for image in sent]], [0])
        batch.samples["rewards"] = torch.ones(1, dtype=torch.float64)
        return Rollout(batch, [Episode("env", [], {}, "stop", [], "row 1")])

    def images(rollouts, step):
        return [(image.file, image.places) for image in rollouts.collect(step).batch.images[0]]

    settings = {"policy": {"model_name": "any"}, "grpo": {"async_grpo": {"enabled": True}}}
    recipe, runner = GRPORecipe.model_validate(settings), mock.MagicMock(**{"sample.return_value": rollout})
    with closing(Rollouts(recipe, runner, mock.Mock(), Secrets())) as rollouts:
        assert images(rollouts, Step(1, PROMPTS, [PROMPTS])) == expected
        rollouts.save(tmp_path, hurry=False)
    with closing(Rollouts(recipe, runner, mock.Mock(), Secrets())) as resumed:
        resumed.load(tmp_path)
        assert images(resumed, Step(2, PROMPTS)) == expected
    assert runner.sample.call_count == 2 + sampled_again
