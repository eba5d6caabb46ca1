"""Reads, analyzes and rewrites TFLite files. Nothing here runs a model.

A `Flatbuffer` is a read-only view of a model. *Tables* are the mutable objects of LiteRT's schema: `writing.editable`
makes them from a model, and `pack` serializes them. A *cut* is a model that consists of some of another model's ops. A
*rounded constant* is one that is stored quantized or in half precision, or is quantized at run time.

A corrupt file raises RequestError. A rewrite returns a new model or new tables, and leaves the original file unchanged.
"""
