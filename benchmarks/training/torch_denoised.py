"""Denoised smoothing in PyTorch, with the networks of diffusers and Transformers."""

import diffusers
import torch
import transformers
from torch.nn import functional as F

from benchmarks.speed.torch_rivals import DEVICE
from benchmarks.timing import Contender


class Pipeline(torch.nn.Module):
    """The denoiser and then DINOv2, with a new head for ten classes."""

    def __init__(self, denoiser: str, classifier: str, timestep: int, size: int) -> None:
        super().__init__()
        self.unet = diffusers.UNet2DModel.from_pretrained(denoiser)
        self.vit = transformers.Dinov2ForImageClassification.from_pretrained(
            classifier, num_labels=10
        )
        schedule = diffusers.DDPMScheduler.from_pretrained(denoiser)
        self.signal = float(schedule.alphas_cumprod[timestep])
        self.timestep, self.size = timestep, size
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))

    def forward(self, noisy: torch.Tensor) -> torch.Tensor:
        centred = 2 * noisy - 1
        noise = self.unet(self.signal**0.5 * centred, self.timestep).sample
        image = ((centred - (1 / self.signal - 1) ** 0.5 * noise).clamp(-1, 1) + 1) / 2
        return self.vit(F.interpolate((image - self.mean) / self.std, self.size, mode="bicubic"))[0]


def plain_loop(module: torch.nn.Module, sigma: float, dtype: str, batch: int) -> Contender:
    """Counts votes in whole batches. The module has channels last, and weights of this type."""
    layout = {"dtype": getattr(torch, dtype), "memory_format": torch.channels_last}
    module, x = module.to(DEVICE, **layout).eval(), torch.rand(1, 3, 32, 32, device=DEVICE)

    @torch.inference_mode()
    def run(n: int) -> int:
        counts = torch.zeros(10, dtype=torch.long, device=DEVICE)
        for _ in range(n // batch):
            noisy = x + sigma * torch.randn(batch, *x.shape[1:], device=DEVICE)
            counts += module(noisy.to(**layout)).argmax(1).bincount(minlength=10)
        return int(counts.sum())

    return run
