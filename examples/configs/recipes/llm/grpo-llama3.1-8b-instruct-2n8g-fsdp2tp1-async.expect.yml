defaults: ../../expectations/async.yml
