"""Runs models in another Python, on this machine or another one.

A worker (`device`) starts that Python and sends it the source code of the agent (`agent`) and of one backend, so
nothing has to be installed there. The agent handles messages and child processes. A backend is a module that wraps
one runtime, with a function `runtime()` and a class `Model(content, settings)` that has `call(key, inputs)`. A model
that can measure its cost also has `repeat(key, settings)`, and keeps its figures in the dict `measured`.

The agent and the backends cannot import the rest of this library. Whatever is sent to a user's machine must run on
Python 3.8.
"""
