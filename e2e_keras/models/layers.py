"""What the Keras layers of every scheme share. Stored models depend on the names noted here."""

import inspect
from collections.abc import Callable
from typing import Any

from e2e_keras.backend import keras


class ConfiguredLayer(keras.layers.Layer):
    """A layer that keeps each constructor argument as an attribute of the same name.

    Those names are the keys of its stored configuration, so they must not change.
    """

    def get_config(self) -> dict[str, Any]:
        names = inspect.signature(type(self).__init__).parameters.keys() - {"self", "kwargs"}
        return super().get_config() | {name: getattr(self, name) for name in sorted(names)}


def register_layer[T: type](stored_name: str) -> Callable[[T], T]:
    """Register a class under the name that .keras files use for it and for its weights' paths."""

    def register_class(cls: T) -> T:
        cls.__name__ = stored_name
        return keras.saving.register_keras_serializable("e2e_keras")(cls)

    return register_class


def build_zero_init_dense(units: int, name: str) -> keras.layers.Dense:
    """An output layer that adds nothing until it is trained."""
    return keras.layers.Dense(units, kernel_initializer="zeros", name=name)
