"""Separate Python environments for the back ends whose pinned packages conflict with the driver's.

Each `.txt` file here lists one environment's packages, and is written by `tools/pins.py`.
"""
