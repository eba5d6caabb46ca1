"""Writes a small PyTorch model: export_encoder.py FILE"""

import sys

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 8))
torch.export.save(torch.export.export(model.eval(), (torch.randn(1, 16),)), sys.argv[1])
