defaults: ../../expectations/sft.yml
