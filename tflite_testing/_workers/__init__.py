"""Child processes in which native code may crash or hang, and the installer of the environments that they need.

A *worker* runs functions for its parent. It starts at first use, starts again after a crash, and ends with its parent.
A `WorkerObject` is an object that a worker builds once and keeps. A command forks its workers directly, which is safe
because its own process imports no framework. Any other caller gets them from a *fork server*: a clean process that
has imported the frameworks and run nothing. This package imports no framework; each adds a `WorkerSetup` instead.
"""
