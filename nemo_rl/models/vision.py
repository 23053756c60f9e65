"""Feeds images to a language model, by replacing placeholder tokens' embeddings with the vision tower's features.

transformers does this for whole padded samples. Here it is done for any part of a packed sequence, so we call the
model's `get_image_features` and its decoder directly, and skip its code between them.
"""

import itertools
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from nemo_rl.batch import Image
from nemo_rl.errors import UserError
from nemo_rl.kernels.attention.blocks import AttentionSpan
from nemo_rl.models.quirks import looks_ahead


def towers(model: Any) -> dict[str, nn.Module]:
    """Return by name the modules that turn pixels into embeddings: the vision tower and any projection after it."""
    beside = dict(model.model.named_children())
    return {
        name: module for name, module in beside.items() if module is not model.get_decoder() and "audio" not in name
    }


def rotary_positions(depths: Tensor, images: Sequence[Image]) -> Tensor:
    """Return one sample's [3, length] M-RoPE positions in time, height and width (Wang et al., 2024).

    `depths` are its plain positions, which all three equal if no image is on a grid. In a tree, an image moves only the
    tokens that descend from it.
    """
    positions = depths.repeat(3, 1)
    for image in images:
        if image.grid:
            first, end, cells = image.places[0], image.places[-1] + 1, torch.arange(len(image.places))
            positions[:, first:end] = positions[0, first] + torch.stack(
                [cells * 0, cells // image.grid[1], cells % image.grid[1]]
            )
            descends = depths[end:].cummin(0).values > depths[first]
            positions[:, end:] -= image.position_lag * descends
    return positions


def _runs(offsets: Iterable[int]) -> list[range]:
    """Group ascending offsets into ranges of consecutive ones."""
    stretches = (list(run) for _, run in itertools.groupby(enumerate(offsets), lambda pair: pair[1] - pair[0]))
    return [range(run[0][1], run[-1][1] + 1) for run in stretches]


class ImageInputs:
    """The images of a packed sequence, as an input for a model that `hook_images` has prepared.

    Args:
        ids: the sequence's token ids.
        samples: for each sample, its images and its tokens' offsets in the sequence. Samples may share offsets.
        local: the offsets that this rank attends from; by default, all.
        embedded: those of `local` whose embeddings it has, which are fewer under sequence parallelism.
        positions: each token's depth, in host memory. It is needed only if a sample may be a tree.
    """

    def __init__(
        self,
        ids: Tensor,
        samples: Iterable[tuple[Sequence[Image], Tensor]],
        local: Tensor | None = None,
        embedded: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> None:
        self._ids = ids
        self._local = torch.arange(len(ids), device=ids.device) if local is None else local
        self._embedded = self._local if embedded is None else embedded
        self._placed: dict[tuple[int, ...], Image] = {}
        self._positions, on_grids = ids.new_zeros(3, len(ids)), False
        for images, offsets in samples:
            self._placed |= {tuple(offsets[list(image.places)].tolist()): image for image in images}
            depths = torch.arange(len(offsets)) if positions is None else positions[offsets.cpu()]
            self._positions[:, offsets] = rotary_positions(depths, images).to(ids.device)
            on_grids |= any(image.grid for image in images)
        self.positions = {"position_ids": self._positions[:, None, self._local]} if on_grids else {}
        """The decoder's `position_ids` argument under M-RoPE. It is empty for a model with plain positions."""

    def ahead(self, config: PreTrainedConfig) -> list[AttentionSpan]:
        """Return the spans that make attention bidirectional within each image or tile, if the model has that."""
        layers = looks_ahead(config)
        return [AttentionSpan(span, span, layers) for offsets in self._placed if layers for span in _runs(offsets)]

    def inputs(self, model: Any) -> dict[str, Any]:
        """Compute the decoder's arguments. Only the images of which this rank has a token are encoded, each once."""
        decoder, ids = model.get_decoder(), self._ids.clone()
        ids[[offset for offsets in self._placed for offset in offsets]] = decoder.config.pad_token_id or 0
        ids = ids[None, self._local]
        embeddings = decoder.get_input_embeddings()(ids)
        inputs = {"input_ids": None, **self.positions}
        if getattr(decoder, "hidden_size_per_layer_input", 0):  # Gemma 4 looks these up for the padding token
            inputs["per_layer_inputs"] = decoder.get_per_layer_inputs(ids, None)

        here = set(self._embedded.tolist())
        if placed := {offsets: image for offsets, image in self._placed.items() if not here.isdisjoint(offsets)}:
            encoded = _encode(model, placed.values(), ids.device)
            offsets, order = ids.new_tensor([offset for offsets in placed for offset in offsets]).sort()
            features = torch.cat([encoded[image.file] for image in placed.values()], dim=1)
            features = features[:, order[torch.isin(offsets, self._embedded)]].to(embeddings.dtype)
            mask = torch.isin(self._embedded, offsets)[None]
            embeddings = embeddings.masked_scatter(mask[..., None], features[0])
            if len(features) > 1:  # Qwen3-VL adds more features after each of its first layers
                inputs |= {"visual_pos_masks": mask, "deepstack_visual_embeds": list(features[1:])}
        if torch.is_grad_enabled():
            # FSDP reduces the gradients that exist, so a rank with no image needs zeros where the others have values.
            trained = (p for tower in towers(model).values() for p in tower.parameters() if p.requires_grad)
            embeddings = embeddings + sum(parameter.flatten()[:0].sum() for parameter in trained)
        return inputs | {"inputs_embeds": embeddings}


def _encode(model: Any, images: Iterable[Image], device: torch.device) -> dict[bytes, Tensor]:
    """Compute each image file's [depths, tokens, hidden] features. Images of one shape are batched together."""
    alike: dict[object, list[tuple[Image, dict[str, Tensor]]]] = {}
    for image in {image.file: image for image in images}.values():
        pixels = image.pixels()
        alike.setdefault(pixels["pixel_values"].shape, []).append((image, pixels))
    encoded = {}
    for members in alike.values():
        inputs = {name: torch.cat([pixels[name] for _, pixels in members]).to(device) for name in members[0][1]}
        output = model.model.get_image_features(**inputs, return_dict=True)
        depths = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        features = torch.stack([torch.cat(list(depth)) for depth in depths])
        counts = [len(image.places) for image, _ in members]
        if features.shape[1] != sum(counts):
            raise UserError(
                f"the vision tower gives {features.shape[1]} embeddings for images that the processor gives "
                f"{sum(counts)} tokens; make the sizes in tokenizer.processor_kwargs agree with each other"
            )
        encoded |= zip((image.file for image, _ in members), features.split(counts, dim=1), strict=True)
    return encoded


def hook_images(model: Any) -> None:
    """Let the model, or its decoder alone, take a `image_inputs` argument. The tower then runs inside FSDP's hooks."""
    model.get_decoder().register_forward_pre_hook(partial(_enter, model), with_kwargs=True)
    if model.config.model_type == "gemma4":  # it would embed a placeholder that was sampled as the padding token
        model.model.get_placeholder_mask = lambda ids, _: (torch.zeros_like(ids, dtype=torch.bool),) * 3


def _enter(model: Any, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    image_inputs: ImageInputs | None = kwargs.pop("image_inputs", None)
    return args, (kwargs | image_inputs.inputs(model) if image_inputs else kwargs)
