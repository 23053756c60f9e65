"""Writes a suite's results as JUnit XML and as one HTML page."""

from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement

from nemo_rl.checks.suite.expectations import Check
from nemo_rl.errors import printable

_VERDICTS = {True: "passed", False: "failed", None: "skipped"}
_STYLE = (
    "body{font:15px/1.5 system-ui;max-width:60rem;margin:2rem auto;padding:0 1rem}td{padding-right:1.5rem}"
    "details{border-top:1px solid #ccc;padding:.3rem 0}pre{background:#f4f4f4;padding:.5rem;white-space:pre-wrap}"
    ".passed{color:#17702f}.failed{color:#b3161c;font-weight:600}.skipped{color:#666}"
)


@dataclass(frozen=True)
class Result:
    """The checks of one run. `output` is the end of what it printed."""

    name: str
    seconds: float
    checks: list[Check]
    output: str

    @property
    def failures(self) -> list[str]:
        return [f"{check.title}: {check.found}" for check in self.checks if check.passed is False]


def headline(suite: str, results: list[Result]) -> str:
    return f"Suite {suite}: {sum(not result.failures for result in results)} of {len(results)} runs passed"


def _add(parent: Element, tag: str, text: str | None = None, **attributes: str) -> Element:
    child = SubElement(parent, tag, {name.rstrip("_"): printable(value) for name, value in attributes.items()})
    child.text = text and printable(text)  # XML has no way to write a control character
    return child


def write_junit(file: Path, suite: str, results: list[Result]) -> None:
    """Write JUnit XML with a test suite for each run and a test case for each check."""
    root = Element("testsuites", name=suite)
    for result in results:
        counts = {"tests": len(result.checks), "failures": len(result.failures), "time": round(result.seconds, 1)}
        run = _add(root, "testsuite", name=result.name, **{name: str(count) for name, count in counts.items()})
        for check in result.checks:
            case = _add(run, "testcase", classname=result.name, name=check.title)
            if not check.passed:
                _add(case, "skipped" if check.passed is None else "failure", message=check.found)
        _add(run, "system-out", result.output if result.failures else None)
    ElementTree(root).write(file, encoding="utf-8", xml_declaration=True)


def write_html(file: Path, suite: str, results: list[Result]) -> None:
    """Write a page that lists every run's checks, with the failed runs first."""
    page = Element("html", lang="en")
    head, body = _add(page, "head"), _add(page, "body")
    _add(head, "meta", charset="utf-8")
    _add(head, "title", headline(suite, results))
    _add(head, "style", _STYLE)
    _add(body, "h1", headline(suite, results))
    for result in sorted(results, key=lambda result: not result.failures):
        run, verdict = _add(body, "details", **{"open": ""} if result.failures else {}), _VERDICTS[not result.failures]
        _add(run, "summary", f"{result.name}: {verdict} in {result.seconds:.0f} s", class_=verdict)
        table = _add(run, "table")
        for check in result.checks:
            row = _add(table, "tr", class_=_VERDICTS[check.passed])
            for cell in (_VERDICTS[check.passed], check.title, check.found):
                _add(row, "td", cell)
        if result.failures:
            _add(run, "pre", result.output)
    with file.open("wb") as opened:
        opened.write(b"<!doctype html>\n")
        ElementTree(page).write(opened, encoding="utf-8", method="html")
