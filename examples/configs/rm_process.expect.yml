defaults: expectations/rm.yml

nightly: null
release: null
