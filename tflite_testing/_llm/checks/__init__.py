"""The checks of a converted language model. `language_test.py` runs them in order, and each only adds findings."""
