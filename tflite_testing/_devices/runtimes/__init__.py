"""The pinned runtimes that devices need, and their installer. `./run_tests lock` writes the locks."""
