"""A modem whose LLRs are scaled to suit another SNR than the one that it was trained at."""

import math

from numpy.typing import ArrayLike
from scipy.optimize import minimize_scalar

from e2e_keras.core.information import compute_bit_loss, compute_llr_margins
from e2e_keras.core.units import Blocks, Floats, Messages
from e2e_keras.transceivers.base import Transceiver


class RescaledTransceiver(Transceiver):
    """The scale is the one that gives the known `messages` in `received` the highest GMI."""

    def __init__(self, modem: Transceiver, messages: Messages, received: Blocks) -> None:
        self.modem, self.bits, self.frame = modem, modem.bits, modem.frame
        self.length, self.received_length = modem.length, modem.received_length
        margins = compute_llr_margins(modem.llr(received), messages)
        optimum = minimize_scalar(
            lambda log_scale: compute_bit_loss(math.exp(log_scale) * margins).mean(dtype=float),
            bounds=(-4, 1.5),
            options={"xatol": 0.01},
        )
        self.scale = math.exp(optimum.x)

    def encode(self, messages: ArrayLike) -> Blocks:
        return self.modem.encode(messages)

    def llr(self, received: ArrayLike) -> Floats:
        return self.scale * self.modem.llr(received)
