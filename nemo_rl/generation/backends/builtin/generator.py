"""The built-in engine as the driver sees it: requests are spread over workers, and weights are sent to them."""

import logging
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from nemo_rl.cluster.interface import WorkerGroup
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.errors import UserError
from nemo_rl.generation.backends.builtin.worker import Worker
from nemo_rl.generation.interface import Completion, Request, Sampling
from nemo_rl.generation.stopping import StopRule
from nemo_rl.models.loading import load_config
from nemo_rl.models.quirks import only_attends
from nemo_rl.training.interface import Weights

logger = logging.getLogger(__name__)


class BuiltinGenerator:
    """One whole model and one engine on each worker."""

    def __init__(self, policy: PolicyConfig, workers: WorkerGroup, tokenizer: PreTrainedTokenizerBase) -> None:
        config = load_config(policy)
        if not only_attends(config):
            logger.warning(
                "`%s` has layers that the engine's KV cache cannot serve, so generation uses transformers' own "
                "cache, one prompt's samples at a time, which is slower",
                config.model_type,
            )
        self._vocabulary = config.get_text_config().vocab_size
        self._size, self._group = workers.size, workers
        self._workers = workers.create(Worker, policy, config, StopRule(policy, config, tokenizer))

    def load_weights(self, weights: Weights) -> None:
        if self._workers.local is not None and weights.model is not None:
            self._workers.local.read_in_place(weights.model)
            return
        self._workers.call("begin_refit")
        for bucket in weights.buckets(self._group):
            self._workers.call("load_bucket", bucket)
        self._workers.call("end_refit")

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        for request in requests:
            self._check(request)
        shares = spread(requests, self._size)
        results = self._workers.scatter("generate", [([requests[i] for i in share], sampling) for share in shares])
        found: dict[int, list[Completion]] = {}
        for share, result in zip(shares, results, strict=True):
            found.update(zip(share, result, strict=True))
        return [found[index] for index in range(len(requests))]

    def _check(self, request: Request) -> None:
        if not len(request.prompt):
            raise UserError("a prompt has no tokens, so there is nothing to continue; check the data and its template")
        if request.max_new_tokens < 1:
            raise UserError(
                f"a prompt of {len(request.prompt)} tokens leaves no room to generate; "
                "raise policy.max_total_sequence_length"
            )
        for token in (min(request.prompt), max(request.prompt)):
            if not 0 <= token < self._vocabulary:
                raise UserError(
                    f"a prompt has the token id {token}, but the model's ids are 0 to {self._vocabulary - 1}; "
                    "set policy.tokenizer.name to the model's own tokenizer"
                )


def spread(requests: Sequence[Request], workers: int) -> list[list[int]]:
    """For each worker, the indices of its requests: the one with most tokens goes to the least loaded, and so on."""
    tokens = [len(request.prompt) + len(request.seeds) * request.max_new_tokens for request in requests]
    shares: list[list[int]] = [[] for _ in range(workers)]
    loads = [0] * workers
    for index in sorted(range(len(requests)), key=lambda index: -tokens[index]):
        lightest = loads.index(min(loads))
        shares[lightest].append(index)
        loads[lightest] += tokens[index]
    return shares
