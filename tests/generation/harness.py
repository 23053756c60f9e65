"""Generators over tiny models, and the plain-transformers oracles that they are compared with."""

import copy
import pickle

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from nemo_rl.cluster.interface import Rank
from nemo_rl.cluster.local import LocalGroup
from nemo_rl.config.schema.grpo import AsyncConfig
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.generation.interface import Request
from nemo_rl.generation.registry import build_generator
from nemo_rl.models.quirks import attention_implementation
from tests import tiny


class LiveWeights:
    """A trainer on one worker, whose model is read in place."""

    def __init__(self, folder):
        attention = attention_implementation(AutoConfig.from_pretrained(folder))
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation=attention)

    def buckets(self, workers):
        return BucketWeights(self.model).buckets(workers)

    def offload(self, keep_weights):
        pass


class BucketWeights:
    """A trainer elsewhere, whose tensors come five at a time."""

    model = None

    def __init__(self, source, dtype=torch.float32):
        names = {}
        for name, tensor in source.state_dict(keep_vars=True).items():
            names.setdefault(tensor, name)
        self.tensors = [(name, tensor.detach().to(dtype)) for tensor, name in names.items()]

    def buckets(self, workers):
        return (dict(self.tensors[start : start + 5]) for start in range(0, len(self.tensors), 5))

    def offload(self, keep_weights):
        pass


class Copies:
    """A group of workers that, like other processes, get only copies of what they are sent."""

    size, device_type, local = 3, "cpu", None

    def create(self, factory, *args):
        sent = pickle.dumps(args)
        self.objects = [factory(Rank(i, self.size, torch.device("cpu")), *pickle.loads(sent)) for i in range(self.size)]
        return self

    def call(self, method, *args):
        return self.scatter(method, [args] * self.size)

    def scatter_to_survivors(self, method, args, together):
        return self.scatter(method, args)

    def replace_lost(self):
        pass

    def scatter(self, method, args):
        return [getattr(one, method)(*copy.deepcopy(a)) for one, a in zip(self.objects, args, strict=True)]


def generator(
    folder,
    weights=None,
    *,
    workers=None,
    tokenizer=None,
    precision="float32",
    asynchrony=None,
    loaded=True,
    **generation,
):
    policy = PolicyConfig.model_validate(
        dict(model_name=folder, precision=precision, max_total_sequence_length=512, generation=generation)
    )
    workers, asynchrony = workers or LocalGroup("cpu"), AsyncConfig(**asynchrony or {})
    built = build_generator(policy, workers, tokenizer or tiny.tokenizer(), asynchrony=asynchrony)
    if loaded:
        built.load_weights(weights or LiveWeights(folder))
    return built


def prompt(length, seed=0):
    return torch.randint(3, tiny.VOCABULARY, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def uneven_requests():
    """Prompts and completions both shorter and longer than the window, in groups of different sizes."""
    shapes = [(11, 3, 10), (1, 1, 14), (4, 5, 8), (9, 2, 1), (15, 4, 3)]
    return [
        Request(prompt(length, index), range(10 * index, 10 * index + samples), new_tokens)
        for index, (length, samples, new_tokens) in enumerate(shapes)
    ]


@torch.no_grad()
def plain_logprobs(model, prompt, completion, temperature=1.0):
    logits = model(torch.tensor([[*prompt, *completion]])).logits[0, len(prompt) - 1 : -1].float() / temperature
    return logits.log_softmax(-1)[range(len(completion)), completion].tolist()


def logprob_error(model, requests, results, temperature=1.0):
    """The largest distance of a reported log-prob from a plain forward pass's."""
    errors = [
        torch.tensor(one.logprobs) - torch.tensor(plain_logprobs(model, request.prompt, one.token_ids, temperature))
        for request, group in zip(requests, results, strict=True)
        for one in group
    ]
    return torch.cat(errors).abs().max().item()


def tokens(results):
    return [[completion.token_ids for completion in group] for group in results]


def with_logits(folder, logits):
    """Weights of an untied Llama that gives these logits, by token id, whatever it reads; -1000 to other tokens."""
    model = tiny.plain(folder).requires_grad_(False)
    for parameter in model.parameters():
        parameter.zero_()
    model.model.embed_tokens.weight.fill_(1000.0)
    model.model.norm.weight.fill_(1.0)
    model.lm_head.weight[:, 0] = -1000.0
    for token, logit in logits.items():
        model.lm_head.weight[token, 0] = logit
    return BucketWeights(model)
