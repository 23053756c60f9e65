defaults: ../../expectations/grpo.yml
nightly: null  # too many nodes for every night
