"""Derives a bundle's chat template, start token and stop tokens from the checkpoint, so that both chat alike.

A checkpoint's own template does not work in LiteRT-LM, which differs from transformers in three ways. It passes a
message's content as a list of parts. It does not define the special tokens, such as `eos_token`. And it puts the
bundle's start token before every conversation, even if the template writes that token too.
"""

import json
import re

from tflite_testing._llm.checkpoint import Checkpoint

_TEXT_CONTENT = """\
{%- set flattened = namespace(messages=[]) -%}
{%- for message in messages -%}
{%- if message.content is sequence and message.content is not string and message.content is not mapping
    and message.content | rejectattr('type', 'equalto', 'text') | list | length == 0 -%}
{%- set message = dict(message, content=message.content | map(attribute='text') | join) -%}
{%- endif -%}
{%- set flattened.messages = flattened.messages + [message] -%}
{%- endfor -%}
{%- set messages = flattened.messages -%}
"""
_WITHOUT_START_TOKEN = """\
{%- set whole_prompt %}{{ '' }}TEMPLATE{{ '' }}{% endset -%}
{{- whole_prompt[bos_token | length:] if whole_prompt[:bos_token | length] == bos_token else whole_prompt -}}"""
_GENERATION_TAG = re.compile(r"(\{%-?)\s*(end)?generation\s*(-?%\})")  # Only transformers knows it, for training.


def settings_for(checkpoint: Checkpoint) -> tuple[str | None, int | None, list[int]]:
    """Returns the chat template, the start token and the stop tokens that a bundle of the checkpoint should have."""
    facts = checkpoint.facts
    if facts.chat_template is None:
        return None, facts.start_token, list(facts.stop_tokens)
    conversation = [{"role": "user", "content": "Hello."}]
    (prompt,) = checkpoint.call("encode", [checkpoint.call("render", conversation) or ""])
    start = facts.start_token if prompt[:1] == [facts.start_token] else None  # A plain text needs it too.
    template = _GENERATION_TAG.sub(
        lambda tag: f"{tag[1]} {'endif' if tag[2] else 'if true'} {tag[3]}", facts.chat_template.removesuffix("\n")
    )
    variables = "".join(
        f"{{%- set {name} = {json.dumps(text, ensure_ascii=False)} -%}}\n"
        for name, text in sorted(facts.token_variables.items())
    )
    body = (
        f"{{{{ '' }}}}{template}{{{{ '' }}}}" if start is None else _WITHOUT_START_TOKEN.replace("TEMPLATE", template)
    )
    return variables + _TEXT_CONTENT + body, start, [*facts.stop_tokens, *_end_of_turn(checkpoint)]


def _end_of_turn(checkpoint: Checkpoint) -> list[int]:
    """Returns the special token with which the template ends an answer, unless it is a stop token already."""
    marker, facts = "The answer", checkpoint.facts
    turns = [("user", "Hello."), ("assistant", marker), ("user", "Thanks.")]
    prompt = checkpoint.call("render", [{"role": role, "content": text} for role, text in turns]) or ""
    (after,) = checkpoint.call("encode", [prompt.partition(marker)[2].lstrip(" ")])
    return [token for token in after[:1] if token in facts.added_tokens and token not in facts.stop_tokens]
