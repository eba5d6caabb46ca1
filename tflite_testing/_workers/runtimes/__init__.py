"""Installs the pinned runtimes that devices and frameworks need. `./run_tests lock` writes their lock files."""
