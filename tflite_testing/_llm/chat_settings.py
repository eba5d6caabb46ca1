"""Derives a bundle's chat template, start token and stop tokens from the checkpoint, so that both chat alike.

A checkpoint's own template does not work in LiteRT-LM, which differs from transformers in four ways. It passes a
message's content as a list of parts. It does not define the special tokens, such as `eos_token`. Its Jinja lacks
some of Python's methods. And it puts the bundle's start token before every chat, even if the template writes it too.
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
{%- set whole_prompt %}TEMPLATE{% endset -%}
{{- whole_prompt[bos_token | length:] if whole_prompt[:bos_token | length] == bos_token else whole_prompt -}}"""
_GET = r"""(?<![\w.\])])(\w+(?:\.\w+|\[[^][]*\])*)\.get\(\s*('\w+'|"\w+")\s*"""  # As in messages[0].get('role'.
# What the engine's Jinja lacks, and its replacement: a tag for training, and methods of Python's dicts and strings.
_REWRITES = (
    (r"(\{%-?)\s*generation\s*(-?%\})", r"\1 if true \2"),
    (r"(\{%-?)\s*endgeneration\s*(-?%\})", r"\1 endif \2"),
    (rf"{_GET}\)", r"(\1[\2] if \2 in \1 else none)"),
    (rf"{_GET},([^()]*)\)", r"(\1[\2] if \2 in \1 else \3)"),
    (r"\.(capitalize|lower|title|upper)\(\)(?![.\[])", r" | \1"),
)


def settings_for(checkpoint: Checkpoint) -> tuple[str | None, int | None, list[int]]:
    """Returns the chat template, the start token and the stop tokens that a bundle of the checkpoint should have."""
    facts = checkpoint.facts
    if facts.chat_template is None:
        return None, facts.start_token, list(facts.stop_tokens)
    conversation = [{"role": "user", "content": "Hello."}]
    (prompt,) = checkpoint.call("encode", [checkpoint.call("render", conversation) or ""])
    start = facts.start_token if prompt[:1] == [facts.start_token] else None  # A plain text needs it too.
    template = engine_template(facts.chat_template, facts.token_variables, has_start_token=start is not None)
    return template, start, [*facts.stop_tokens, *_end_of_turn(checkpoint)]


def engine_template(template: str, token_variables: dict[str, str], has_start_token: bool) -> str:
    """Returns a template that gives in the engine what `template` gives in transformers, less any start token."""
    body = template.removesuffix("\n")  # As Jinja does at the end of a whole template.
    for pattern, replacement in _REWRITES:
        body = re.sub(pattern, replacement, body)
    variables = "".join(
        f"{{%- set {name} = {json.dumps(text, ensure_ascii=False)} -%}}\n"
        for name, text in sorted(token_variables.items())
    )
    body = "{{ '' }}" + body + "{{ '' }}"  # The tags around it must not strip its whitespace.
    return variables + _TEXT_CONTENT + (_WITHOUT_START_TOKEN.replace("TEMPLATE", body) if has_start_token else body)


def _end_of_turn(checkpoint: Checkpoint) -> list[int]:
    """Returns the special token with which the template ends an answer, unless it is a stop token already."""
    marker, facts = "The answer", checkpoint.facts
    turns = [("user", "Hello."), ("assistant", marker), ("user", "Thanks.")]
    prompt = checkpoint.call("render", [{"role": role, "content": text} for role, text in turns]) or ""
    (after,) = checkpoint.call("encode", [prompt.partition(marker)[2].lstrip(" ")])
    return [token for token in after[:1] if token in facts.added_tokens and token not in facts.stop_tokens]
