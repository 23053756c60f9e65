defaults: [../../expectations/ppo.yml, ../../expectations/smollm2.yml]
