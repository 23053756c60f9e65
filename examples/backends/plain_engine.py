"""A generation back end on plain transformers, with no cache. docs/adding-an-engine.md walks through it."""

import math

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from nemo_rl.generation.engine import Engine, Job, Launch, Output, Staged


class PlainEngine(Engine):
    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        config = AutoConfig.from_pretrained(launch.folder, **launch.overrides)
        self.model = AutoModelForCausalLM.from_config(
            config, dtype=getattr(torch, launch.dtype), attn_implementation="eager"
        )
        self.model.to(launch.device).eval()
        self.jobs: dict[int, tuple[Job, list[int]]] = {}

    def load(self, bucket: Staged) -> None:
        if unknown := self.model.load_state_dict(bucket.open(rank=0), strict=False).unexpected_keys:
            raise ValueError(f"this model's files and modules name their tensors differently: {unknown[0]}")

    def add(self, job: Job) -> None:
        self.jobs[job.id] = job, list(job.prompt)

    def abort(self, ids: list[int]) -> None:
        for number in ids:
            self.jobs.pop(number, None)

    @torch.no_grad()
    def step(self) -> list[Output]:
        """One more token for each job."""
        logits, outputs = {}, []
        for job, tokens in list(self.jobs.values()):
            if (text := tuple(tokens)) not in logits:
                logits[text] = self.model(torch.tensor([text], device=self.model.device)).logits[0, -1].float().cpu()
            token, logprob = draw(logits[text], job, position=len(tokens))
            tokens.append(token)
            if done := token in job.stop_token_ids or len(tokens) == len(job.prompt) + job.max_new_tokens:
                del self.jobs[job.id]
            outputs.append(Output(job.id, [token], [logprob], done))
        return outputs


def draw(logits: torch.Tensor, job: Job, position: int) -> tuple[int, float]:
    temperature, top_k, top_p = job.sampling.temperature, job.sampling.top_k, job.sampling.top_p
    ranked, tokens = (logits / (temperature or 1)).sort(descending=True)
    ranked[top_k or len(ranked) :] = -math.inf
    if top_p < 1:
        probs = ranked.softmax(0)
        ranked[probs.cumsum(0) - probs >= top_p] = -math.inf
    logprobs = ranked.log_softmax(0)
    noise = torch.from_numpy(np.random.default_rng([job.seed, position]).gumbel(size=len(tokens)))
    rank = int((logprobs + noise[tokens]).argmax()) if temperature else 0
    return int(tokens[rank]), float(logprobs[rank])
