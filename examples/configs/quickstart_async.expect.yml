defaults: expectations/async.yml

nightly: null
release: null
