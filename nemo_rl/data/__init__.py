"""Turns data files into batches of token ids.

A row passes through three stages. The readers turn a file's bytes into rows. A column map turns a row, whatever its
format, into messages. The chat template and the tokenizer turn the messages into token ids and a loss mask. `load_data`
builds a recipe's training and validation sets from these parts.
"""
