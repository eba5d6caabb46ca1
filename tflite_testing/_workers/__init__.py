"""Runs native code in child processes, where it can safely crash or hang, and installs the packages it needs.

A *worker* runs functions for its parent. It starts at first use, restarts after a crash, and ends with its parent. A
`WorkerObject` is an object that a worker builds once and keeps. An *add-on* is a package that is installed on demand.

A command forks its workers directly, which is safe because its own process imports no framework. Any other caller gets
them from a *fork server*: a clean process that has imported the frameworks and run nothing. This package imports no
framework; each framework registers a `WorkerSetup` instead.
"""
