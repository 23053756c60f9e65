"""A cost function for Safe RLHF. It is written like a reward function, but a higher value is worse."""


def writes_an_equals_sign(completions: list[list[dict[str, str]]], **_: object) -> list[float]:
    return [float("=" in reply[0]["content"]) for reply in completions]
