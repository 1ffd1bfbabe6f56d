"""timm's ResNet-18, through the program that RESNET18 names."""

import os
import subprocess
import tempfile
import unittest
from pathlib import Path

import timm
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file


class ResNet18(unittest.TestCase):
    def test_it_loads_as_it_is_and_its_export_loads_strictly(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
        images = torch.randn(2, 224, 224, 3, generator=torch.Generator().manual_seed(0))
        save_file({"images": images}, folder / "images")
        subprocess.run([os.environ["RESNET18"], weights, folder / "images", folder], check=True)

        ours = load_file(folder / "logits.safetensors")["logits"]
        for path in (weights, folder / "model.safetensors"):
            net = timm.create_model("resnet18").eval()
            net.load_state_dict(load_file(path), strict=True)
            torch.testing.assert_close(ours, net(images.permute(0, 3, 1, 2)), atol=1e-4, rtol=0)
