"""One conversion of a source of any framework, in a worker: to float, and then through a quantizer."""
