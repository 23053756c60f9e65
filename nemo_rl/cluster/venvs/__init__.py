"""The Python environments of the back ends whose pins conflict with the driver's. tools/pins.py writes the lists."""
