defaults: ../../expectations/rm.yml
