"""A model test: joins the stages, from a request to a result."""
