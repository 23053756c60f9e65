"""Tiny models with other tokenizers, and the distillation losses on whole logits from plain transformers."""

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests import tiny

ENGLISH = "the cat sat on the mat and then the other cats ate 12 rats  there,    café naïve"
MIXED = "at that rate the hats on a cat matter 123 to others   café 日本語 日本 本語 👍🏽 🙂🙂 été"
TEMPLATE = "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<done>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"


def byte_level(corpus, size, normalizer=None):
    """Its turns end in another token than its EOS, as Gemma's do."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if normalizer:
        core.normalizer = normalizer
    special, alphabet = ["<turn>", "<done>", "<stop>"], pre_tokenizers.ByteLevel.alphabet()
    options = dict(vocab_size=size, special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([corpus], trainers.BpeTrainer(**options))
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<stop>", chat_template=TEMPLATE)


def sentence_piece(space_first=False):
    """As Llama 2's: `▁` for a space, merges across spaces, and bytes for the characters that it lacks."""
    merges = [("▁", "▁"), ("▁▁", "▁"), ("a", "t"), ("▁", "c"), ("▁c", "at"), ("t", "h"), ("th", "e"), ("日", "本")]
    tokens = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁acehmnorsté日本", *map("".join, merges)]
    core = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, merges, byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * space_first + [normalizers.Replace(" ", "▁")])
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template=template)


def save(folder, family, tokenizer, **changes):
    """The model has a few more rows than the tokenizer has tokens, as real ones do."""
    tiny.save(folder, family, vocab_size=len(tokenizer) + 3, **changes)
    tokenizer.save_pretrained(folder)
    return str(folder)


def dense_kl(student, teacher, ids, trained, k, kl_type, zero_outside_topk=False, temperature=1.0, forward_share=0.5):
    """The mean over the trained tokens of samples with these `ids`."""
    total = 0
    for row, mask in zip(ids, trained, strict=True):
        ours, theirs = (
            model(row[None]).logits[0, :-1][mask[1:]].double() / temperature for model in (student, teacher)
        )
        theirs = theirs.detach()[:, : ours.shape[1]]
        outside = theirs < theirs.topk(k).values[:, -1:]
        log_p = theirs.masked_fill(outside, -torch.inf).log_softmax(1).masked_fill(outside, -100)
        if zero_outside_topk:
            log_q = ours.log_softmax(1)
        else:
            log_q = ours.masked_fill(outside, -torch.inf).log_softmax(1).masked_fill(outside, -100)
        forward, reverse = (log_p.exp() * (log_p - log_q)).sum(), (log_q.exp() * (log_q - log_p)).sum()
        share = {"forward": 1, "reverse": 0, "mixed": forward_share}[kl_type]
        total = total + share * forward + (1 - share) * reverse
    return total / sum(int(mask.sum()) for mask in trained)


def _reply(folder, model, row):
    """For each token of an ASCII reply and its end, by the character that it starts at: (text, id, logits)."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    turns = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
    start = len(tokenizer.apply_chat_template(turns[:1], tokenize=False, add_generation_prompt=True))
    text = tokenizer.apply_chat_template(turns, tokenize=False)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    logits = model(torch.tensor([encoded.input_ids])).logits[0].double()
    return {
        first - start: (row["completion"][first - start : last - start], encoded.input_ids[at], logits[at - 1])
        for at, (first, last) in enumerate(encoded.offset_mapping)
        if 0 <= first - start <= len(row["completion"])
    }


def _onto_classes(logits, classes, temperature, width):
    matrix = torch.zeros(len(logits), width, dtype=torch.double)
    matrix[torch.arange(len(classes)), torch.from_numpy(classes)] = 1
    return (logits / temperature).softmax(0) @ matrix


def dense_cross_tokenizer(folder, student, teachers, rows, cfg):
    """(KL, NLL) for each of the student's trained tokens. `teachers` has (folder, weight, projection)."""
    kl = nll = tokens = 0
    for row in rows:
        ours = _reply(folder, student, row)
        tokens += len(ours)
        nll -= sum(logits.log_softmax(0)[token] for _, token, logits in ours.values())
        for other, weight, projection in teachers:
            with torch.no_grad():
                theirs = _reply(other, tiny.plain(other), row)
            width = projection.student.max() + 1
            for start in ours.keys() & theirs.keys():
                if cfg.exact_token_match_only and ours[start][0] != theirs[start][0]:
                    continue
                top = theirs[start][2][: len(projection.teacher)].topk(cfg.vocab_topk).indices
                cells = sorted(set(projection.teacher[top.numpy()].tolist()) - {0})
                q = _onto_classes(ours[start][2], projection.student, cfg.temperature, width)[cells]
                p = _onto_classes(theirs[start][2], projection.teacher, cfg.temperature, width)[cells]
                p, q = (torch.cat([own, 1 - own.sum(0, keepdim=True)]) for own in (p, q))
                p, q = (q, p) if cfg.reverse_kl else (p, q)
                kl += weight * cfg.temperature**2 * (p * (p / q).log()).sum()
    return kl / tokens, nll / tokens


def replies(count):
    words = ["the", "cat", "sat", "on", "that", "mat,", "123", "other", "", "rats", "matter"]
    return [
        {"prompt": f"q{at}", "completion": " ".join((words * 2)[at % 7 : at % 7 + 2 + at * 3 % 7]).strip()}
        for at in range(count)
    ]
