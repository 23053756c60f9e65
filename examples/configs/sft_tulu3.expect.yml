defaults: sft.expect.yml
