import logging

import pytest

from nemo_rl import env_vars
from nemo_rl.errors import UserError


@pytest.fixture(autouse=True)
def environ(monkeypatch):
    variables = {}
    monkeypatch.setattr(env_vars, "os", type("os", (), {"environ": variables}))
    return variables


def test_unset_variables_have_defaults():
    assert (env_vars.log_level(), env_vars.skip_tied_weight_check(), env_vars.forwarded()) == (logging.INFO, False, {})


def test_declared_variables_are_read_and_forwarded(environ):
    environ.update(NRL_LOG_LEVEL="debug", NRL_SKIP_TIED_WEIGHT_CHECK="1", OTHER="x")
    assert (env_vars.log_level(), env_vars.skip_tied_weight_check()) == (logging.DEBUG, True)
    assert env_vars.forwarded() == {"NRL_LOG_LEVEL": "debug", "NRL_SKIP_TIED_WEIGHT_CHECK": "1"}


@pytest.mark.parametrize(
    ("name", "read"),
    [("NRL_LOG_LEVEL", env_vars.log_level), ("NRL_SKIP_TIED_WEIGHT_CHECK", env_vars.skip_tied_weight_check)],
)
def test_a_bad_value_is_refused(environ, name, read):
    environ[name] = "loud"
    with pytest.raises(UserError, match=f"{name}=loud"):
        read()


def test_an_unknown_variable_gets_a_warning(environ, caplog):
    environ.update(NRL_LOGLEVEL="debug", NRL_LOG_LEVEL="info")
    env_vars.warn_unknown()
    assert caplog.messages == ["The environment variable NRL_LOGLEVEL has no effect; did you mean NRL_LOG_LEVEL?"]
