"""The transmitter, which is DDPG's actor: messages to blocks within the power limits."""

from e2e_keras.backend import keras
from e2e_keras.core.units import Blocks
from e2e_keras.models.codebook import Codebook, set_symbols
from e2e_keras.settings import Settings


def build_transmitter(settings: Settings, symbols: Blocks) -> keras.Model:
    """int32 messages [batch] to float32 [batch, L, 2], starting from `symbols` [M, uses]."""
    messages = keras.Input((), dtype="int32", name="messages")
    table = Codebook(
        settings.message_count,
        settings.uses,
        settings.pilots,
        settings.power,
        settings.peak_amplitude,
        name="codebook",
    )
    transmitter = keras.Model(messages, table(messages), name="transmitter")
    set_symbols(transmitter, symbols)
    return transmitter
