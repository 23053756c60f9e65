defaults: expectations/distillation.yml
