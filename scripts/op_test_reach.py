"""The builtin ops that no op test covers, and why.

scripts/op_test_pages.py prints this table, and fails unless it lists exactly the ops that are not covered.
"""

UNCOVERED_OPS = {
    "CALL": "LiteRT has no kernel for it, and the converter inlines calls.",
    "CONCAT_EMBEDDINGS": "LiteRT has no kernel for it.",
}
