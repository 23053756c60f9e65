"""A cost for Safe RLHF: any reward function will do, and higher is worse."""


def writes_an_equals_sign(completions: list[list[dict[str, str]]], **_: object) -> list[float]:
    return [float("=" in reply[0]["content"]) for reply in completions]
