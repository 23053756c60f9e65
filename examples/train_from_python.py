from transformers import AutoModelForCausalLM

import nemo_rl

model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
rows = [{"prompt": f"What is {a} plus {b}?", "answer": str(a + b)} for a in range(20) for b in range(20)]
config = {"grpo": {"max_num_steps": 5, "num_prompts_per_step": 4}, "checkpointing": {"enabled": True, "save_period": 1}}


def right(completions, answer, **_):
    return [float(truth in reply) for reply, truth in zip(completions, answer, strict=True)]


run = nemo_rl.train(config, "policy.generation.max_new_tokens=14", model=model, train_dataset=rows, reward=right)
print(run.metrics["train/reward"], run.model)
