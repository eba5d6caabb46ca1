"""Exports three public PyTorch models as .pt2 files. It needs torch, timm and transformers, and downloads the weights.

python export_torch.py FOLDER [resnet18 | minilm | whisper_encoder ...]
"""

import sys
from pathlib import Path
from typing import Any

import torch


def resnet18() -> Any:
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    return torch.export.export(model.eval(), (torch.randn(1, 3, 224, 224),))


def minilm() -> Any:
    import transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), transformers.AutoModel.from_pretrained(name)
    tokens = tokenizer("A short example.", padding="max_length", max_length=64, return_tensors="pt")
    return torch.export.export(model.eval(), (), dict(tokens))


def whisper_encoder() -> Any:
    import transformers

    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    return torch.export.export(model.eval(), (torch.rand(1, 80, 3000) * 2 - 1,))  # 30 seconds as a log-mel spectrogram.


MODELS = {export.__name__: export for export in (resnet18, minilm, whisper_encoder)}

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or MODELS:
        torch.manual_seed(0)
        torch.export.save(MODELS[name](), folder / f"{name}.pt2")
