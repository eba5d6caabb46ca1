"""The places where a converted model runs."""
