"""The net of examples/mnist in PyTorch."""

from collections.abc import Callable

import torch
from torch import nn

BATCH = 64
LAYOUTS = {"": torch.contiguous_format, ", channels last": torch.channels_last}


def mnist_step(
    images: torch.Tensor, autocast: bool, layout: torch.memory_format
) -> Callable[[], None]:
    """A step on the device that holds the images."""
    net = nn.Sequential(
        nn.Conv2d(1, 32, 3),
        nn.ReLU(inplace=True),
        nn.Conv2d(32, 64, 3),
        nn.MaxPool2d(2),
        nn.ReLU(inplace=True),
        nn.Dropout(0.25),
        nn.Flatten(),
        nn.Linear(9216, 128),
        nn.ReLU(inplace=True),
        nn.Dropout(0.5),
        nn.Linear(128, 16),
        nn.Linear(16, 10),
    ).to(images.device, memory_format=layout)
    optimizer = torch.optim.Adam(net.parameters(), lr=1e-6, fused=True)
    images = images.to(memory_format=layout)
    labels = torch.arange(len(images), device=images.device) % 10

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(images.device.type, torch.bfloat16, enabled=autocast):
            loss = nn.functional.cross_entropy(net(images), labels)
        loss.backward()
        optimizer.step()

    return step
