"""What a stored recipe and a message leave out, and what they keep. Every secret here contains MARK."""

import logging
import os
import reprlib
import traceback
from urllib.parse import quote

import pytest
import yaml

from nemo_rl import redaction
from nemo_rl.checkpoints.changes import differences, settings
from nemo_rl.cli.main import main
from nemo_rl.config import fields
from nemo_rl.config.loading import SCHEMAS, ConfigError, load_recipe
from nemo_rl.config.schema.recipe import GRPORecipe
from nemo_rl.config.secrets import Secrets
from nemo_rl.config.tree import show
from nemo_rl.errors import RunError, printable, shortened
from nemo_rl.run.terminal import notices

HIDDEN = "<hidden-secret>"
OWN = "data: {train: {env_name: judge}}\nenv: {judge: {class_path: 'judge.py:Judge', cfg: {%s}}}\n"


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(redaction, "_known", {})


def stored_cfg(loaded):
    return yaml.safe_load(loaded.to_yaml())["env"]["judge"]["cfg"]


@pytest.mark.parametrize(
    ("typed", "stored"),
    [
        ("api_key: MARK", "api_key: #"),
        ("openaiApiKey: MARK, AWS_SECRET_ACCESS_KEY: MARK", "openaiApiKey: #, AWS_SECRET_ACCESS_KEY: #"),
        ("token: MARK, password: 12345678", "token: #, password: #"),
        ("judge_key: MARK-0123, slack_token: MARK-4567", "judge_key: #, slack_token: #"),
        ("judge_key: qZxMARKtWbn, db_pass: MyMarkWords", "judge_key: #, db_pass: #"),
        ("auth: [me, MARK], credentials: {judge: MARK}", "auth: [#, #], credentials: {judge: #}"),
        (
            "headers: {Authorization: Bearer MARK, X-Team: MARK-0123, Content-Type: application/json}",
            "headers: {Authorization: Bearer #, X-Team: #, Content-Type: application/json}",
        ),
        ("url: 'https://me:MARK@host:8/v1'", "url: 'https://me:#@host:8/v1'"),
        ("url: 'redis://:M@A/RK@host'", "url: 'redis://:#@host'"),
        ("url: 'https://MARK01234567@host/a.git'", "url: 'https://#@host/a.git'"),
        ("url: 'http://host?a=1&api_key=MARK&key=MARK-0123'", "url: 'http://host?a=1&api_key=#&key=#'"),
        ("database: host=db password=MARK port=1", "database: host=db password=# port=1"),
        ("command: [judge, --api-key, MARK, --port, '1']", "command: [judge, --api-key, #, --port, '1']"),
        ("command: judge --api-key MARK", "command: judge --api-key #"),
        ("judge: hf_MARKMARKMARKMARK0123456789", "judge: #"),
        ("api_key: MARK-0123, note: 'uses ${.api_key} here'", "api_key: #, note: uses # here"),
        ("mine: MARK-0123, api_key: '${.mine}'", "mine: #, api_key: #"),
        ("api_key: '${oc.env:UNSET,MARK}'", "api_key: #"),
        ("auth: '${oc.env:PLAIN}:MARK-0123'", "auth: #"),
    ],
)
def test_a_typed_secret_is_hidden_and_has_to_be_given_again(load, write, monkeypatch, typed, stored):
    monkeypatch.setenv("PLAIN", "somebody")
    loaded = load(yaml=OWN % typed)
    assert stored_cfg(loaded) == yaml.safe_load("{" + stored.replace("#", HIDDEN) + "}")
    assert HIDDEN not in loaded.recipe.model_dump_json()
    with pytest.raises(ConfigError, match=r"env\.judge\.cfg\.\S+ held a secret.*override with env\.judge\.cfg\."):
        load_recipe(write("config.yaml", loaded.to_yaml().encode()), [], GRPORecipe)


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("api_key: '${oc.env:PLAIN}'", "MARK"),
        ("api_key: '${oc.env:PLAIN}'", "MARK\\${a}"),
        ("judge: '${oc.env:PLAIN}'", "MARK of any shape"),
        ("headers: {Authorization: 'Bearer ${oc.env:PLAIN}'}", "MARK-0123"),
        ("url: 'https://me:${oc.env:PLAIN}@host/v1'", "MARK"),
        ("url: 'https://${oc.env:PLAIN}@host/v1'", "MARK01234567"),
        ("url: '${oc.env:PLAIN}'", "https://me:MARK-0123@host/v1"),
    ],
)
def test_a_secret_from_the_environment_is_stored_as_typed_and_repeats_the_run(load, write, monkeypatch, typed, value):
    monkeypatch.setenv("PLAIN", value)
    loaded = load(yaml=OWN % typed)
    assert stored_cfg(loaded) == yaml.safe_load("{" + typed + "}")
    assert load_recipe(write("config.yaml", loaded.to_yaml().encode()), [], GRPORecipe).recipe == loaded.recipe


def test_a_secret_that_the_shell_expanded_or_another_key_copied_is_stored_as_its_variable(load, monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", "MARK-0123")
    loaded = load("env.judge.cfg.a=MARK-0123", "logger.wandb.name=run-${env.judge.cfg.a}", yaml=OWN % "")
    assert stored_cfg(loaded) == {"a": "${oc.env:JUDGE_TOKEN}"} and "run-${oc.env:JUDGE_TOKEN}" in loaded.to_yaml()


@pytest.mark.parametrize("word", ["secret", "hidden", "JUDGE_KEY"])
def test_a_secret_that_is_a_word_of_a_stand_in_leaves_the_stand_in_whole(load, monkeypatch, word):
    monkeypatch.setenv("JUDGE_KEY", "MARK-0123")
    loaded = load(yaml=OWN % f"password: {word}, api_key: MARK-0123")
    stored = {"password": HIDDEN, "api_key": "${oc.env:JUDGE_KEY}"}
    assert stored_cfg(loaded) == stored == loaded.secrets.hidden(stored)
    assert printable(printable(f"{word} MARK-0123")) == " ".join(stored.values())


def test_a_folder_that_the_run_has_made_since_its_start_is_no_change(load, monkeypatch, tmp_path):
    recipe = OWN % "cache: '${oc.env:CACHE}/judge'"
    monkeypatch.setenv("CACHE", str(tmp_path / "caché"))
    saved = settings(load(yaml=recipe))
    (tmp_path / "caché").mkdir()
    assert list(differences(saved, now := settings(load(yaml=recipe)))) == []
    monkeypatch.setenv("CACHE", str(tmp_path))
    assert [key for key, _, _ in differences(now, settings(load(yaml=recipe)))] == ["env.judge.cfg.cache"]


def test_other_values_stay_resolved(load, monkeypatch, tmp_path):
    variables = {"MODEL_KEY": "Qwen/Qwen3-0.6B", "SCALE": "0.00012345", "ROOT": str(tmp_path), "RUN": "second-try-2"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    typed = (
        "max_new_tokens: 1000000, eos_token: END_OF_TEXT, think_token: '<|think_1|>', token: true, sort_key: row_id, "
        "answer_key: Column_17, api_key_env: JUDGE_KEY, tokenizer: gpt2-large-2, url: 'http://host:80/a@b?tokens=5', "
        "label_key: answerKey, gold_key: Correct_Answer, tests_key: extra.hiddenTests, "
        "headers: [question, reference], prompt: 'Guess my password: swordfish', api_key: null, "
        "model: '${oc.env:MODEL_KEY}', scale: '${oc.env:SCALE}', credentials: '${oc.env:ROOT}'"
    )
    loaded = load("policy.model_name=${oc.env:MODEL_KEY}", "logger.log_dir=${oc.env:RUN}", yaml=OWN % typed)
    assert yaml.safe_load(loaded.to_yaml()) == loaded.resolved


def test_no_key_of_the_schema_is_taken_for_a_secrets():
    keys = {key.replace("<name>", "password") for schema in SCHEMAS.values() for key, _ in fields.walk(schema)}
    hidden = Secrets().hidden
    assert len(keys) > 300
    taken = [key for key in keys if hidden("Column-17", tuple(key.split("."))) != "Column-17"]
    assert sorted(taken) == ["env.password.mcp_servers.headers", "env.password.openenv.headers"]  # made to hold one


@pytest.mark.parametrize(
    ("arguments", "recipe"),
    [
        (["+env.judge.cfg.api_key=MARK-new"], OWN % "api_key: MARK-old"),
        (["~env.judge.cfg.api_key=MARK-new"], OWN % "api_key: MARK-old"),
        (["env.judge.cfg.api_key.inner=1"], OWN % "api_key: MARK-old"),
        (["~env.judge.cfg=1"], OWN % f"a: {'x' * 50}, api_key: MARK-{'0' * 50}"),
        (["env.judge.cfg={api_key:MARK-new"], ""),
        (["env.judge.cfg.api_key", "MARK-new"], ""),
        (["env.judge.cfg.api_key", "=", "MARK-new"], ""),
        (["--api-key=MARK-new"], ""),
        (["--env.judge.cfg.password=MARK-new"], ""),
        (["env.math.sandbox.url=http://me:MARK@host"], ""),
        (["grpo.seed=${oc.env:SOME_SECRET}"], ""),
        ([], OWN % "password: 'MARK-${nowhere}'"),
        ([], "a:\n  password: !MARK-old\n"),
    ],
)
def test_a_refusal_quotes_no_secret(write, monkeypatch, capsys, arguments, recipe):
    monkeypatch.setenv("SOME_SECRET", "MARK-variable")
    try:
        status = main(["grpo", "--config", str(write("a.yaml", recipe)), "policy.model_name=m", *arguments])
    except SystemExit as refusal:
        status = refusal.code
    error = capsys.readouterr().err
    assert status == 2 and "MARK" not in error and (HIDDEN in error or "${oc.env:SOME_SECRET}" in error), error


@pytest.mark.parametrize("quoted", [repr, quote, show, reprlib.repr, lambda text: shortened(text, 30)])
def test_a_secret_is_hidden_where_it_is_escaped_or_cut_short(quoted):
    Secrets({"password": (secret := "MARK-first \\'\"" + "x" * 90 + "-last-MARK")})
    assert "MARK" in quoted(secret) and "MARK" not in printable(f"refused {quoted(secret)}")


def test_neither_a_traceback_nor_a_scripts_own_log_has_a_secret(monkeypatch, caplog):
    monkeypatch.setenv("JUDGE_API_KEY", "MARK-0123")
    with pytest.raises(RunError) as caught, notices():
        logging.getLogger("nemo_rl.any").warning("sent %s", os.environ["JUDGE_API_KEY"])
        raise ValueError("the judge is down") from OSError(13, "refused", os.environ["JUDGE_API_KEY"])
    shown = "".join(traceback.format_exception(caught.value))
    assert "the judge is down" in shown and "MARK" not in shown and "sent ${oc.env:JUDGE_API_KEY}" in caplog.text
