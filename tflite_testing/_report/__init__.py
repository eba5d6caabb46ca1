"""Writes every sentence of a result, in every format: the terminal, JSON, HTML, JUnit and the summary of many tests.

A *writer* is a function in `wording/` that turns the `Fact` of the same name into text. A *caveat* qualifies a verdict,
and is shown wherever the verdict is. *Advice* says what to do about a failure.

No verdict depends on a sentence. A failure reads in this order: what is wrong, where, why, and what to do. Report files
hold no real sample unless the user asks for that, and never replace a file that another tool wrote.
"""
