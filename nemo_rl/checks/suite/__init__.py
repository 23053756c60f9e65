"""The regression suites, which run recipes, check their metrics against expectations and summarise the results."""
