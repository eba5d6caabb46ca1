"""How well, how fast and in how much memory `llm` tests a language model."""
