"""The public datasets that `dataset_name` can name: where each is, and how its rows convert to a standard format."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from nemo_rl.config.schema.data import DatasetConfig
from nemo_rl.data.examples import Kind, Unusable
from nemo_rl.data.formats.answers import braced
from nemo_rl.data.formats.messages import as_structure
from nemo_rl.data.formats.reasoning import ReasoningRows
from nemo_rl.data.formats.shapes import shapes
from nemo_rl.data.formats.tasks import code_tests
from nemo_rl.data.readers.rows import Row, Rows


@dataclass(frozen=True)
class RowConverter:
    """Converts the rows of a named dataset: it reads the columns in `needs` and adds those in `adds`."""

    adapt: Callable[[Row, Kind], Row]
    """Takes a row and the kind of example that is wanted, and returns the columns to add."""
    needs: tuple[str, ...]
    adds: tuple[str, ...]
    distinctive: bool = True
    """Whether the columns in `needs` are enough to recognise a file as this dataset without its name."""

    @property
    def adds_to_prompts(self) -> tuple[str, ...]:
        """The added columns without `completion`, so that an SFT target is not taken for the ground truth."""
        return tuple(name for name in self.adds if name != "completion")


@dataclass(frozen=True)
class NamedSet:
    """A dataset known by name, with its Hub repository, its splits' names and its default environment."""

    name: str
    hub: str | None = None
    subset: str | None = None
    train: str = "train"
    validation: str = "validation"
    files: str | None = None
    """The files to download, where `datasets` cannot load the repository."""
    env_name: str = "math"
    adapter: RowConverter | None = None
    """Converts its rows. It is None if the columns are already in a standard format."""
    columns: tuple[str, ...] = ()
    """The columns that a local copy must have, for a dataset with no `adapter`."""
    has_replies: bool = True
    generate: Callable[[], list[Row]] | None = None
    tasks: Callable[[DatasetConfig, str, str], Rows] | None = None
    """For a family of generated tasks, makes the rows from a dataset's config, key and split."""
    aliases: tuple[str, ...] = ()
    labelled: tuple[Kind, RowConverter] | None = None
    """A kind of example that needs the dataset's labels, and the converter that replaces `adapter` for it."""

    def adapter_for(self, kind: Kind) -> RowConverter | None:
        return self.labelled[1] if self.labelled and self.labelled[0] == kind else self.adapter


def _adapter(needs: str, adds: str, distinctive: bool = True) -> Callable[[Callable[[Row, Kind], Row]], RowConverter]:
    return lambda adapt: RowConverter(adapt, tuple(needs.split()), tuple(adds.split()), distinctive)


def _arithmetic() -> list[Row]:
    return [{"question": f"What is {a} plus {b}?", "answer": str(a + b)} for a in range(20) for b in range(20)]


@_adapter(needs="problem solution", adds="ground_truth", distinctive=False)
def _math(row: Row, kind: Kind) -> Row:
    """Take the last boxed expression of a MATH solution as its answer."""
    if kind != "prompt":
        return {}
    *before, boxed = re.split(r"\\(?:boxed|fbox)\s*", row["solution"])
    if before and not boxed.startswith("{"):
        return {"ground_truth": boxed.partition("$")[0].strip()}  # A few read `$\boxed 2$`.
    if before and (answer := braced(boxed)) is not None:
        return {"ground_truth": answer}
    raise Unusable("the solution boxes no answer")


@_adapter(needs="target nums", adds="prompt ground_truth")
def _countdown(row: Row, kind: Kind) -> Row:
    numbers, target = [int(number) for number in as_structure(row["nums"], "nums")], int(row["target"])
    prompt = (
        f"Make {target} from the numbers {', '.join(map(str, numbers))}. Use each exactly once, with +, -, *, / and "
        "brackets. Give the expression between <answer> and </answer>."
    )
    return {"prompt": prompt, "nums": numbers, "target": target, "ground_truth": str(target)}


@_adapter(needs="context question answers", adds="prompt completion ground_truth")
def _squad(row: Row, kind: Kind) -> Row:
    """Make the passage the system message, as NeMo-RL does, because its SFT template relies on that."""
    answers = as_structure(row["answers"], "answers")["text"]
    if not answers:
        raise Unusable("the question has no answer")
    turns = [{"role": "system", "content": row["context"]}, {"role": "user", "content": row["question"]}]
    return {"prompt": turns, "completion": answers[0], "ground_truth": answers[0]}


@_adapter(needs="context response1 response2 overall_preference", adds="prompt chosen rejected")
def _helpsteer3(row: Row, kind: Kind) -> Row:
    preference = float(row["overall_preference"])  # From -3, response 1 is much better, to 3.
    if preference == 0 and kind in ("pair", "labelled completion"):
        raise Unusable("neither reply is preferred")
    chosen, rejected = ("response2", "response1") if preference > 0 else ("response1", "response2")
    return {"prompt": row["context"], "chosen": row[chosen], "rejected": row[rejected]}


@_adapter(needs="prompt response_0 response_1 better_response_id", adds="chosen rejected safer less_safe")
def _safe_rlhf(row: Row, kind: Kind) -> Row:
    """Make the more helpful reply `chosen`, and add `safer` and `less_safe` for `chosen_key` and `rejected_key`."""
    better, safer = int(row["better_response_id"]), int(row.get("safer_response_id", -1))
    replies = {0: row["response_0"], 1: row["response_1"]}
    by_safety = {"safer": replies.get(safer), "less_safe": replies.get(1 - safer)}
    return {"chosen": replies[better], "rejected": replies[1 - better]} | by_safety


@_adapter(
    needs="prompt response_0 response_1 safer_response_id is_response_0_safe is_response_1_safe",
    adds="chosen rejected is_chosen_safe is_rejected_safe",
)
def _safety_pair(row: Row, kind: Kind) -> Row:
    safer = int(row["safer_response_id"])
    sides = {"chosen": safer, "rejected": 1 - safer}
    labels = {f"is_{side}_safe": row[f"is_response_{number}_safe"] for side, number in sides.items()}
    return {side: row[f"response_{number}"] for side, number in sides.items()} | labels


def _shepherd_parts(row: Row) -> tuple[str, str, list[str]]:
    """Split a Math-Shepherd row into the problem, the solution with a NUL after each step, and the step labels.

    `input` holds the problem and its steps, each ending in ки. `label` is the same text with + or - in those places.
    """
    text = row["input"].replace("ки", "\0")
    tags = [tag.start() for tag in re.finditer("\0", text)]
    first_step = re.search(r"[Ss]tep 1:", text)
    if not first_step or not tags:
        raise Unusable("the solution has no numbered steps")
    start = first_step.start()
    marks = [row["label"][tag] for tag in tags if tag > start]
    return re.sub(" ?\0", "", text[:start]).strip(), text[start:], marks


@_adapter(needs="input label", adds="prompt completions labels")
def _shepherd_steps(row: Row, kind: Kind) -> Row:
    problem, solution, marks = _shepherd_parts(row)
    if not set(marks) <= {"+", "-"}:
        raise Unusable("`label` does not have + or - wherever `input` has ки")
    return {"prompt": problem, "completions": solution.split("\0")[:-1], "labels": marks}


@_adapter(needs="input label", adds="prompt completion ground_truth", distinctive=False)
def _math_shepherd(row: Row, kind: Kind) -> Row:
    problem, solution, marks = _shepherd_parts(row)
    solution = re.sub(" ?\0", "", solution)
    _, found, answer = solution.rpartition("The answer is:")
    if "-" in (marks[-1:] if kind == "prompt" else marks) or not found:
        raise Unusable("the solution is labelled wrong or gives no answer")
    return {"prompt": problem, "completion": solution.strip(), "ground_truth": answer.strip()}


@_adapter(needs="question solutions input_output", adds="prompt completion")
def _apps(row: Row, kind: Kind) -> Row:
    """Convert a row of APPS or TACO. Its tests stay in `input_output`, as JSON text."""
    solutions = as_structure(row["solutions"] or [], "solutions") if kind == "conversation" else []
    starter, task = row.get("starter_code") or "", _STANDARD_STREAMS
    if starter.strip():
        task = f"Complete this Python 3 code:\n```python\n{starter.rstrip()}\n```"
    elif "fn_name" in str(row["input_output"]) and (name := getattr(code_tests(row), "function", None)):
        task = f"Write a Python 3 function named `{name}`."
    return _program(row["question"], task, solutions, kind)


@_adapter(needs="text code test_list", adds="prompt completion")
def _mbpp(row: Row, kind: Kind) -> Row:
    """Show one test, which gives the function's name. The others stay hidden, so that hard-coded answers fail."""
    if not (tests := as_structure(row["test_list"], "test_list")):
        raise Unusable("the problem has no tests")
    example = tests[0].strip()
    task = f"Write it in Python 3. It must pass tests such as this one:\n{example}"
    return _program(row["text"], task, [row["code"].replace("\r\n", "\n")], kind)


@_adapter(needs="description solutions public_tests", adds="prompt completion")
def _code_contests(row: Row, kind: Kind) -> Row:
    solutions = as_structure(row["solutions"], "solutions")
    python = zip(solutions["language"], solutions["solution"], strict=True)
    programs = [code for language, code in python if language in (3, "PYTHON3")]
    added = _program(row["description"], _STANDARD_STREAMS, programs, kind)
    if kind == "prompt":
        names = [name for name in ("public_tests", "private_tests", "generated_tests") if row.get(name)]
        groups = [as_structure(row[name], name) for name in names]
        tests = {f"{side}s": [text for group in groups for text in group[side]] for side in ("input", "output")}
        added["input_output"] = json.dumps(tests)
    return added


def _program(statement: str, task: str, solutions: list[str], kind: Kind) -> Row:
    added = {"prompt": f"{statement.rstrip()}\n\n{task}\nGive the whole solution in one ```python block."}
    if kind == "conversation":
        if not solutions:
            raise Unusable("the problem has no Python solution")
        added["completion"] = f"```python\n{solutions[0].strip()}\n```"
    return added


_STANDARD_STREAMS = "Write a Python 3 program that reads standard input and writes standard output."
_VERL, _SOLVED, _PAIRS = ("prompt", "reward_model"), ("problem", "answer"), ("chosen", "rejected")

SETS = (
    NamedSet("arithmetic", env_name="arithmetic", generate=_arithmetic),
    NamedSet("shapes", env_name="arithmetic", generate=shapes),
    NamedSet("GSM8K", "openai/gsm8k", "main", validation="test", columns=("question", "answer")),
    NamedSet(
        "MATH",
        "DigitalLearningGmbH/MATH-lighteval",
        validation="test",
        adapter=_math,
        aliases=("competition_math", "hendrycks/competition_math"),
    ),
    NamedSet("MATH-500", "HuggingFaceH4/MATH-500", train="test", validation="test", columns=_SOLVED),
    NamedSet(
        "OpenMathInstruct-2", "nvidia/OpenMathInstruct-2", train="train_1M", columns=("problem", "expected_answer")
    ),
    NamedSet("DeepScaleR", "agentica-org/DeepScaleR-Preview-Dataset", columns=_SOLVED),
    NamedSet("AIME2024", "HuggingFaceH4/aime_2024", validation="train", columns=_SOLVED),
    NamedSet(
        "DAPO-Math", "BytedTsinghua-SIA/DAPO-Math-17k", columns=_VERL, has_replies=False, aliases=("DAPOMath17K",)
    ),
    NamedSet("DAPOMathAIME2024", "BytedTsinghua-SIA/AIME-2024", validation="train", columns=_VERL, has_replies=False),
    NamedSet(
        "Countdown", "Jiayi-Pan/Countdown-Tasks-3to4", env_name="countdown", adapter=_countdown, has_replies=False
    ),
    NamedSet("reasoning_gym", env_name="reasoning_gym", has_replies=False, tasks=ReasoningRows),
    NamedSet(
        "Guru",
        "LLM360/guru-RL-92k",
        "math",
        validation="online_eval",
        files="{split}/{subset}__*.parquet",
        columns=_VERL,
        has_replies=False,
    ),
    NamedSet("SQuAD", "rajpurkar/squad", adapter=_squad),
    NamedSet("Tulu-3", "allenai/tulu-3-sft-mixture", columns=("messages",), aliases=("tulu3_sft_mixture",)),
    NamedSet("Tulu3Preference", "allenai/llama-3.1-tulu-3-8b-preference-mixture", columns=_PAIRS),
    NamedSet("HelpSteer3", "nvidia/HelpSteer3", "preference", adapter=_helpsteer3),
    NamedSet(
        "UltraFeedback",
        "HuggingFaceH4/ultrafeedback_binarized",
        train="train_prefs",
        validation="test_prefs",
        columns=_PAIRS,
    ),
    NamedSet(
        "PKU-SafeRLHF",
        "PKU-Alignment/PKU-SafeRLHF",
        validation="test",
        adapter=_safe_rlhf,
        labelled=("safety pair", _safety_pair),
    ),
    NamedSet(
        "Math-Shepherd",
        "peiyi9979/Math-Shepherd",
        adapter=_math_shepherd,
        labelled=("labelled solution", _shepherd_steps),
    ),
    NamedSet("APPS", "codeparrot/apps", validation="test", files="{split}.jsonl", env_name="code", adapter=_apps),
    NamedSet(
        "TACO",
        "BAAI/TACO",
        "ALL",
        validation="test",
        files="{subset}/{split}-*.parquet",
        env_name="code",
        adapter=_apps,
    ),
    NamedSet("CodeContests", "deepmind/code_contests", validation="valid", env_name="code", adapter=_code_contests),
    NamedSet("MBPP", "google-research-datasets/mbpp", "full", env_name="code", adapter=_mbpp),
)


def find_set(name: str) -> NamedSet | None:
    """Look a dataset up by its name, an alias or its Hub name, ignoring case and punctuation."""
    wanted = normalized_name(name)
    return next((s for s in SETS if wanted in map(normalized_name, (s.name, s.hub or s.name, *s.aliases))), None)


def recognise_set(has_column: Callable[[str], object], kind: Kind) -> NamedSet | None:
    """Identify a named dataset from a file's columns. Return None if the file has already been converted."""
    for named in SETS:
        adapter = named.adapter_for(kind)
        if adapter and adapter.distinctive and all(map(has_column, adapter.needs)):
            return None if any(map(has_column, (*adapter.adds, "messages"))) else named
    return None


def normalized_name(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
