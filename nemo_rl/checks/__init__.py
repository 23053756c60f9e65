"""Commands that test a recipe or the package: `check`, `verify`, rehearsals and the regression suite."""
