"""Writes the three models of `benchmarks.onnx_sources` into a folder, from their weights on Hugging Face.

python benchmarks/onnx_sources/models.py FOLDER, in a Python with torch, timm, transformers and onnx.
"""

import shutil
import sys
from pathlib import Path

import huggingface_hub
import timm
import torch
import transformers

_WHISPER_POSITIONS = 100  # Two seconds of sound. The whole 30 take the same ops, and far more time.


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    minilm = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    shutil.copyfile(minilm, folder / "minilm.onnx")
    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True)
    _export(resnet, torch.zeros(1, 3, 224, 224), folder / "resnet18.onnx", "image", "logits")
    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny", attn_implementation="eager").encoder
    encoder.config.max_source_positions = _WHISPER_POSITIONS
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(encoder.embed_positions.weight[:_WHISPER_POSITIONS])
    _export(encoder, torch.zeros(1, 80, 2 * _WHISPER_POSITIONS), folder / "whisper.onnx", "features", "hidden")


def _export(module: torch.nn.Module, example: torch.Tensor, path: Path, name: str, output: str) -> None:
    torch.onnx.export(module.eval(), (example,), path, input_names=[name], output_names=[output], dynamo=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
