"""What can be known about a recipe before any weights are loaded: its problems and its memory estimate."""
