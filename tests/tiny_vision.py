"""Tiny vision-language models with their processors, and what plain transformers makes of a conversation."""

import io
import json

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from nemo_rl.data.chat.processor import processor_class
from tests import tiny

TOWER = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2, initializer_range=0.1)
QWEN_TOWER = dict(hidden_size=16, intermediate_size=24, depth=2, num_heads=2, out_hidden_size=32, patch_size=4)
QWEN_TOWER |= dict(initializer_range=0.1)
AXES = dict(rope_type="default", rope_theta=100.0, mrope_section=[2, 1, 1], partial_rotary_factor=1.0)
QWEN = dict(
    tokens=dict(image_token="<|image_pad|>", video_token="<|video_pad|>"),
    more=["<|vision_start|>", "<|vision_end|>"],
    written="<|vision_start|><|image_pad|><|vision_end|>",
    images=("Qwen2VL", dict(patch_size=4, min_pixels=64, max_pixels=1024)),
)
GEMMA_TOKENS = dict(image_token="<soft>", boi_token="<boi>", eoi_token="<eoi>")
SMOL = dict(
    text=dict(model_type="llama"),
    vision=TOWER | dict(image_size=16, patch_size=4),
    more=["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"],
    written="<image>",
    processor=("Idefics3", dict(image_seq_len=4)),
)
TILES = dict(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
FAMILIES = {
    "gemma3": dict(
        text=tiny.FAMILIES["gemma3"],
        vision=TOWER | dict(image_size=16, patch_size=4, vision_use_head=False),
        whole=dict(mm_tokens_per_image=4),
        tokens=GEMMA_TOKENS,
        more=["\n", "\n\n", "\n\n\n", "\n\n\n\n"],  # an image's line breaks merge with those around it
        written="<boi>",
        images=("Gemma3", dict(size={"height": 16, "width": 16})),
        processor=("Gemma3", dict(image_seq_length=4)),
    ),
    "gemma4": dict(
        text=tiny.FAMILIES["gemma4"] | dict(use_bidirectional_attention="vision"),
        vision=TOWER
        | dict(num_key_value_heads=2, head_dim=8, patch_size=2, pooling_kernel_size=2, position_embedding_size=64)
        | dict(default_output_length=70),
        tokens=GEMMA_TOKENS | dict(audio_token="<audio>", boa_token="<boa>", eoa_token="<eoa>"),
        more=["<|video|>"],
        written="<soft>",
        images=("Gemma4", dict(patch_size=2, pooling_kernel_size=2, max_soft_tokens=70)),
        processor=("Gemma4", {}),
    ),
    "qwen2_5_vl": QWEN
    | dict(
        text=dict(model_type="qwen2_5_vl_text", rope_parameters=AXES),
        vision=QWEN_TOWER | dict(window_size=16, fullatt_block_indexes=[1]),
        processor=("Qwen2_5_VL", {}),
    ),
    "qwen3_vl": QWEN
    | dict(
        text=dict(model_type="qwen3_vl_text", rope_parameters=AXES | dict(mrope_interleaved=True)),
        vision=QWEN_TOWER | dict(num_position_embeddings=16, deepstack_visual_indexes=[0]),
        processor=("Qwen3VL", {}),
    ),
    "qwen3_5": QWEN
    | dict(
        text=tiny.FAMILIES["qwen3_5"] | dict(rope_parameters=AXES),
        vision=QWEN_TOWER | dict(num_position_embeddings=16),
        processor=("Qwen3VL", {}),
    ),
    "idefics3": SMOL | dict(images=("Idefics3", TILES)),
    "smolvlm": SMOL | dict(images=("SmolVLM", TILES)),
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ '\\n' }}{% for part in m.content %}"
    "{{ 'WRITTEN' if part.type == 'image' else part.text }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{{ '\\n' }}{% endif %}"
)


def processor(family):
    """transformers' own, less the parts for video and audio, which need torchvision."""
    spec, tokenizer = FAMILIES[family], tiny.tokenizer()
    tokenizer.add_tokens(spec["more"], special_tokens=True)
    tokenizer.add_tokens(list(spec.get("tokens", {}).values()), special_tokens=True)
    tokenizer._set_model_specific_special_tokens(spec.get("tokens", {}))
    tokenizer.init_kwargs |= spec.get("tokens", {})
    tokenizer.chat_template = TEMPLATE.replace("WRITTEN", spec["written"])
    images = getattr(transformers, f"{spec['images'][0]}ImageProcessorPil")(**spec["images"][1])
    kind = processor_class(spec["processor"][0])
    parts = dict.fromkeys(kind.get_attributes()) | dict(image_processor=images, tokenizer=tokenizer)
    return kind(**parts, **spec["processor"][1], chat_template=tokenizer.chat_template)


def save(folder, family):
    spec, made = FAMILIES[family], processor(family)
    tokenizer, ids = made.tokenizer, made.tokenizer.get_vocab()
    text = tiny.COMMON | spec["text"] | dict(vocab_size=len(tokenizer))
    text |= dict(vocab_size_per_layer_input=len(tokenizer)) if family == "gemma4" else {}
    names = dict(vision_start_token_id="<|vision_start|>", vision_end_token_id="<|vision_end|>", boi_token_id="<boi>")
    names |= dict(eoi_token_id="<eoi>", audio_token_id="<audio>")
    names |= dict(video_token_id="<|video|>" if family == "gemma4" else "<|video_pad|>")
    config = AutoConfig.for_model(family, text_config=text, vision_config=spec["vision"], **spec.get("whole", {}))
    config.update({key: ids[token] for key, token in names.items() if token in ids})
    config.update(dict(image_token_id=made.image_token_ids[0], pad_token_id=0))
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or not parameter.std():  # a constant would hide a mix-up
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
            if family == "gemma4" and "k_norm" in name:  # as in `tiny.save`
                parameter.mul_(len(parameter) ** -0.5)
    save_as_published(model, folder)
    tokenizer.save_pretrained(folder)
    made.image_processor.save_pretrained(folder)
    settings = spec["processor"][1] | dict(processor_class=type(made).__name__)
    if family == "gemma4":
        settings["feature_extractor"] = dict(feature_extractor_type="Gemma4AudioFeatureExtractor")
        settings["video_processor"] = dict(video_processor_type="Gemma4VideoProcessor")
    (folder / "processor_config.json").write_text(json.dumps(settings))
    return str(folder)


def save_as_published(model, folder):
    """transformers leaves `vision_model` out of the names of a Gemma-3 that it has made itself."""
    model.save_pretrained(folder)
    if model.config.model_type == "gemma3":
        stored = load_file(file := folder / "model.safetensors")
        renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): t.clone() for name, t in stored.items()}
        save_file(renamed, file, {"format": "pt"})


def plain(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def picture(seed, size=(24, 16), kind="PNG"):
    """The file of a picture of noise."""
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def inputs(made, row, *, ask=False):
    """The model's arguments for a row of `input`, with `<image>` for each of its `images`, and `output`."""
    parts = [
        part for text in row["input"].split("<image>") for part in ({"type": "image"}, {"type": "text", "text": text})
    ]
    messages = [{"role": "user", "content": parts[1:]}]
    messages += [] if ask else [{"role": "assistant", "content": [{"type": "text", "text": row["output"]}]}]
    text = made.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=ask)
    images = [Image.open(io.BytesIO(file)) for file in row["images"]]
    return dict(made(text=[text], images=[images] if images else None, return_tensors="pt"))


def reply_logprobs(model, made, row):
    """Of the reply's tokens, from the whole model with one sample in its batch."""
    whole, start = inputs(made, row), inputs(made, row, ask=True)["input_ids"].shape[1]
    logits = model(**whole, use_cache=False).logits[0, start - 1 : -1]
    return logits.log_softmax(-1).gather(-1, whole["input_ids"][0, start:, None])[:, 0]
