defaults: ../../expectations/ppo.yml
