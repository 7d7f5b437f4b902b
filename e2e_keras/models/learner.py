"""A network together with its optimiser."""

from collections.abc import Sequence
from dataclasses import dataclass

from e2e_keras.backend import keras, tf


@dataclass(frozen=True)
class Learner:
    """A network, the weights that it may change, and their optimiser."""

    model: keras.Model
    weights: Sequence[keras.Variable]
    optimizer: keras.Optimizer

    @classmethod
    def create_adam(
        cls,
        model: keras.Model,
        rate: float,
        weights: Sequence[keras.Variable] | None = None,
        **options: float,
    ) -> Learner:
        weights = model.trainable_weights if weights is None else weights
        optimizer = keras.optimizers.Adam(rate, **options)
        optimizer.build(weights)
        return cls(model, weights, optimizer)

    @property
    def variables(self) -> list[tf.Variable]:
        """`weights` as TensorFlow's own, which it needs to give a zero gradient for unused ones."""
        return [weight.value for weight in self.weights]

    def minimise_loss(self, tape: tf.GradientTape, loss: tf.Tensor) -> None:
        self.apply_gradients(tape.gradient(loss, self.variables, unconnected_gradients="zero"))

    def apply_gradients(self, gradients: Sequence[tf.Tensor]) -> None:
        self.optimizer.apply([tf.convert_to_tensor(each) for each in gradients], self.weights)
