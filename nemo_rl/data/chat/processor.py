"""Wraps a vision-language model's processor, which gives an image's placeholder tokens and its pixel values."""

import functools
import importlib
import inspect
import io
import itertools
import json
import sys
from pathlib import Path
from typing import Any

import PIL.Image
from torch import Tensor

from nemo_rl.batch import Image
from nemo_rl.data.examples import Unusable
from nemo_rl.data.formats.images import decoded
from nemo_rl.data.formats.messages import IMAGE, Message
from nemo_rl.errors import UserError

_VISION_INPUTS = ("pixel_values", "pixel_attention_mask", "image_grid_thw", "image_position_ids")


def processor_class(family: str) -> Any:
    """Return a model family's processor class, changed to work without its video and audio parts.

    Those parts need libraries that are not installed.
    """
    import transformers

    module = "transformers.models.gemma4.image_processing_{}gemma4"
    if family == "Gemma4" and not transformers.utils.is_torchvision_available():
        # In transformers 5.18 it imports two names from the torchvision module, which the Pillow one has too.
        sys.modules.setdefault(module.format(""), importlib.import_module(module.format("pil_")))
    kind = getattr(transformers, f"{family.replace('SmolVLM', 'Idefics3')}Processor")  # they write the same text
    return type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})


class Processor:
    """Prepares the images of a conversation for the tokenizer and the vision tower.

    It always uses transformers' Pillow back end, so that pixel values are the same on every machine. `changes` are the
    recipe's `processor_kwargs`.
    """

    def __init__(
        self, name: str | Path, tokenizer: Any, changes: dict[str, Any], offline: bool, trusted: bool = False
    ) -> None:
        import transformers
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        self._tokenizer, source = tokenizer, {"local_files_only": offline}
        self._settings = transformers.ProcessorMixin.get_processor_dict(name, **source)[0]
        self.chat_template = self._settings.pop("chat_template", None)
        images = AutoImageProcessor.from_pretrained(name, backend="pil", trust_remote_code=trusted, **source)
        family = next(own for own in type(images).__mro__ if own.__module__.startswith("transformers."))
        kind = processor_class(family.__name__.removesuffix("ImageProcessorPil"))
        own = set(inspect.signature(kind).parameters) - {*kind.get_attributes(), "kwargs", "chat_template"}
        if unknown := changes.keys() - (known := own | images.valid_kwargs.__annotations__.keys()):
            raise UserError(f"{min(unknown)} is not a setting of the processor; it has {', '.join(sorted(known))}")
        self._settings |= {key: value for key, value in changes.items() if key in own}
        self._images = images.from_dict(images.to_dict() | {k: v for k, v in changes.items() if k not in own})
        parts = dict.fromkeys(kind.get_attributes()) | {"image_processor": self._images, "tokenizer": tokenizer}
        self._text = kind(**parts, **{key: value for key, value in self._settings.items() if key in own})
        self._token: str = self._text.image_token  # what a chat template writes for an image
        self._id = self._text.image_token_ids[0]
        self._process = functools.partial(_pixels, self._images)
        self._shapes: dict[tuple[int, int], tuple[str, int, tuple[int, int] | None]] = {}
        self._shape((224, 224))

    def _shape(self, size: tuple[int, int]) -> tuple[str, int, tuple[int, int] | None]:
        """Return the placeholder text for an image of this size, its number of image tokens, and their grid."""
        if size not in self._shapes:
            tiles = {"return_row_col_info": True} if hasattr(self._images, "do_image_splitting") else {}
            output = self._images([PIL.Image.new("RGB", size)], return_tensors="pt", **tiles)
            text, grid = self._text.replace_image_token(output, 0), None
            if "image_grid_thw" in output:
                _, rows, columns = (output["image_grid_thw"][0] // self._images.merge_size).tolist()
                grid = rows, columns
            self._shapes[size] = text, self._tokenizer.encode(text, verbose=False).count(self._id), grid
        return self._shapes[size]

    def form(self) -> object:
        """Describe the output for a test image. Two models can share pixel values only if this is equal for both."""
        PIL.Image.new("RGB", size := (640, 480)).save(file := io.BytesIO(), "PNG")
        return self._shape(size), {name: values.shape for name, values in self._process(file.getvalue()).items()}

    def insert_image_text(self, messages: list[Message]) -> tuple[list[Message], list[Image]]:
        """Replace each `IMAGE` marker by the image's placeholder text, set between two markers.

        Return the new messages and their images. Each image's token positions count from 0 until `locate_images` sets
        them.
        """
        written, images = [], []
        reserved = {self._token, self._tokenizer.convert_ids_to_tokens(self._id)}
        for message in messages:
            content, *rests = message["content"].split(IMAGE)
            if stray := [token for token in reserved if token in message["content"]]:
                raise Unusable("its text holds the token for an image, with no image", stray[0])
            for file, rest in zip(message.get("images", ()), rests, strict=True):
                try:
                    text, count, grid = self._shape(decoded(file).size)
                except ValueError as error:
                    raise Unusable("the processor refuses an image", str(error)[:200]) from error
                content += f"{IMAGE}{text}{IMAGE}{rest}"
                images.append(Image(file, tuple(range(count)), grid, self._process))
            written.append({key: value for key, value in message.items() if key != "images"} | {"content": content})
        return written, images

    def as_content_parts(self, written: list[Message]) -> list[Message]:
        """Turn each content into a list of text and image parts, as these models' chat templates expect."""

        def parts(content: str) -> list[dict[str, str]]:
            pieces = enumerate(content.split(IMAGE))
            found = [{"type": "image"} if at % 2 else {"type": "text", "text": text} for at, text in pieces if text]
            return found or [{"type": "text", "text": ""}]

        return [message | {"content": parts(message["content"])} for message in written]

    def expand_image_tokens(self, rendered: str, written: list[Message]) -> str:
        """Replace the one token that the template wrote for each image by its whole placeholder text."""
        texts = [text for message in written for text in message["content"].split(IMAGE)[1::2]]
        first, *rests = rendered.split(self._token)
        if len(rests) != len(texts):
            raise Unusable("the chat template does not show each image", f"it must write {self._token} for one")
        return first + "".join(text + rest for text, rest in zip(texts, rests, strict=True))

    def locate_images(self, images: list[Image], ids: list[int], limit: int) -> tuple[tuple[Image, ...], int]:
        """Find each image's token positions in `ids`, keeping the images that end within `limit` tokens.

        Return those images and the limit, which is lowered if it would fall inside an image.
        """
        found, kept = (index for index, token in enumerate(ids[:limit]) if token == self._id), []
        for image in images:
            places = tuple(itertools.islice(found, len(image.places)))
            if len(places) < len(image.places):
                return tuple(kept), places[0] if places else limit
            kept.append(Image(image.file, places, image.grid, image.process))
        return tuple(kept), limit

    def save(self, folder: Path) -> None:
        """Save the processor with the recipe's settings, in both files that versions of transformers read."""
        self._images.save_pretrained(folder)
        settings = self._settings | {"image_processor": json.loads(self._images.to_json_string())}
        (folder / "processor_config.json").write_text(json.dumps(settings, indent=1))


def _pixels(image_processor: Any, file: bytes) -> dict[str, Tensor]:
    output = image_processor([decoded(file)], return_tensors="pt", do_convert_rgb=True)
    return {name: output[name] for name in _VISION_INPUTS if name in output}
