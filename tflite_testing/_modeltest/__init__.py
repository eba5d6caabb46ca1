"""Runs a whole model test, from a request to a result: conversion, reference, a check on each device, diagnosis.

Terms. The *follow-up* of a failing check is its saved sample and its diagnosis. A *note* gives context for a result. A
*caveat* qualifies the verdict, and is shown wherever the verdict is.

Invariants. A problem with the model is a finding in the result, and a usage error raises RequestError. The follow-up
never changes the verdict, and a passing test does not import it. No file that a test writes replaces a user's file.
"""
