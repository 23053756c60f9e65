import pytest

from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.data.chat.tokenizer import load_tokenizer
from nemo_rl.errors import UserError
from nemo_rl.models.loading import load_config

MESSAGES = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
CUSTOM = "{% for m in messages %}({{ m.content }}){% endfor %}"


@pytest.fixture
def render(tmp_path, tokenizer):
    def render(**settings):
        tokenizer.save_pretrained(tmp_path / "model")
        loaded = load_tokenizer(PolicyConfig(model_name=str(tmp_path / "model"), tokenizer=settings))
        return loaded.apply_chat_template(MESSAGES, tokenize=False)

    return render


def test_the_recipe_chooses_the_template(render, write):
    assert render() == render(chat_template="default") == "<bos>u:Q<eos>a:A<eos>"
    assert render(chat_template=None) == "QA"
    assert (
        render(chat_template=CUSTOM) == render(chat_template=write(CUSTOM.encode("utf-8-sig"), "t.jinja")) == "(Q)(A)"
    )


def test_a_base_model_joins_contents_and_says_so(render, tokenizer, caplog):
    tokenizer.chat_template = None
    assert render() == "QA"
    assert "has no chat template" in caplog.text


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("chatml", "is not `default`, null, Jinja text"),
        ("none.jinja", "there is no file"),
        ("{% for m in messages %}", "fails on one user message"),
        ("{{ message }}", "leaves out the user's message"),
    ],
)
def test_a_bad_template_is_refused_at_load(render, template, message):
    with pytest.raises(UserError, match=f"policy.tokenizer.chat_template.*{message}"):
        render(chat_template=template)


@pytest.mark.parametrize("config", [None, '{"model_type": "qwen2"}', '{"model_type": "llama"}'])
def test_a_folder_without_a_tokenizer_is_refused(tmp_path, write, config):
    if config:
        write(config, "config.json")
    with pytest.raises(UserError, match=r"policy\.model_name=.*tokenizer"):
        load_tokenizer(PolicyConfig(model_name=str(tmp_path)))


def test_a_model_with_code_of_its_own_is_refused_with_the_key_that_allows_it(tmp_path, write):
    write('{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}', "config.json")
    write('{"tokenizer_class": "Mine", "auto_map": {"AutoTokenizer": ["mine.Mine", null]}}', "tokenizer_config.json")
    for load in (load_config, load_tokenizer):
        with pytest.raises(UserError, match=r"needs code from its own .* set policy\.trust_remote_code=true"):
            load(PolicyConfig(model_name=str(tmp_path)))
