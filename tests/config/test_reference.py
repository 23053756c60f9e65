from tools import config_reference


def test_the_config_reference_is_up_to_date():
    written = config_reference.PAGE.read_text(encoding="utf-8")
    assert written == config_reference.render(), "run `uv run tools/config_reference.py`"
