defaults: expectations/distillation.yml

nightly: null
release: null
