# The real run needs GSM8K from the Hub, so `cpu` has only the rehearsal.
defaults: ../../expectations/distillation.yml

release: null
