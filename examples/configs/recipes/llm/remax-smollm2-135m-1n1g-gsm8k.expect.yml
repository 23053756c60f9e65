# At this rate the real model moves little in a night, and on a CPU it would take hours.
defaults: ../../expectations/grpo.yml

release: null
