"""Rewards that a tiny random model can earn."""


def letters(completions, **_):
    """The share of a reply's four tokens that are lower-case letters."""
    return [sum("a" <= char <= "z" for char in reply[-1]["content"]) / 4 for reply in completions]


def fails_on_the_first(completions, **_):
    return [None] + [-1.0] * (len(completions) - 1)


def raises(completions, **_):
    return [1 / 0]


def early_letters(completions, **_):
    """A cost that half of the rewarded letters have."""
    return [sum("a" <= char <= "m" for char in reply[-1]["content"]) / 4 for reply in completions]


def early_letters_pay_double(completions, **_):
    return [(all_ + early) / 2 for all_, early in zip(letters(completions), early_letters(completions), strict=True)]


def nothing(completions, **_):
    return [0.0] * len(completions)


def chatty(completions, **_):
    print("scoring", len(completions), "replies")
    return letters(completions)
