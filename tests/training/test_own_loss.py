"""A user's loss on real workers."""

from types import SimpleNamespace

import pytest

from nemo_rl.cluster.start import start_cluster
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.config.schema.supervised import DPOConfig, SFTConfig
from nemo_rl.errors import UserError
from nemo_rl.metrics import values
from nemo_rl.objectives.preference import DPOLoss
from nemo_rl.objectives.supervised import sft_loss
from nemo_rl.training.trainer import build_trainer
from tests import tiny
from tests.objectives import functions
from tests.objectives.test_function import own_sft
from tests.training import layouts, megatron, oracle


@pytest.mark.parametrize("extra", ["automodel", pytest.param("mcore", marks=[pytest.mark.mcore, pytest.mark.nightly])])
def test_a_doubled_loss_gives_twice_the_gradient_and_one_rank_s_mistake_ends_the_step(tiny_model, extra):
    folder, small = tiny_model(), {"sequence_packing": {"train_mb_tokens": 24}}
    model, batch, factor = tiny.plain(folder), oracle.sample_batch(), SimpleNamespace(value=-2)
    pairs = oracle.pair_batch(model)
    twice = oracle.gradients(model, 2 * oracle.sft_loss(model, batch))
    in_a_file = sft_loss(SFTConfig(loss_function=f"{functions.__file__}:doubled"))
    dpo = DPOLoss(DPOConfig(loss_function=f"{functions.__file__}:dpo", reference_policy_kl_penalty=oracle.BETA))
    cases = [(batch, in_a_file, twice), (batch, own_sft(lambda logprobs: factor.value * logprobs), twice)]
    cases += [(pairs, dpo, oracle.gradients(model, oracle.dpo_loss(model, pairs)))]

    with start_cluster(ClusterConfig(device="cpu", gpus_per_node=2, hang_timeout_s=120), None, extra) as cluster:
        for layout in ("DP 2", "TP 2", "CP 2", "PP 2"):
            if extra == "mcore":
                config, tolerance = megatron.policy_of(folder, layout, **small), megatron.TOLERANCE
            else:
                cfg, tolerance = layouts.LAYOUTS[layout.replace("CP 2", "CP 2 ring")][1], layouts.TOLERANCE
                config = oracle.policy_config(folder, dtensor_cfg=cfg, **small)
            trainer = build_trainer(config, cluster.training)
            for own, loss, expected in cases:
                metrics = values(trainer.backward(own, loss))
                error, name = oracle.worst_error(oracle.gathered(trainer, "gradients"), expected)
                print(f"{extra}, {layout}: {error:.1e}")
                assert error < tolerance, (layout, name)
                assert loss is dpo or metrics["loss"] == pytest.approx(2 * metrics["nll_loss"])
        with pytest.raises(UserError, match=r"sft\.loss_function=.* no gradient"):  # only the last stage calls it
            trainer.backward(batch, own_sft(lambda logprobs: logprobs.detach()))
