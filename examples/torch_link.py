"""A PyTorch channel as a link. It needs `pip install torch`.

e2e-keras train --channel examples/torch_link.py:link --snr-db 6 --pilots 0
"""

import torch


class Amplifier(torch.nn.Module):
    """A placeholder for your own model."""

    def __init__(self):
        super().__init__()
        self.saturation = torch.nn.Parameter(torch.tensor(1.2))

    def forward(self, x):
        return torch.polar(self.saturation * torch.tanh(x.abs() / self.saturation), x.angle())


amplifier = Amplifier()


def link(x, snr_db, rng):
    """Seeding from `rng` makes a run repeatable. The tensor can be returned as it is."""
    generator = torch.Generator().manual_seed(int(rng.integers(2**63)))
    y = amplifier(torch.from_numpy(x))
    return y + 10 ** (-snr_db / 20) * torch.randn(y.shape, dtype=y.dtype, generator=generator)
