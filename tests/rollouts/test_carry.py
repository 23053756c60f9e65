"""The bookkeeping of partial rollouts, on an engine whose samples have the lengths that their prompts state."""

import json
import math
import tempfile
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl.config.schema.recipe import GRPORecipe, LoopRecipe
from nemo_rl.data.examples import Prompt
from nemo_rl.data.sampler import BatchSampler
from nemo_rl.errors import UserError
from nemo_rl.generation.interface import Completion, Request, Sampling
from nemo_rl.library.loop import _problems
from nemo_rl.metrics import Step, values
from nemo_rl.preflight.rollouts import rollout_problems
from nemo_rl.rollouts.carry import Carry

LONGEST = 12


def recipe(kind=GRPORecipe, budget=None, loss=None, env=None, **grpo):
    grpo = {"num_generations_per_prompt": 2, "partial_rollout": {"enabled": True, "token_budget": budget}, **grpo}
    loss = {"use_importance_sampling_correction": True} if loss is None else loss
    policy = {"model_name": "any", "generation": {"max_new_tokens": LONGEST}}
    return kind.model_validate({"grpo": grpo, "loss_fn": loss, "policy": policy, "env": env or {}})


class Rows(list):
    """A row is the lengths of its two samples, which are also its prompt."""

    def __getitem__(self, index):
        return Prompt([*super().__getitem__(index)], [], {}, "env", f"row {index}")


class World:
    """Each token that is drawn is the number of the step that drew it. The engine itself stops at `engine_limit`."""

    def __init__(self, rows, size, budget, epochs=1, engine_limit=LONGEST):
        self.sampler = BatchSampler(Rows(rows), size, shuffle=False, seed=0, max_epochs=epochs)
        runner = SimpleNamespace(generator=self, request=lambda own, seeds: Request(own.token_ids, seeds, LONGEST))
        self.carry, self.number, self.engine_limit = Carry(recipe(budget=budget), runner, Sampling()), 0, engine_limit

    def generate(self, requests, sampling):
        def completion(request, index):
            length, old = request.prompt[index], request.drawn[index].token_ids if request.drawn else []
            ids = old + [self.number] * (min(length, request.max_new_tokens, self.engine_limit) - len(old))
            return Completion(ids, [-token / 8 for token in ids], "stop" if len(ids) == length else "length")

        return [[completion(request, index) for index in range(2)] for request in requests]

    def step(self):
        """Returns the next step's metrics, and the row, the age and the samples of each of its groups."""
        if not (prompts := self.sampler.next_batch()):
            return None
        self.number += 1
        step = Step(self.number, prompts, put_back=self.sampler.put_back)
        step.peek = lambda: chain.from_iterable(iter(self.sampler.lookahead().next_batch, None))
        taken = self.carry.take(step, prompts)
        self.carry.reached()
        return values(step.metrics), [(prompt.index, self.number - own.step, own.drawn) for prompt, own in taken]

    def resume(self, other, folder, settings=None):
        other.carry.save(folder, {"temperature": 1})
        self.sampler.load_state_dict(json.loads(json.dumps(other.sampler.state_dict())))
        self.carry.load(folder, settings or {"temperature": 1})
        self.number = other.number


ROWS = [(2, 3), (1, 10), (4, 4), (1, 1), (2, 2), (3, 6), (1, 1), (20, 1)]


def test_a_run_worked_by_hand():
    steps = list(iter(World(ROWS, 2, budget=4).step, None))
    # Step 1 starts row 2 in a second round, since row 1 is unfinished. Row 4 finishes in step 2 and waits, so step 3
    # begins with one new row, and needs a second round for it.
    expected = [[(0, 0), (2, 0)], [(1, 1), (3, 0)], [(4, 1), (5, 0)], [(6, 1), (7, 0)]]
    assert [[group[:2] for group in groups] for _, groups in steps] == expected
    names = ("generation_rounds", "carried_groups", "unfinished_samples", "carried_share")
    found = [[metrics[name] for name in names] for metrics, _ in steps]
    assert found == [[2, 1, 1, 0], [1, 1, 0, 0.5], [2, 1, 0, 0.5], [2, 0, 0, 0.5]]
    assert steps[1][1][0][2][1].token_ids == [1] * 8 + [2] * 2


@given(
    st.lists(st.tuples(*[st.sampled_from([1, 1, 2, 3, 4, 7, 12, 20])] * 2), min_size=4, max_size=30),
    st.integers(1, 4),
    st.integers(1, 11),
    st.sampled_from([LONGEST, 8]),
    st.integers(0, 6),
)
def test_each_prompt_is_trained_once_whole_and_in_time_also_across_a_resume(rows, size, budget, limit, stop):
    first, second = World(rows, size, budget, 2, limit), World(rows, size, budget, 2, limit)
    steps = list(iter(World(rows, size, budget, 2, limit).step, None))
    groups = [group for _, own in steps for group in own]
    assert {len(own) for _, own in steps} == {size}
    assert sorted(row for row, _, _ in groups) == sorted([*range(len(rows) // size * size)] * 2)
    for row, age, drawn in groups:
        assert [len(own.token_ids) for own in drawn] == [min(length, limit) for length in rows[row]]
        assert age < math.ceil(LONGEST / budget)

    before = [step for _ in range(stop) if (step := first.step())]
    with tempfile.TemporaryDirectory() as folder:
        second.resume(first, Path(folder, "carried"))
    assert before + list(iter(second.step, None)) == steps


def test_groups_stop_waiting_once_the_samples_have_become_short():
    steps = list(iter(World([(12, 12)] * 6 + [(1, 1)] * 14, 2, budget=4).step, None))
    assert [metrics["carried_groups"] for metrics, _ in steps[:1] + steps[-4:]] == [4, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [(ROWS, {"temperature": 2}, "because temperature has"), ([(2, 3), (2, 10), *ROWS[2:]], None, "of row 1 has")],
)
def test_samples_of_other_settings_or_another_prompt_are_drawn_again(tmp_path, caplog, rows, settings, message):
    first, second = World(ROWS, 2, budget=4), World(rows, 2, budget=4)
    first.step()
    second.resume(first, tmp_path / "carried", settings)
    groups = [group for _, own in iter(second.step, None) for group in own]
    assert sorted(row for row, _, _ in groups) == [1, 3, 4, 5, 6, 7]
    assert not any(1 in own.token_ids for _, _, drawn in groups for own in drawn)
    assert message in caplog.text


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "groups.json").write_text('{"format_version": 2}')
    with pytest.raises(UserError, match=r"has format 2.*upgrade"):
        World(ROWS, 2, budget=4).carry.load(tmp_path, {})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss": {}}, "override with loss_fn.use_importance_sampling_correction=true"),
        ({"budget": LONGEST}, "token_budget=12 would carry nothing"),
        ({"loss": {}, "adv_estimator": {"name": "online_dpo"}}, "Online DPO has no correction"),
        ({"async_grpo": {"enabled": True}}, "is for a synchronous run"),
        ({"max_rollout_turns": 2}, "not episodes of grpo.max_rollout_turns=2"),
        ({"env": {"mine": {"agent": "my.agent"}}}, "agent or tools in env.mine"),
    ],
)
def test_what_cannot_be_carried_is_refused(changes, message):
    assert not list(rollout_problems(recipe()))
    (problem,) = (own for own in rollout_problems(recipe(**changes)) if "partial_rollout" in own)
    assert message in problem


def test_a_loop_of_ones_own_refuses_the_key():
    (problem,) = _problems(recipe(LoopRecipe))
    assert "override with ~grpo.partial_rollout" in problem
