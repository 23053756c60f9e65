"""The HTTP endpoint through which agents call the model, with one module for each protocol that it speaks."""
