"""Op tests: sets of small cases, their archives and their runner."""
