"""Installs the pinned runtimes that devices need. `./run_tests lock` writes their lock files."""
