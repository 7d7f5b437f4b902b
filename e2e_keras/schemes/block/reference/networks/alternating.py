"""The networks that Ait Aoudia and Hoydis train by alternating."""

from e2e_keras.backend import keras
from e2e_keras.schemes.block.networks.receiver import Scaling, build_seeded_dense
from e2e_keras.schemes.block.reference.networks.layers import (
    HIDDEN_UNITS,
    Equalise,
    NormalisedLookup,
    OneHotRows,
    build_scaled_input,
)
from e2e_keras.settings import Settings

ESTIMATOR_UNITS = 20


def build_transmitter(settings: Settings) -> keras.Model:
    """int32 messages [batch] to float32 [batch, L, 2]: Dense (ELU), Dense, normalise."""
    messages = keras.Input((), dtype="int32", name="messages")
    hidden = OneHotRows(settings.message_count, HIDDEN_UNITS, settings.seed, name="hidden")(
        messages
    )
    hidden = keras.layers.Activation("elu")(hidden)
    rows = build_seeded_dense(2 * settings.uses, None, settings.seed, "symbols")(hidden)
    return keras.Model(
        messages, NormalisedLookup.from_settings(settings)([rows, messages]), name="transmitter"
    )


def build_receiver(settings: Settings, length: int, scaling: Scaling) -> keras.Model:
    """float32 [batch, length, 2] to logits [batch, M]: estimate h, equalise, Dense (ReLU)."""
    layers, seed = keras.layers, settings.seed
    iq, samples = build_scaled_input(length, scaling)
    hidden = build_seeded_dense(ESTIMATOR_UNITS, "tanh", seed, "estimator")(
        layers.Flatten()(samples)
    )
    estimate = build_seeded_dense(2, None, seed, "estimate")(hidden)
    equalised = layers.Flatten()(Equalise(name="equalise")([samples, estimate]))
    hidden = build_seeded_dense(HIDDEN_UNITS, "relu", seed, "hidden")(equalised)
    logits = build_seeded_dense(settings.message_count, None, seed, "logits")(hidden)
    return keras.Model(iq, logits, name="receiver")
