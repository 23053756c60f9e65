defaults: ../../expectations/grpo.yml
rehearsal: {same_as: dapo-qwen2.5-1.5b-instruct-1n4g-fsdp2cp1}
nightly: {same_as: dapo-qwen2.5-1.5b-instruct-1n4g-fsdp2cp1}
release: {same_as: dapo-qwen2.5-1.5b-instruct-1n4g-fsdp2cp1}
