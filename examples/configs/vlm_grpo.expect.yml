defaults: expectations/grpo.yml

nightly: null
release: null
