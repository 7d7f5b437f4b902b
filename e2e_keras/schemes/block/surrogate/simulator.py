"""The surrogate as a Keras model that simulates the link, with the random draws as inputs."""

from e2e_keras.backend import keras, tf
from e2e_keras.schemes.block.networks.critic import split_repeats
from e2e_keras.schemes.block.networks.receiver import Scaling
from e2e_keras.schemes.block.surrogate.network import (
    OutputDistribution,
    ShapedLayer,
    get_surrogate_shape,
)


@keras.saving.register_keras_serializable("e2e_keras", "Draw")
class BlockOutputSampler(ShapedLayer):
    """The network's outputs and draws to a standardised block [L', 2] and a score for each draw.

    There may be several times as many draws as blocks. The draws then cycle through the blocks,
    so the network runs only once for each.

    No gradient passes a quantiser. There the score is the block's log likelihood, whose gradient
    times the reward estimates the same gradient; elsewhere it is zero.
    """

    def call(self, inputs: list[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        outputs = OutputDistribution.from_tensors(inputs[:-3], self.shape)
        z, noise, noise_scale = (split_repeats(each, outputs.moments) for each in inputs[-3:])
        y, score = outputs.simulate_output(z, noise, noise_scale), tf.zeros_like(noise_scale)
        if self.shape.quantiser is not None:
            score = outputs.compute_log_likelihood(y, z, noise_scale)
        return tf.reshape(y, [-1, self.shape.layout.received_length, 2]), tf.reshape(score, [-1])


def build_simulator(network: keras.Model, scaling: Scaling) -> keras.Model:
    """[actions, z, noise, noise_scale] to (blocks [batch, L', 2] in the link's units, scores)."""
    shape = get_surrogate_shape(network)
    actions = keras.Input((shape.layout.length, 2), name="action")
    z, noise = keras.Input((shape.rank,), name="z"), keras.Input((shape.noise_size,), name="noise")
    noise_scale = keras.Input((), name="noise_scale")
    y, score = BlockOutputSampler(shape)(
        [*keras.tree.flatten(network(actions)), z, noise, noise_scale]
    )
    received = keras.layers.Rescaling(scaling.scale, [scaling.offset.real, scaling.offset.imag])(y)
    return keras.Model([actions, z, noise, noise_scale], [received, score], name="simulator")
