"""A worker's progress counter. While it keeps rising, the driver does not take a long call for a hang."""

_ticks = 0


def tick() -> None:
    """Record a unit of work, such as a micro-batch or a decoding step."""
    global _ticks
    _ticks += 1


def ticks() -> int:
    """The units of work that this process has recorded."""
    return _ticks
