"""The image tokens and the image processor of a tiny vision-language model, for each model family."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import transformers


class TinyImageProcessor(NamedTuple):
    """The settings with which a tiny model processes small images.

    `written` is what the chat template writes for an image. `tokens` holds the special tokens, under the names by which
    configs and processors look them up. `images` is the image processor's family and its settings, which suit the tiny
    model's sizes. `settings` goes into `processor_config.json`.
    """

    written: str
    tokens: dict[str, str]
    images: tuple[str, dict[str, Any]]
    settings: dict[str, Any]

    def save(self, folder: Path) -> None:
        family, sizes = self.images
        getattr(transformers, f"{family}ImageProcessorPil")(**sizes).save_pretrained(folder)
        (folder / "processor_config.json").write_text(json.dumps(self.settings))


def _tokens(form: str, names: str) -> dict[str, str]:
    return {f"{name}_token": form.format(name) for name in names.split()}


def of(model_type: str) -> TinyImageProcessor:
    """Return the settings for a model type. Any type that is not listed is treated as Idefics3, as SmolVLM is."""
    if model_type.startswith("qwen"):
        tokens = _tokens("<|{}_pad|>", "image video") | _tokens("<|{}|>", "vision_start vision_end")
        images = "Qwen2VL", {"patch_size": 4, "min_pixels": 64, "max_pixels": 1024}
        return TinyImageProcessor("<|vision_start|><|image_pad|><|vision_end|>", tokens, images, {})
    if model_type == "gemma3":
        images = "Gemma3", {"size": {"height": 16, "width": 16}}
        return TinyImageProcessor("<boi>", _tokens("<{}>", "image boi eoi"), images, {"image_seq_length": 4})
    if model_type == "gemma4":
        tokens = _tokens("<{}>", "image boi eoi audio boa eoa") | _tokens("<|{}|>", "video")
        images = "Gemma4", {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}
        return TinyImageProcessor("<image>", tokens, images, {})
    tokens = _tokens("<{}>", "image fake_token_around_image end_of_utterance global-img")
    images = (
        "Idefics3",
        {"do_image_splitting": False, "size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 16}},
    )
    return TinyImageProcessor("<image>", tokens, images, {"image_seq_len": 4})
