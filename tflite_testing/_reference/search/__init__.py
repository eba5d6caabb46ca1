"""Measures which parts of a model the samples reach, and searches for inputs that reach the rest.

A *goal* is something that a sample can make an op do: take one branch, give true or false, hit a clamp, read a row of a
table, or activate a channel (`goals`, `measures`). It counts only if the result reaches an output (`influence`). A
*draw* is a candidate sample (`draws`), which for a stateful model is several calls (`sequences`). The `search` runs
draws on LiteRT alone (`probe`), which is cheap, mutates those that come nearest to a goal (`steering`), and keeps the
few that reach new goals (`selection`). The reference runs those as *searched* samples. For a small model it also runs
the other, *spare* draws, and keeps any that differ (`screening`). And it tells the search what the model alone cannot:
which rows differ (`tables`), and which thresholds and words are missing (`lost`).

The search decides only which samples a test gets, and never its verdict. It is seeded, and its budget counts
arithmetic and not time, so the same model always gets the same samples. It never leaves the ranges, values or shapes
that the user gave, and adds nothing to the user's own test data.
"""
