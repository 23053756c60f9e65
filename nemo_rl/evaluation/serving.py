"""`nemo-rl serve`: offers a model or a checkpoint through the endpoint that agents are trained on."""

import asyncio
import secrets
import signal
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import NoReturn

from nemo_rl.cluster.start import start_cluster
from nemo_rl.config.loading import ConfigError
from nemo_rl.config.schema.evaluation import EvalRecipe
from nemo_rl.errors import RunError, Terminated, UserError, printable
from nemo_rl.evaluation.model import open_model
from nemo_rl.evaluation.preflight import EvalPreflight
from nemo_rl.generation.registry import build_generator
from nemo_rl.models import quirks
from nemo_rl.rollouts.chat import ChatError, ChatReply, ChatRequest
from nemo_rl.rollouts.endpoint.server import Endpoint, listen
from nemo_rl.rollouts.session import ChatModel, Session
from nemo_rl.run.terminal import console

DEFAULT_LENGTH = 8192
"""The most tokens in a conversation, unless the model has fewer positions or an override sets a length."""


def serve(recipe: EvalRecipe, key: str | None) -> None:
    """Serve those who send `key`, or everyone if that is None, until SIGINT or SIGTERM."""
    with ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _terminate))
        listen(recipe.generation.endpoint).close()  # a port in use is refused before the weights are loaded
        (found := EvalPreflight()).check_model(_with_length(recipe))
        if problems := found.problems + found.unreachable:
            raise ConfigError(problems)
        stored, tokenizer = found.model, found.tokenizer
        assert stored and tokenizer is not None
        workers = stack.enter_context(start_cluster(recipe.cluster)).generation
        generator = stack.enter_context(closing(build_generator(stored.policy, workers, tokenizer, recipe.cluster)))
        generator.load_weights(stored)
        asyncio.run(_answer_requests(recipe, ChatModel(stored.policy, tokenizer, generator, recipe.data.add_bos), key))
    console.print("The server has stopped.")


def _terminate(*_: object) -> NoReturn:
    raise Terminated


def _with_length(recipe: EvalRecipe) -> EvalRecipe:
    if recipe.generation.max_total_sequence_length or "max_model_len" in recipe.generation.vllm_cfg.model_fields_set:
        return recipe
    positions = quirks.setting(open_model(recipe.as_policy()).config, "max_position_embeddings")
    length = {"max_total_sequence_length": min(positions or DEFAULT_LENGTH, DEFAULT_LENGTH)}
    return recipe.model_copy(update={"generation": recipe.generation.model_copy(update=length)})


async def _answer_requests(recipe: EvalRecipe, model: ChatModel, key: str | None) -> None:
    """Return after a signal, and raise if the engine fails."""
    generation, stopping, failures = recipe.generation, asyncio.Event(), []
    defaults = generation.model_dump(include={"temperature", "top_k", "top_p"})

    async def chat(request: ChatRequest) -> ChatReply:
        session = Session(model, secrets.randbits(63), None)  # one for each request, since it records its calls
        try:
            return await session.chat(replace(request, sampling=defaults | request.sampling))
        except UserError as refusal:
            raise ChatError(printable(str(refusal))) from None
        except RunError as failure:
            failures.append(failure)
            asyncio.get_running_loop().call_later(0.1, stopping.set)  # the caller hears of it first
            raise

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    endpoint = Endpoint(generation.endpoint, recipe.model_names[0], model.count_tokens)
    with endpoint.serving(key, chat):  # it outlives the server, or the last callers would hear that it is wrong
        async with endpoint:
            name, length = printable(recipe.model_names[0]), model.policy.max_total_sequence_length
            console.print(f"Serving {name}, with up to {length} tokens in a conversation, at {endpoint.base_url}")
            await stopping.wait()
    if failures:
        raise failures[0]
