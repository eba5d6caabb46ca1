from xml.etree import ElementTree

from hypothesis import given, settings
from hypothesis import strategies as st

from tflite_testing._report.junit import JunitCase, junit_xml


def suite_of(*cases):
    return ElementTree.fromstring(junit_xml("//pkg:test", cases)).find("testsuite")


def test_counts_each_outcome_once():
    suite = suite_of(
        JunitCase("good", output="margin 12x"),
        JunitCase("wrong", "serving_default", failure="differs\nat [0, 3]", skipped="ignored"),
        JunitCase("unjudged", skipped="ignored"),
        JunitCase("unmade", error="no such input"),
    )
    assert "skipped" not in ElementTree.fromstring(junit_xml("suite", [])).attrib  # The schema has it on a suite alone.
    counts = [suite.get(key) for key in ("tests", "failures", "errors", "skipped")]
    assert counts == ["4", "1", "1", "1"]
    good, wrong, _, _ = suite
    assert (good.get("classname"), good.findtext("system-out")) == ("//pkg:test", "margin 12x")
    assert wrong.get("classname") == "serving_default"
    assert [(child.tag, child.get("message"), child.text) for child in wrong] == [
        ("failure", "differs", "differs\nat [0, 3]")
    ]


def test_a_failure_without_words_is_still_a_failure():
    assert suite_of(JunitCase("silent", failure="")).get("failures") == "1"


def test_markup_stays_text_and_control_characters_are_spelled_out():
    (case,) = suite_of(JunitCase('<b a="1">&é', failure="]]>\x1b[0m\x00\udcff"))
    assert case.get("name") == '<b a="1">&é'
    assert case.findtext("failure") == r"]]>\x1b[0m\x00\udcff"


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.text(st.characters(exclude_categories=())))
def test_any_text_gives_a_valid_document(text):
    assert len(suite_of(JunitCase(text, text, failure=text, output=text))) == 1
