"""The pinned runtimes that devices need. `./run_tests lock` writes their locks."""
