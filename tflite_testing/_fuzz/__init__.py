"""Finds converter and runtime bugs with random graphs, shrinks each failure, and names its bug.

A *campaign* is one run of `fuzz`. It hands *batches* of graphs to *fuzz workers*, one for each job. A *trial* converts
and checks one graph. A *generator* draws and converts the graphs of one framework. The
*findings index* collects the bugs, and writes findings.json and one reproducer for each bug.

A graph depends only on the seed and the graph's number, so a run finds the same bugs with any number of jobs. A crash
or a hang costs only the graph that caused it. A bug gets a reproducer only after it has reproduced with the ordinary
converter and in a new process.

Failures that get the same name count as one bug. So one new cause may appear under several names, and a new bug that
has exactly the pattern of a known one is missed.
"""
