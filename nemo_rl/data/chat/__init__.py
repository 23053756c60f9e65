"""Turns conversations into token ids and loss masks: tokenizers, chat templates and image processors."""
