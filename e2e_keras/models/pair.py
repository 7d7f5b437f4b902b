"""A transmitter and its receiver, as Keras models."""

from typing import NamedTuple

from numpy.typing import NDArray

from e2e_keras.backend import keras


class ModemNetworks(NamedTuple):
    transmitter: keras.Model  # int32 [batch] to float32 [batch, L, 2]
    receiver: keras.Model  # float32 [batch, L', 2] to logits [batch, M]

    def get_weights(self) -> list[NDArray]:
        """Copies of the transmitter's weights, then the receiver's."""
        return self.transmitter.get_weights() + self.receiver.get_weights()

    def set_weights(self, weights: list[NDArray]) -> None:
        split_index = len(self.transmitter.weights)
        self.transmitter.set_weights(weights[:split_index])
        self.receiver.set_weights(weights[split_index:])


def find_layer[Layer: keras.Layer](model: keras.Model, layer_type: type[Layer]) -> Layer:
    """The first of the model's own layers that is a `layer_type`."""
    return next(layer for layer in model.layers if isinstance(layer, layer_type))
