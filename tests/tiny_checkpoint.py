"""Writes a tiny random language model in PyTorch's Python: tiny_checkpoint.py FOLDER [llama|gemma3|gpt2]."""

import sys

import tokenizers
import torch
import transformers

CHAT_ML = (
    "{% for message in messages %}{{ '<|start|>' + message['role'] + '\n' + message['content'] + eos_token + '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}"
)
# As in Gemma, the tokenizer and the template both give a start token, and a turn ends with a token of its own.
TURNS = """\
{{ bos_token }}
{%- for message in messages %}
    {%- if message.get('role') == 'system' %}{{ raise_exception('No system role.') }}{% endif -%}
    {{ '[' + message.role + '] ' + message.content | trim }}<|turn|>
{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}
"""
WORDS = "the a of and to in is that it for what how why you model token cache user assistant system France capital"


def tokenizer(has_turns):
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(
        [WORDS] * 2, vocab_size=320, special_tokens=["<|pad|>", "<|start|>", "<|end|>", "<|turn|>"]
    )
    if has_turns:
        trained.post_processor = tokenizers.processors.TemplateProcessing("<|start|> $A", None, [("<|start|>", 1)])
    special = {"pad_token": "<|pad|>", "bos_token": "<|start|>", "eos_token": "<|end|>"}
    template = TURNS if has_turns else CHAT_ML
    return transformers.PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, chat_template=template, **special)


def write(folder, kind="llama"):
    words = tokenizer(kind == "gemma3")
    shared = {"vocab_size": len(words), "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1}
    # Blocks of 64 fit the width 64, blocks of 32 the attention's 96, and no block fits 80.
    shared |= {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes = {"intermediate_size": 80, "head_dim": 24, "num_key_value_heads": 2}
    if kind == "gemma3":
        layers = ["sliding_attention", "full_attention"]
        config = transformers.Gemma3TextConfig(sliding_window=8, layer_types=layers, **shared, **sizes)
    else:
        config = transformers.GPT2Config(**shared) if kind == "gpt2" else transformers.LlamaConfig(**shared, **sizes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weights in model.parameters():
        if weights.ndim == 1:
            weights.data += 0.2 * torch.randn_like(weights)
    model.save_pretrained(folder)
    words.save_pretrained(folder)


if __name__ == "__main__":
    write(*sys.argv[1:])
