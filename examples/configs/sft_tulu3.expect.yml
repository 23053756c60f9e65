defaults: expectations/sft.yml

nightly: null
release: null
