"""Converts a language model from a Hugging Face checkpoint, and proves the file that ships.

`checks/` answers three questions: is the graph right, is it good enough, and does the bundle work in LiteRT-LM?

Terms. The *checkpoint* is the source: a folder with weights, a tokenizer and perhaps a chat template. A *bundle* is a
.litertlm file, and its *settings* are its chat template, start token and stop tokens. The *graph* is the TFLite model,
whose *prefill* signatures write many tokens to the *cache* of keys and values, and whose *decode* signature takes one
token and gives logits. The *engine* is LiteRT-LM. A *step* is one call of decode.

Invariants. The graph is always fed the true tokens, never its own, so that an error does not grow. The checkpoint, each
graph and the engine run in separate workers, one after another, so that memory holds one of them at a time.
"""
