"""What the Python API adds to the commands: objects in place of a recipe's keys, and a loop of the user's own."""
