import pytest

from nemo_rl.config.overrides import apply
from nemo_rl.errors import UserError


def changed(override):
    tree = {"a": {"b": 1}, "none": None, "items": [{"x": 1}, {"x": 2}]}
    apply(tree, override, defaults={"a": {"defaulted": 5}})
    return tree


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("3", 3),
        ("1_000", 1000),
        ("1e-6", 1e-6),
        ("True", True),
        ("null", None),
        ("no", "no"),
        ("", ""),
        ("'3'", "3"),
        (r"'it\'s'", "it's"),
        ("00:03:45:00", "00:03:45:00"),
        ("file.py:name", "file.py:name"),
        ("runs/lr=1/é (2)", "runs/lr=1/é (2)"),
        ("[1, a,'b,c']", [1, "a", "b,c"]),
        ("{x:1,y:[0.9,0.95]}", {"x": 1, "y": [0.9, 0.95]}),
        ("logs/${a.b}", "logs/${a.b}"),
        ("[${mul:2,${a.b}}]", ["${mul:2,${a.b}}"]),
    ],
)
def test_values_follow_hydras_grammar(text, value):
    found = changed(f"key={text}")["key"]
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("override", "name", "expected"),
    [
        ("a.b=2", "a", {"b": 2}),
        ("a.c=2", "a", {"b": 1, "c": 2}),
        ("+a.c=2", "a", {"b": 1, "c": 2}),
        ("++a.b=2", "a", {"b": 2}),
        ("a={c:2}", "a", {"b": 1, "c": 2}),
        ("~a.b", "a", {}),
        ("~a.b=1", "a", {}),
        ("~a.defaulted", "a", {"b": 1}),
        ("none.x.y=1", "none", {"x": {"y": 1}}),
        ("items.1.x=3", "items", [{"x": 1}, {"x": 3}]),
        ("items[0].x=3", "items", [{"x": 3}, {"x": 2}]),
        ("~items.0", "items", [{"x": 2}]),
    ],
)
def test_signs_set_add_and_remove(override, name, expected):
    assert changed(override)[name] == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("a.b", "not an override"),
        ("--a.b=1", "not an override"),
        ("+a.b=2", "already has a.b=1"),
        ("~a.z", "no a.z to remove"),
        ("~a.b=2", "a.b is 1"),
        ("a.b.c=1", "has no keys"),
        ("items.2.x=1", "list of 2"),
        ("a.b=[1,", "malformed"),
        ("a.b=${x", "malformed"),
    ],
)
def test_a_bad_override_is_refused(override, message):
    with pytest.raises(UserError, match=message):
        changed(override)
