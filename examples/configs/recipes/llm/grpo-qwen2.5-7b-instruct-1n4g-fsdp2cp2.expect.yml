defaults: ../../expectations/grpo.yml
rehearsal: {same_as: grpo-qwen2.5-7b-instruct-1n4g-fsdp2cp1}
nightly: {same_as: grpo-qwen2.5-7b-instruct-1n4g-fsdp2cp1}
release: {same_as: grpo-qwen2.5-7b-instruct-1n4g-fsdp2cp1}
