defaults: ../../expectations/distillation.yml
