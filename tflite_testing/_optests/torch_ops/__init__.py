"""Writes op test archives from PyTorch's op database. Each op is a set, and each of its samples is a case.

    main process ── one op at a time ──► job ──► PyTorch's Python: runs and converts the samples
                                             └─► quantizer's worker: makes the int8 cases

Nothing here imports PyTorch.
"""
