"""Real workers on gloo against plain one-process transformers. `tools/layout_table.py` runs the whole matrix."""

import json
from collections import Counter
from contextlib import ExitStack, nullcontext
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.distributed.tensor.parallel import parallelize_module

from nemo_rl.batch import Batch
from nemo_rl.cli.main import main
from nemo_rl.cluster.start import start_cluster
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.errors import UserError
from nemo_rl.generation.interface import Request, Sampling
from nemo_rl.generation.registry import build_generator
from nemo_rl.metrics import values
from nemo_rl.objectives.interface import TokenLogprobs
from nemo_rl.objectives.policy_gradient import PolicyGradientLoss
from nemo_rl.objectives.supervised import NLLLoss
from nemo_rl.parallel import tensor
from nemo_rl.rollouts.rollout import batch_of_groups
from nemo_rl.training.trainer import build_trainer
from tests import tiny
from tests.cluster.transfers import assert_refitted
from tests.models import test_frozen
from tests.training import layouts, oracle, plans, trees
from tests.training.layouts import Case

# Between them: every technique, family and algorithm, with and without sharing, and groups that leave out rank 0.
COVERING = [
    Case("llama", "DP 2", share=False),
    Case("gemma4", "DP 2, offloaded, recomputed"),
    Case("qwen3", "TP 2"),
    Case("gemma3", "TP 2+SP"),
    Case("gemma4", "CP 2 ring"),
    Case("qwen3_5", "CP 2 Ulysses"),
    Case("qwen3", "PP 2", "dpo"),
    Case("qwen3_moe", "EP 2"),
    Case("qwen2", "TP 2+SP", "sft", lora=True),
    Case("llama", "CP 2 ring", "rm"),
    Case("gemma3", "CP 4 ring"),
    Case("llama", "HSDP 2×2"),
    Case("qwen3", "DP×TP", share=False),
    Case("llama", "DP×CP"),
    Case("gemma3", "TP×CP"),
    Case("gemma3", "TP×PP"),
]


@pytest.fixture(scope="module")
def clusters():
    """`clusters(n)` is a cluster of n workers, which the module's tests share."""
    with ExitStack() as stack:
        config = partial(ClusterConfig, device="cpu", hang_timeout_s=120)
        yield cache(lambda size: stack.enter_context(start_cluster(config(gpus_per_node=size))))


def trainer_on(clusters, folder, layout, **changes):
    size, cfg = layouts.LAYOUTS[layout]
    policy = oracle.policy_config(folder, **changes | {"dtensor_cfg": cfg | changes.get("dtensor_cfg", {})})
    return build_trainer(policy, clusters(size).training), policy


def assert_gradients(trainer, model, expected):
    error, name = oracle.worst_error(oracle.gathered(trainer, "gradients"), oracle.gradients(model, expected))
    assert error < layouts.TOLERANCE, name


def assert_case(case, folder, workers):
    gradient, name, steps = layouts.measure(case, folder, workers)
    assert gradient < layouts.TOLERANCE, name
    assert steps < layouts.TOLERANCE


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=[] if case in COVERING else pytest.mark.nightly)
        for case in layouts.matrix()
        if case.workers > 1
    ],
    ids=str,
)
def test_a_layout_gives_the_one_device_loss_and_gradients(clusters, tiny_model, case):
    assert_case(case, tiny_model(case.family), clusters(case.workers).training)


@pytest.mark.parametrize("layout", ["TP+SP×CP, recomputed", "CP 2 Ulysses"])
def test_a_model_wide_enough_for_the_cpus_kernels_gives_them_too(clusters, tiny_model, layout):
    assert_case(case := Case("qwen3", layout), tiny_model("qwen3", **tiny.WIDE), clusters(case.workers).training)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *(("gemma3", layout) for layout in ("TP 2+SP", "CP 2 ring", "PP 2", "TP×CP")),
        ("qwen3_5", "CP 2 Ulysses"),
        *(pytest.param("llama", layout, marks=pytest.mark.nightly) for layout in ("DP 2", "TP 2", "CP 4 ring")),
    ],
)
def test_a_tree_gives_the_loss_and_gradients_of_its_separate_calls(clusters, tiny_model, family, layout):
    trainer, _ = trainer_on(clusters, tiny_model(family), layout, sequence_packing={"train_mb_tokens": 110})
    trees.assert_equals_separate_calls(trainer, tiny.plain(tiny_model(family)))


@pytest.mark.parametrize(("layout", "attention"), [("CP 2 ring", "eager"), ("CP 2 Ulysses", "sdpa")])
def test_context_parallelism_takes_any_attn_implementation(clusters, tiny_model, layout, attention):
    cfg, folder = {"automodel_kwargs": {"attn_implementation": attention}}, tiny_model("gemma3")
    trees.assert_equals_separate_calls(trainer_on(clusters, folder, layout, dtensor_cfg=cfg)[0], tiny.plain(folder))


def test_four_stages_tie_the_embeddings_and_scale_them_once(clusters, tiny_model):
    folder = tiny_model(
        "granite", num_hidden_layers=5, tie_word_embeddings=True, embedding_multiplier=3.0, attention_multiplier=0.3
    )
    assert_case(Case("granite", "PP 4"), folder, clusters(4).training)


def test_the_tutorials_trainer_gives_the_one_device_gradients_under_tp_and_pp(clusters, tiny_model):
    model, batch = tiny.plain(tiny_model("qwen3")), oracle.sample_batch()
    trainer, _ = trainer_on(clusters, tiny_model("qwen3"), "TP×PP", trainer=oracle.TITAN)
    trainer.backward(batch, NLLLoss())
    assert_gradients(trainer, model, oracle.sft_loss(model, batch))


@pytest.mark.parametrize("layout", ["CP 2 ring", "TP×CP"])
def test_a_system_prompt_that_groups_share_may_be_cut_by_a_shards_edge(clusters, tiny_model, layout):
    model, batch = tiny.plain(tiny_model("gemma3")), oracle.with_trunk(oracle.sample_batch(), tokens=30)
    trainer, _ = trainer_on(clusters, tiny_model("gemma3"), layout)
    trainer.backward(batch, NLLLoss())
    assert_gradients(trainer, model, oracle.sft_loss(model, batch))


class _Spy(ExitStack):
    """On each worker, records what Automodel's sharder returns and which styles `parallelize_module` is given."""

    def __init__(self, rank):
        from nemo_automodel.components.distributed.context_parallel.sharder import ContextParallelSharder

        super().__init__()
        self._shards, shard = [], ContextParallelSharder.shard_token_tensor

        def recording(*args, **kwargs):
            self._shards.append(shard(*args, **kwargs))
            return self._shards[-1]

        self.enter_context(mock.patch.object(ContextParallelSharder, "shard_token_tensor", recording))
        self._plans = self.enter_context(mock.patch.object(tensor, "parallelize_module", wraps=parallelize_module))

    def shards(self):
        return [shard.tolist() for shard in self._shards]

    def styles(self):
        """For the last part of each module's name, the first class of torch's that its style derives from."""
        return {
            name.rpartition(".")[2]: next(c.__name__ for c in type(style).__mro__ if c.__module__.startswith("torch."))
            for name, style in self._plans.call_args.args[2].items()
        }


@pytest.fixture
def spy(clusters):
    """`spy(n)` watches the cluster of n workers until the test ends."""

    def start(size):
        stack.callback((remote := clusters(size).training.create(_Spy)).call, "close")
        return remote

    with ExitStack() as stack:
        yield start


def test_ids_positions_and_targets_pass_through_automodels_sharder(clusters, spy, tiny_model):
    watched, (trainer, _) = spy(2), trainer_on(clusters, tiny_model("llama"), "CP 2 ring")
    batch = Batch.from_lists([list(range(10, 18))], [[False] * 2 + [True] * 6])
    trainer.backward(batch, NLLLoss())
    first, second = watched.call("shards")  # a target is its index in the batch and its id
    assert first == [[10, 11, 16, 17], [0, 1, 6, 7], [[[-1, -1]], [[2, 12]], [[7, 17]], [[-1, -1]]]]
    assert second == [[12, 13, 14, 15], [2, 3, 4, 5], [[[3, 13]], [[4, 14]], [[5, 15]], [[6, 16]]]]
    model = tiny.plain(tiny_model("llama"))
    assert_gradients(trainer, model, oracle.sft_loss(model, batch))


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3"])
def test_tp_and_sp_are_a_plan_of_torchs_styles_also_with_lora_and_pp(clusters, spy, tiny_model, family):
    watched = spy(4)
    assert_case(Case(family, "TP+SP×PP", "sft", lora=True), tiny_model(family), clusters(4).training)
    expected = dict.fromkeys(["q_proj", "gate_proj", "up_proj"], "ColwiseParallel")
    expected |= dict.fromkeys(["o_proj", "down_proj"], "RowwiseParallel")
    expected |= {"self_attn": "PrepareModuleInput", "mlp": "PrepareModuleInput", "input_layernorm": "SequenceParallel"}
    assert all(expected.items() <= styles.items() for styles in watched.call("styles"))


def test_the_covering_cases_are_in_the_matrix():
    assert set(COVERING) <= set(layouts.matrix())


@pytest.mark.gpu
@pytest.mark.parametrize("case", [case for case in COVERING if case.workers == 2], ids=str)
def test_a_layout_on_gpus_gives_the_one_device_loss_and_gradients(tiny_model, case):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    with start_cluster(ClusterConfig(device="cuda", gpus_per_node=2)) as cluster:
        assert_case(case, tiny_model(case.family), cluster.training)


@pytest.mark.parametrize("layout", ["DP 2", "EP 2"])
def test_a_rank_with_no_samples_or_with_fewer_passes_does_not_hang(clusters, tiny_model, layout):
    model = tiny.plain(tiny_model("qwen3_moe"))
    trainer, _ = trainer_on(clusters, tiny_model("qwen3_moe"), layout, sequence_packing={"enabled": False})
    for groups in ([(4, [5])], [(2, [30]), (2, [1, 1, 2]), (3, [2])]):
        batch = oracle.grpo_batch(model, groups)
        if len(groups) > 1:
            batch.samples["advantages"][-1] = 0  # and one rank alone has a pass with no gradient
        expected = oracle.loss(model, batch, kl=0)
        assert values(trainer.backward(batch, oracle.grpo_loss(kl=0)))["loss"] == pytest.approx(
            expected.item(), rel=1e-5
        )
        assert_gradients(trainer, model, expected)


def test_top_k_and_top_p_span_the_vocabulary_shards(clusters, tiny_model):
    single, sharded = (trainer_on(clusters, tiny_model("gemma2"), layout)[0] for layout in ("one worker", "TP 2"))
    batch = oracle.grpo_batch(tiny.plain(tiny_model("gemma2")))
    del batch.tokens["prev_logprobs"]
    for head in (TokenLogprobs(0.7, 5, 0.9), TokenLogprobs(0.7, None, 0.5)):
        torch.testing.assert_close(sharded.infer(batch, head), single.infer(batch, head), atol=1e-5, rtol=0)
        for trainer in (single, sharded):
            trainer.backward(batch, PolicyGradientLoss(oracle.grpo_loss().config, head))
        assert oracle.worst_error(*(oracle.gathered(t, "gradients") for t in (sharded, single)))[0] < layouts.TOLERANCE


@pytest.mark.parametrize(
    ("family", "layout", "lora"),
    [
        ("gemma3", "DP 2", False),
        ("qwen3", "PP 2", False),
        ("qwen2", "TP 2", True),
        ("qwen3_moe", "EP 2", False),
        ("gemma3", "TP×PP", False),
    ],
)
def test_the_engine_is_refitted_from_a_layout_in_bounded_buckets(clusters, tiny_model, family, layout, lora):
    settings = {"optimizer": {"kwargs": {"lr": 1e-2}}, "refit_buffer_size_gb": 40_000 / 2**30}
    trainer, policy = trainer_on(
        clusters, tiny_model(family), layout, dtensor_cfg={"lora_cfg": {"enabled": lora}}, **settings
    )
    trainer.train(oracle.sample_batch(), NLLLoss())
    sizes = [sum(tensor.nbytes for tensor in bucket.values()) for bucket in trainer.tensors("refit")]
    assert len(sizes) > 2 and max(sizes) <= 40_000

    # On the trainer's workers if it has two. Then to another group, the driver's own, from the same trainer.
    for workers in (clusters(2).generation, clusters(1).generation):
        generator = build_generator(policy, workers, tiny.tokenizer())
        generator.load_weights(trainer.weights())
        assert_refitted(generator, trainer)
    requests = [Request([1, 9 + at, 30], [at, 10 + at], 9) for at in range(3)]
    batch = batch_of_groups(requests, generator.generate(requests, Sampling()))
    sampled = batch.tokens["generation_logprobs"]
    torch.testing.assert_close(trainer.infer(batch, TokenLogprobs())["logprobs"], sampled, atol=2e-5, rtol=0)
    assert (oracle.logprobs(tiny.plain(tiny_model(family)), batch) - sampled).abs().max() > 0.1


@pytest.mark.parametrize(
    ("family", "layout", "base"),
    [
        ("qwen3", "DP 2", "nf4"),
        ("gemma3", "DP 2", "bfloat16"),
        ("llama", "DP 2, offloaded, recomputed", "nf4"),
        ("gemma3", "TP 2+SP", "bfloat16"),
        ("qwen2", "CP 2 ring", "nf4"),
        ("qwen3", "PP 2", "nf4"),
        ("qwen3_moe", "EP 2", "nf4"),
    ],
)
def test_a_narrow_base_gives_one_workers_gradients(clusters, tiny_model, family, layout, base):
    trainer = test_frozen.trainer_of(tiny_model(family), base, clusters(2).training, layouts.LAYOUTS[layout][1])
    test_frozen.assert_gradients(trainer, tiny_model(family), base)


@pytest.mark.parametrize(
    ("family", "precision", "tolerance"), [("qwen3_moe", "float32", 2e-5), ("qwen3", "bfloat16", 0.06)]
)
def test_a_sharded_base_is_sent_once_and_then_only_the_adapter(
    clusters, tiny_model, monkeypatch, family, precision, tolerance
):
    trainer = test_frozen.trainer_of(folder := tiny_model(family), "nf4", clusters(2).training, precision=precision)
    policy, call, sent = test_frozen.policy_of(folder, "nf4", precision=precision), trainer.remote.call, []

    def noting(method, *args):
        for bucket in args[1].buckets if method == "send" else ():
            sent.extend(bucket.contents.entries.items())
        return call(method, *args)

    monkeypatch.setattr(trainer.remote, "call", noting)
    generator = build_generator(policy, clusters(2).generation, tiny.tokenizer())
    test_frozen.assert_sampler_follows(trainer, generator, tolerance)
    assert {("lora_" in name, count) for name, count in Counter(name for name, _ in sent).items()} == {
        (True, 2),
        (False, 1),
    }
    assert dict(sent)["model.layers.0.self_attn.q_proj.weight"][0] == torch.uint8


@pytest.mark.parametrize("layout", ["TP 2+SP", "PP 2"])
def test_bfloat16_gives_one_workers_loss_within_its_rounding(clusters, tiny_model, layout):
    batch = oracle.sample_batch()
    trainers = [
        trainer_on(clusters, tiny_model("gemma3"), name, precision="bfloat16")[0] for name in ("one worker", layout)
    ]
    single, sharded = (values(trainer.train(batch, NLLLoss())) for trainer in trainers)
    assert sharded == pytest.approx(single, rel=2e-2)


@pytest.mark.parametrize("layout", ["one worker", "EP 2", "CP 2 ring", "PP 2", "TP 2+SP"])
def test_router_replay_trains_with_the_experts_that_were_first_chosen(clusters, tiny_model, layout):
    model = tiny.plain(tiny_model("qwen3_moe"))
    batch = oracle.sample_batch()
    changes = {"router_replay": {"enabled": True}, "dtensor_cfg": {"activation_checkpointing": True}}
    trainer, _ = trainer_on(
        clusters, tiny_model("qwen3_moe"), layout, sequence_packing={"train_mb_tokens": 60}, **changes
    )
    trainer.infer(batch, TokenLogprobs())
    ids, real = oracle.padded(batch)
    logits = torch.stack(model(ids, output_router_logits=True).router_logits, 1)[real.flatten()]
    assert torch.equal(batch.tokens["routed_experts"].long(), logits.topk(2).indices)

    # As if an update had changed the routers' minds: they would now choose other experts than the recorded ones.
    routes = batch.tokens["routed_experts"] = (batch.tokens["routed_experts"] + 1) % 4
    free = oracle.sft_loss(model, batch).item()
    for index, layer in enumerate(model.model.layers):
        chosen = torch.zeros(real.numel(), 2, dtype=torch.long).index_put((real.flatten(),), routes[:, index].long())
        layer.mlp.gate.register_forward_hook(lambda _, x, y, at=chosen: (y[0], y[0].softmax(-1).gather(1, at), at))
    expected = oracle.sft_loss(model, batch)
    assert values(trainer.backward(batch, NLLLoss()))["loss"] == pytest.approx(expected.item(), rel=1e-5) != free
    assert_gradients(trainer, model, expected)


def with_plan(clusters, folder, name):
    return trainer_on(clusters, folder, "TP 2", dtensor_cfg={"custom_parallel_plan": f"{plans.__file__}:{name}"})[0]


def test_a_custom_plan_keeps_embeddings_tied_and_sums_the_qk_norms(clusters, tiny_model):
    folder = tiny_model("qwen3", vocab_size=260)
    model, batch, trainer = tiny.plain(folder), oracle.sample_batch(), with_plan(clusters, folder, "right")
    trainer.backward(batch, NLLLoss())
    assert_gradients(trainer, model, oracle.sft_loss(model, batch))


def test_a_plan_that_unties_the_embeddings_is_refused_unless_the_check_is_skipped(
    clusters, tiny_model, monkeypatch, caplog
):
    with pytest.raises(UserError, match=r"unties the model's embeddings.*NRL_SKIP_TIED_WEIGHT_CHECK=1"):
        with_plan(clusters, tiny_model("qwen3"), "untying")
    monkeypatch.setenv("NRL_SKIP_TIED_WEIGHT_CHECK", "1")
    model, batch, trainer = (
        tiny.plain(tiny_model("qwen3")),
        oracle.sample_batch(),
        with_plan(clusters, tiny_model("qwen3"), "untying"),
    )
    trainer.backward(batch, NLLLoss())
    assert "unties the model's embeddings" in caplog.text
    assert_gradients(trainer, model, oracle.sft_loss(model, batch))


@pytest.fixture
def command(clusters, tiny_model, tmp_path, monkeypatch, capsys):
    """Runs a command on the module's two workers. Gives its status and all that it printed."""
    monkeypatch.setattr("nemo_rl.run.launch.start_cluster", lambda *_: nullcontext(clusters(2)))
    (tmp_path / "recipe.yaml").write_text(
        f"policy: {{model_name: {tiny_model('qwen3')}}}\nlogger: {{log_dir: {tmp_path}}}\n"
        "cluster: {gpus_per_node: 2}\ndata: {train: {dataset_name: arithmetic}}"
    )

    def run(name, *arguments):
        status = main([name, "--config", str(tmp_path / "recipe.yaml"), *arguments])
        return SimpleNamespace(status=status, text="".join(capsys.readouterr()))

    return run


def test_verify_passes_a_right_layout_cut_to_one_layer(command):
    cfg = "policy.dtensor_cfg"
    result = command("verify", "--layers", "1", f"{cfg}.context_parallel_size=2", f"{cfg}.lora_cfg.enabled=true")
    assert result.status == 0 and result.text.count("agrees") == 5


@pytest.mark.parametrize(
    ("plan", "culprit"),
    [
        ("unreduced", "model.layers.1.mlp (module outputs)"),
        ("hides_the_norms", "model.layers.1.self_attn.k_norm.weight (gradients)"),
    ],
)
def test_verify_names_the_first_module_that_a_wrong_plan_spoils(command, plan, culprit):
    key = "policy.dtensor_cfg"
    result = command("verify", f"{key}.tensor_parallel_size=2", f"{key}.custom_parallel_plan={plans.__file__}:{plan}")
    assert result.status == 1 and f"The first to differ is {culprit}" in result.text


def test_each_of_13_validation_rows_counts_once_at_batch_4_on_two_workers(command, tiny_model, tmp_path):
    rows = [{"prompt": f"q{index}", "completion": "yes" * (1 + index % 4)} for index in range(13)]
    (file := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    overrides = [f"data.validation.data_path={file}", "policy.train_global_batch_size=4"]
    assert command("sft", *overrides, "sft.val_at_start=true", "sft.max_num_steps=0").status == 0
    loss = json.loads((tmp_path / "exp_001/metrics.jsonl").read_text())["validation/val_loss"]
    assert loss == pytest.approx(oracle.completion_loss(tiny.plain(tiny_model("qwen3")), rows), rel=1e-5)
