import json
import math
import random
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from nemo_rl.cli.main import main
from nemo_rl.config.schema.logger import LoggerConfig
from nemo_rl.reporting.chart import BOTTOM, TOP, chart
from nemo_rl.reporting.folder import RunFolder
from nemo_rl.reporting.page import figure
from nemo_rl.run.logs import RunLog

HEALTHY = {
    "train/loss": 0.5,
    "train/token_mult_prob_error": 1.01,
    "train/approx_entropy": 1,
    "train/truncation_rate": 0,
}


class Page(HTMLParser):
    """Each element as (tag, attributes, the text that follows its start)."""

    def __init__(self, source):
        super().__init__()
        self.elements = []
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs), []))

    def handle_data(self, data):
        if self.elements:
            self.elements[-1][2].append(data)

    def texts(self, tag):
        return ["".join(text).strip() for name, _, text in self.elements if name == tag]

    @property
    def warnings(self):
        pairs = zip(self.elements, self.elements[1:], strict=False)
        return ["".join(title[2]) for (_, attributes, _), title in pairs if attributes.get("class") == "warning"]


def sample(reward, group=0, reply="4"):
    return {"content": ["2 + 2?", reply], "rewards": reward, "group": group, "token_ids": [1, 2]}


def write_run(root, steps, samples=(), recipe="policy: {model_name: m}"):
    log = RunLog(LoggerConfig(log_dir=str(root), tensorboard_enabled=False), recipe)
    for number, values in enumerate(steps, 1):
        log.metrics(number, values)
    if samples:
        log.samples(f"train_data_step{len(steps)}", samples)
    return log.folder


@pytest.fixture
def report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*runs):
        assert main(["report", *map(str, runs)]) == 0
        return Page((tmp_path / "report.html").read_text())

    return run


def test_a_standalone_figure_is_an_svg_with_each_curve_and_name():
    charts = [chart(name, [{0: 0.1, 5: 0.4}, {0: 0.2, 5: 0.3}], 5) for name in ("a", "b < c", "d")]
    image = ElementTree.fromstring(figure(charts, ["seed 1", "<seed 2>"]))
    assert len(image.findall(".//{http://www.w3.org/2000/svg}polyline")) == 6
    assert {"<seed 2>", "b < c, by step"} <= {text.text for text in image.findall(".//{*}text")}


def test_curves_are_overlaid_and_can_be_read_back_from_the_axes(tmp_path, report):
    rewards = [[0.1, 0.4, 0.9], [0.3, 0.2]]
    page = report(*(write_run(tmp_path, [{"train/reward": value} for value in own]) for own in rewards))
    ticks = [(float(a["y"]), float("".join(t))) for _, a, t in page.elements if a.get("text-anchor") == "end"]
    (y0, low), (y1, high) = ticks[0], ticks[-1]
    lines = [a["points"].split() for tag, a, _ in page.elements if tag == "polyline"]
    drawn = [[low + (float(point.split(",")[1]) - y0) / (y1 - y0) * (high - low) for point in line] for line in lines]
    assert drawn == [pytest.approx(own, abs=1e-3) for own in rewards]


@pytest.mark.parametrize("values", [[0, 0], [2e-5, 2e-5], [1.000012, 1.000013], [-3e-9, 1e-10], [0, 1e299], [-7]])
def test_any_scale_fits_its_frame_and_has_distinct_labels(values):
    drawn = chart("m", [dict(enumerate(values))], len(values))
    assert all(TOP <= y <= BOTTOM for _, y, _ in drawn.lines[0][0])
    assert 2 <= len({label for _, label in drawn.y_ticks}) == len(drawn.y_ticks) <= 8


def test_a_long_curve_is_thinned_but_keeps_its_spike_and_a_gap_is_not_bridged():
    rng = random.Random(0)
    (line,) = chart("m", [{step: rng.random() for step in range(50_000)} | {31_337: 9.0}], 50_000).lines[0]
    assert len(line) <= 600 and "step 31337: 9" in [label for *_, label in line]
    assert [len(part) for part in chart("m", [{1: 1.0, 2: 2.0, 3: math.nan, 4: 1.0}], 4).lines[0]] == [2, 1]


def test_phases_add_up_to_the_mean_step(tmp_path, report):
    names = [f"timing/train/{name}" for name in ("generation", "policy_training", "total_step_time")]
    page = report(write_run(tmp_path, [dict(zip(names, own, strict=True)) for own in [(1, 2, 4), (3, 8, 12)]]))
    bars = {a["title"]: a["style"] for _, a, _ in page.elements if "title" in a}
    assert bars == {
        "generation: 2 s": "width: 25.00%",
        "policy training: 5 s": "width: 62.50%",
        "other: 1 s": "width: 12.50%",
    }


def test_the_bar_of_a_run_that_is_too_quick_for_labels_still_shows(tmp_path, report):
    names = [f"timing/train/{name}" for name in ("generation", "total_step_time")]
    page = report(*(write_run(tmp_path, [dict.fromkeys(names, seconds)]) for seconds in (0.02, 30)))
    assert ["".join(text).strip() for _, a, text in page.elements if "title" in a] == ["", "30.0"]
    assert "0.02 s" in page.texts("td")
    style = page.texts("style")[0]  # without these, an empty span has neither height nor width
    assert re.search(r"\.bar \{[^}]* height: \d+px", style) and re.search(r"\.bar span \{ min-width: \d+px", style)


def test_the_secrets_in_a_folder_of_an_earlier_version_are_not_shown(tmp_path, report):
    recipe = "env: {e: {reward_functions: [{weight: %d, kwargs: {api_key: %s, judge: '%s'}}]}}"
    old = write_run(tmp_path, [HEALTHY], recipe=recipe % (1, "MARK-old-key", "MARK-from-a-variable"))
    new = write_run(tmp_path, [HEALTHY], recipe=recipe % (2, "<hidden-secret>", "${oc.env:JUDGE}"))
    cells = report(old, new).texts("td")
    assert cells[-3:] == ["env.e.reward_functions.0.weight", "1", "2"] and "MARK" not in "".join(cells)


def test_samples_are_sorted_into_bands_and_a_failed_score_is_not_a_zero(tmp_path, report):
    samples = [sample(0, reply="wrong"), sample(math.nan, reply="lost"), sample(1, reply="right")]
    page = report(write_run(tmp_path, [HEALTHY], samples))
    assert page.texts("summary")[:3] == ["Reward 1", "Reward 0", "No reward"]
    assert page.texts("pre")[1::2] == ["right", "wrong", "lost"]
    assert "3 samples, mean reward 0.5" in page.texts("small")
    graded = report(write_run(tmp_path, [HEALTHY], [sample(n) for n in range(81)])).texts("summary")
    assert (graded[0], graded[7]) == ("Reward 70 to 80", "Reward 0 to 9")


@pytest.mark.parametrize(
    ("late", "rewards", "title"),
    [
        ({}, [0, 1, 1, 1], None),
        ({"train/token_mult_prob_error": 1.2}, [0, 1], "Sampler drift"),
        ({"train/approx_entropy": 0.05}, [0, 1], "Entropy collapse"),
        ({"train/truncation_rate": 0.6}, [0, 1], "Most completions cut off"),
        ({}, [0, 0, 1, 1], "No reward variance"),
        ({"train/reward": 0}, [], "No reward variance"),
        ({"train/skipped_updates": 1}, [0, 1], "Skipped updates"),
        ({"train/reward_failures": 2}, [0, 1], "Failed scores"),
        ({"train/loss": math.inf}, [0, 1], "Loss not finite"),
    ],
)
def test_each_warning_is_raised_by_its_own_fault_alone(tmp_path, report, capsys, late, rewards, title):
    samples = [sample(reward, index // 2) for index, reward in enumerate(rewards)]
    assert report(write_run(tmp_path, [HEALTHY] * 5 + [HEALTHY | late] * 4, samples)).warnings == [title] * bool(title)
    assert (title or "Saved the report") in capsys.readouterr().out


def test_one_odd_step_raises_no_warning(tmp_path, report):
    odd = {"train/token_mult_prob_error": 900, "train/approx_entropy": 0, "train/truncation_rate": 1}
    assert report(write_run(tmp_path, [HEALTHY] * 8 + [odd])).warnings == []


def test_text_stays_text_and_the_page_loads_nothing(tmp_path, report):
    markup = "\"'></pre></svg></title><script>x()</script><img src=x onerror=y>&amp;{{ 7 * 7 }}<!--"

    def page(text):
        steps = [{f"train/{text}": 1, f"timing/train/{text}": 1}]
        recipes = [json.dumps({"policy": {"model_name": name, text: name}}) for name in (text, "other")]
        root = tmp_path / text.replace("/", "")
        return report(*(write_run(root, steps, [sample(1, reply=text)], recipe) for recipe in recipes))

    plain, marked = page("plain"), page(markup)
    assert [(tag, list(a)) for tag, a, _ in marked.elements] == [(tag, list(a)) for tag, a, _ in plain.elements]
    assert marked.texts("pre")[1] == markup
    assert not [tag for tag, attributes, _ in marked.elements if tag == "script" or {"src", "href"} & set(attributes)]
    assert not re.search(r"url\(|@import", marked.texts("style")[0])


def test_invisible_characters_are_spelt_out_and_a_long_reply_is_shortened(tmp_path, report):
    samples = [sample(1, reply="a\x00\u202e\ud800\n数"), sample(0, reply="<" + "x" * 100_000 + ">")]
    _, odd, _, long = report(write_run(tmp_path, [HEALTHY], samples)).texts("pre")
    assert odd == "a\\x00\\u202e\\ud800\n数"
    assert (long[0], long[-1]) == ("<", ">") and "96,002 characters left out" in long


def test_only_the_keys_that_differ_are_listed(tmp_path, report):
    cells = report(*(write_run(tmp_path, [], recipe=f"grpo: {{seed: {seed}, same: 5}}") for seed in (1, 2))).texts("td")
    assert cells[-3:] == ["grpo.seed", "1", "2"] and "grpo.same" not in cells


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_log_folder_means_its_newest_run_and_a_torn_last_line_is_left_out(tmp_path, caplog, encoding):
    for name, text in {"exp_999": "", "exp_1000": '{"step": 2, "a": 3}\r\n\r\n{"step": 1, "a": 4}\r{"ste'}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "metrics.jsonl").write_text(text, encoding=encoding)
    (tmp_path / "exp_1000/train_data_step3.jsonl").touch()
    run = RunFolder(tmp_path)
    assert list(run.metrics["a"].items()) == [(1, 4), (2, 3)]
    assert "metrics.jsonl:4 is left out" in caplog.text
    assert run.sampled_steps("train") == []


@pytest.mark.parametrize(
    ("content", "more", "message"),
    [
        (None, [], "there is no metrics.jsonl in"),
        ('{"step": 1}\n{"st\n', [], "metrics.jsonl:2: this is not one JSON object"),
        ("[1]\n", [], "metrics.jsonl:1: this is not one JSON object"),
        ('{"a": 1}\n', [], 'metrics.jsonl:1: each line needs a "step"'),
        ('{"step": 1, "a": "0,5"}\n', [], 'metrics.jsonl:1: a is "0,5", not a JSON number'),
        ("", ["."] * 10, "1 to 10 runs, but 11 were named"),
        ("", ["-o", "metrics.jsonl"], "name a file that ends in .html"),
        ("", ["-o", "metrics.jsonl/page.html"], "cannot be written"),
    ],
)
def test_bad_input_is_named(tmp_path, monkeypatch, capsys, content, more, message):
    monkeypatch.chdir(tmp_path)
    if content is not None:
        (tmp_path / "metrics.jsonl").write_text(content)
    assert main(["report", ".", *more]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["validation/loss", "validation-default/loss", "validation-math500/accuracy"])
def test_every_validation_sets_result_heads_the_page(tmp_path, report, name):
    page = report(write_run(tmp_path, [{"train/loss": 1, name: 0.25, "validation/avg_length": 7}]))
    assert page.texts("th")[4:] == [name, "train/loss"]
    assert page.texts("figcaption")[:2] == [name, "train/loss"]


def test_a_tilde_in_the_reports_path_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert main(["report", str(write_run(tmp_path, [HEALTHY])), "--output=~/mine.html"]) == 0
    assert (tmp_path / "home/mine.html").is_file()
