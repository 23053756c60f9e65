defaults: ../../expectations/dpo.yml
