"""The transmitter and receiver under training, shaped to suit a surrogate."""

from typing import Any

from e2e_keras.backend import keras
from e2e_keras.core.units import Blocks
from e2e_keras.models.codebook import compute_codebook, draw_random_symbols
from e2e_keras.models.pair import ModemNetworks, find_layer
from e2e_keras.schemes.block.networks.detectors import MixtureDetector, Subspace
from e2e_keras.schemes.block.networks.receiver import build_receiver
from e2e_keras.schemes.block.networks.transmitter import build_transmitter
from e2e_keras.schemes.block.surrogate.model import BlockSurrogate
from e2e_keras.settings import Settings


class TrainableModem:
    """Unless the link `is_gaussian`, the receiver has trainable layers beside its detector."""

    def __init__(self, settings: Settings, surrogate: BlockSurrogate, is_gaussian: bool) -> None:
        self.settings, self.surrogate, self.is_gaussian = settings, surrogate, is_gaussian
        shape = surrogate.shape
        has_one_sample = shape.layout.received_length == 1 and not shape.rank
        self.component_count = shape.components if has_one_sample else 0  # of the detector
        transmitter = build_transmitter(settings, draw_random_symbols(settings, "start"))
        self.networks = ModemNetworks(transmitter, self.build_receiver())
        self._initial_receiver_weights = self.networks.receiver.get_weights()

    @property
    def codebook(self) -> Blocks:
        return compute_codebook(self.networks.transmitter, self.settings.bits)

    def build_receiver(self, **options: Any) -> keras.Model:
        shape = self.surrogate.shape
        return build_receiver(
            self.settings.message_count,
            shape.layout.received_length,
            self.surrogate.scaling,
            rank=shape.rank,
            own_noise=shape.flexible and not shape.quantiser,
            flexible=not self.is_gaussian,
            components=self.component_count,
            seed=self.settings.seed,
            **options,
        )

    def match_receiver(self, noise_scale: float = 1.0) -> None:
        """Set the receiver to the surrogate's ML detector, or to its Gaussian approximation."""
        receiver, arguments = self.networks.receiver, (self.codebook, noise_scale)
        receiver.set_weights(self._initial_receiver_weights)
        if self.component_count:
            find_layer(receiver, MixtureDetector).match_mixtures(
                self.surrogate.predict_mixtures(*arguments)
            )
        else:
            find_layer(receiver, Subspace).match_gaussians(
                self.surrogate.predict_gaussians(*arguments)
            )
