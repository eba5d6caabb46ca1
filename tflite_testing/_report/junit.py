"""Writes test results as JUnit XML, which Bazel and CI services read."""

from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

from tflite_testing._core.prose import writable


@dataclass(frozen=True)
class JunitCase:
    """One JUnit test case. It passed unless `error`, `failure` or `skipped` holds a message.

    A failure is a finding about the model. An error means that the test could not run.
    """

    name: str
    classname: str = ""
    failure: str | None = None
    error: str | None = None
    skipped: str | None = None
    output: str = ""

    def outcome(self) -> tuple[str, str]:
        """Returns the case's most severe outcome (error, failure, skipped or passed) and its message."""
        for kind in ("error", "failure", "skipped"):
            text = getattr(self, kind)
            if text is not None:
                return kind, text
        return "passed", ""


def junit_xml(suite_name: str, cases: Sequence[JunitCase]) -> bytes:
    """Returns a JUnit XML document with one test suite. It holds no times, so equal results give equal bytes."""
    kinds = [case.outcome()[0] for case in cases]
    attributes = {
        "name": writable(suite_name),
        "tests": str(len(cases)),
        "failures": str(kinds.count("failure")),
        "errors": str(kinds.count("error")),
    }
    root = ElementTree.Element("testsuites", attributes)
    suite = ElementTree.SubElement(root, "testsuite", attributes, skipped=str(kinds.count("skipped")))
    suite.extend([_case_element(case, suite_name) for case in cases])
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True) + b"\n"


def _case_element(case: JunitCase, suite_name: str) -> ElementTree.Element:
    element = ElementTree.Element(
        "testcase", name=writable(case.name), classname=writable(case.classname or suite_name)
    )
    kind, text = case.outcome()
    if kind != "passed":
        text = writable(text)
        headline = text.strip().partition("\n")[0]
        ElementTree.SubElement(element, kind, message=headline).text = text
    if case.output:
        ElementTree.SubElement(element, "system-out").text = writable(case.output)
    return element
