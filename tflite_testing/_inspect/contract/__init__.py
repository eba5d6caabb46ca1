"""Holds a converted model to limits on its ops, size and signatures."""
