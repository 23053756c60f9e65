defaults: expectations/dpo.yml

nightly: null
release: null
