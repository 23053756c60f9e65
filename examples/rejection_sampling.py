"""Rejection sampling: draw several answers to each sum, keep the right ones and fine-tune on those.

Run it as `python examples/rejection_sampling.py [key=value …]`.
"""

import sys

import nemo_rl

config = {
    "grpo": {"max_num_steps": 20, "num_prompts_per_step": 8, "num_generations_per_prompt": 8, "val_at_start": True},
    "policy": {
        "model_name": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "optimizer": {"kwargs": {"lr": 2e-5}},
        "generation": {"max_new_tokens": 14},
    },
    "data": {"train": {"dataset_name": "arithmetic", "split_validation_size": 64}},
}

with nemo_rl.start(config, *sys.argv[1:]) as loop:
    for _step in loop:  # it resumes, validates, logs and saves checkpoints
        samples = loop.sample()
        kept = samples[loop.score(samples) > 0]
        loop.train(kept)
        loop.refit()
        loop.log(kept=len(kept))
print("The model is in", loop.run.model)
