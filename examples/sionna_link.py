"""Sionna 2's 3GPP TDL-A channel as a link. It needs `pip install sionna-no-rt`.

e2e-keras train --channel examples/sionna_link.py:link --snr-db 10
"""

from sionna.phy import config
from sionna.phy.channel import ApplyTimeChannel, cir_to_time_channel
from sionna.phy.channel.tr38901 import TDL

BANDWIDTH_HZ = 2e6  # also the symbol rate
FIRST_TAP, LAST_TAP = -1, 2

tdl = TDL("A", delay_spread=100e-9, carrier_frequency=3.5e9, max_speed=3.0)


def link(x, snr_db, rng):
    """[batch, L] to [batch, L + 3]: a PyTorch tensor that keeps the echoes' tails."""
    config.seed = int(rng.integers(2**31))
    block_count, length = x.shape
    tap_count = LAST_TAP - FIRST_TAP + 1
    gains, delays = tdl(block_count, length + tap_count - 1, BANDWIDTH_HZ)
    response = cir_to_time_channel(BANDWIDTH_HZ, gains, delays, FIRST_TAP, LAST_TAP)
    apply_channel = ApplyTimeChannel(length, tap_count)
    return apply_channel(x[:, None, None], response, 10 ** (-snr_db / 10))[:, 0, 0]
