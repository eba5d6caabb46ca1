"""One check of a model against its reference on a device, and the session that makes many of them fast."""
