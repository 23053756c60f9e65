defaults: ../../expectations/grpo.yml
