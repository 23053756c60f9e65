defaults: ../../expectations/smollm2.yml
