"""Tiny random models of real architectures, with a byte-level tokenizer. Nothing is downloaded."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIAL = ["<pad>", "<bos>", "<eos>"]
VOCABULARY = len(SPECIAL) + 256  # odd, so that no tensor-parallel size divides it
WINDOW = 6
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
COMMON = dict(
    vocab_size=VOCABULARY,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=8,
    max_position_embeddings=512,
    initializer_range=0.1,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
)
# As wide as the CPU's own kernels need.
WIDE = dict(hidden_size=128, intermediate_size=288, head_dim=32, initializer_range=0.05)
WINDOWED = dict(sliding_window=WINDOW, layer_types=["sliding_attention", "full_attention"])
FAMILIES = {
    "llama": dict(model_type="llama", tie_word_embeddings=False),
    "qwen2": dict(model_type="qwen2", tie_word_embeddings=True),
    "qwen3": dict(model_type="qwen3", tie_word_embeddings=True),
    "gemma2": dict(
        model_type="gemma2",
        attn_logit_softcapping=0.7,
        final_logit_softcapping=2.0,
        query_pre_attn_scalar=8,
        **WINDOWED,
    ),
    "gemma3": dict(model_type="gemma3_text", query_pre_attn_scalar=16, num_key_value_heads=1, **WINDOWED),
    "qwen3_moe": dict(model_type="qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16),
    "qwen3_5": dict(
        model_type="qwen3_5_text",
        layer_types=["linear_attention", "full_attention"],
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=8,
        linear_value_head_dim=8,
    ),
    "gemma4": dict(
        model_type="gemma4_text",
        num_hidden_layers=4,
        num_kv_shared_layers=2,
        layer_types=["sliding_attention", "full_attention"] * 2,
        sliding_window=WINDOW,
        global_head_dim=16,
        vocab_size_per_layer_input=VOCABULARY,
        hidden_size_per_layer_input=8,
        final_logit_softcapping=5.0,
    ),
    "gpt2": dict(model_type="gpt2", num_key_value_heads=4),
    "mamba": dict(model_type="mamba", state_size=4),
}


def tokenizer():
    alphabet = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<bos>", eos_token="<eos>", chat_template=TEMPLATE
    )


def save(folder, family, seed=0, **changes):
    """Write a model and the tokenizer to `folder`, and return it as a string."""
    config = AutoConfig.for_model(**(COMMON | FAMILIES.get(family, {"model_type": family}) | changes))
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms and biases start as constants, which would hide a mix-up
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
        if family == "gemma4":
            # Its attention has no 1/√d of its own. Without one here the softmax saturates, and plain transformers
            # in fp32 is itself more than 1e-5 from its float64 gradients.
            for name, parameter in model.named_parameters():
                if "k_norm" in name:
                    parameter.mul_(len(parameter) ** -0.5)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def plain(folder):
    """The oracle: the model as plain transformers runs it."""
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
