"""Hardware impairments, and a link that chains them around a built-in channel.

Each impairment maps complex blocks [batch, L] and a stateless seed to blocks of the same shape.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from e2e_keras.backend import suppress_stderr, tf
from e2e_keras.channels.fading import BUILT_IN_CHANNELS
from e2e_keras.channels.link import SimulatedLink
from e2e_keras.channels.parameters import call_constructor, check_range
from e2e_keras.errors import UserError

with suppress_stderr():
    from tensorflow_probability import distributions

Impairment = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def build_rapp(backoff_db: float = 3.0, smoothness: float = 2.0) -> Impairment:
    """Rapp's solid-state amplifier, of unit gain, saturating `backoff_db` above unit energy."""
    check_range("backoff_db", backoff_db, -20, 60)
    check_range("smoothness", smoothness, 0.1, 100)

    def amplify_blocks(x: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        # (1 + drive^p)^(−1/2p), in logarithms so that a sharp knee cannot overflow.
        log_drive = tf.math.log(_compute_power(x) / 10 ** (backoff_db / 10) + 1e-30)
        return _scale_samples(
            x, tf.exp(-tf.math.softplus(smoothness * log_drive) / (2 * smoothness))
        )

    return amplify_blocks


def build_saleh(
    backoff_db: float = 6.0,
    beta_a: float = 1.1517,
    alpha_phi: float = 4.0033,
    beta_phi: float = 9.104,
) -> Impairment:
    """Saleh's TWT amplifier, with unit gain and peak output at `backoff_db` above unit energy."""
    check_range("backoff_db", backoff_db, -20, 60)
    check_range("beta_a", beta_a, 0.001, 1000)
    check_range("beta_phi", beta_phi, 0, 1000)

    def amplify_blocks(x: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        drive = _compute_power(x) / 10 ** (backoff_db / 10) / beta_a
        compressed = _scale_samples(x, 1 / (1 + beta_a * drive))
        return _rotate_samples(compressed, alpha_phi * drive / (1 + beta_phi * drive))

    return amplify_blocks


def build_converter(bits: int, full_scale: float = 2.0) -> Impairment:
    """A uniform quantiser with 2**bits levels on each axis, from −`full_scale` to `full_scale`."""
    check_range("bits", bits, 1, 16)
    check_range("full_scale", full_scale, 0.001, 1000)
    step, half_level_count = full_scale / 2 ** (bits - 1), 2 ** (bits - 1)

    def quantise_axis(axis: tf.Tensor) -> tf.Tensor:
        level = step * (
            tf.clip_by_value(tf.floor(axis / step), -half_level_count, half_level_count - 1) + 0.5
        )
        # Straight-through estimator: `backprop` sees a clipper's slope, since the true one is 0.
        clipped = tf.clip_by_value(axis, -full_scale, full_scale)
        return tf.stop_gradient(level) + (clipped - tf.stop_gradient(clipped))

    return lambda x, seed: tf.complex(
        quantise_axis(tf.math.real(x)), quantise_axis(tf.math.imag(x))
    )


def build_phase_noise(step_deg: float, random_start: bool = False) -> Impairment:
    """Wiener phase noise with steps of `step_deg` RMS per use.

    Each block starts at phase zero or, with `random_start`, at a uniformly random phase.
    """
    check_range("step_deg", step_deg, 0, 180)

    def add_phase_noise(x: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        walk_seed, start_seed = tf.unstack(tf.random.split(seed))
        steps = distributions.Normal(0.0, 1.0).sample(tf.shape(x), seed=walk_seed)
        walk = math.radians(step_deg) * tf.cumsum(steps, axis=1, exclusive=True)
        return _rotate_samples(x, walk + _draw_block_offsets(x, math.pi * random_start, start_seed))

    return add_phase_noise


def build_frequency_offset(cycles: float = 0.0, spread: float = 0.0) -> Impairment:
    """A carrier offset of `cycles` per use, plus a uniform draw within ±`spread` for each block.

    Each block starts at phase zero.
    """
    check_range("cycles", cycles, -0.5, 0.5)
    check_range("spread", spread, 0, 0.5)

    def shift_frequency(x: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        offset = cycles + _draw_block_offsets(x, spread, seed)
        # float32 would lose the fractional part of the phase by the end of a long frame.
        turns = tf.cast(offset, tf.float64) * tf.range(x.shape[1], dtype=tf.float64)
        return _rotate_samples(x, 2 * math.pi * tf.cast(turns - tf.round(turns), tf.float32))

    return shift_frequency


def build_iq_imbalance(gain_db: float = 0.0, phase_deg: float = 0.0) -> Impairment:
    """The Q branch is `gain_db` stronger than the I branch, and `phase_deg` out of quadrature."""
    check_range("gain_db", gain_db, -20, 20)
    check_range("phase_deg", phase_deg, -90, 90)
    gain, skew = 10 ** (gain_db / 20), math.radians(phase_deg)

    def mix_branches(x: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        i, q = tf.math.real(x), tf.math.imag(x)
        return tf.complex(i, gain * (q * math.cos(skew) - i * math.sin(skew)))

    return mix_branches


IMPAIRMENTS: dict[str, Callable[..., Impairment]] = {
    "rapp": build_rapp,
    "saleh": build_saleh,
    "converter": build_converter,
    "phase_noise": build_phase_noise,
    "frequency_offset": build_frequency_offset,
    "iq_imbalance": build_iq_imbalance,
}


@dataclass
class ImpairmentChain(SimulatedLink):
    """Impairments and one built-in channel, which adds the noise, in the order given."""

    stages: Sequence[Impairment | SimulatedLink]

    independent_blocks = True

    def apply(self, iq: tf.Tensor, snr_db: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        seeds = tf.unstack(tf.random.split(seed, len(self.stages)))
        for stage, stage_seed in zip(self.stages, seeds, strict=True):
            if isinstance(stage, SimulatedLink):
                iq = stage.apply(iq, snr_db, stage_seed)
            else:
                y = stage(tf.complex(iq[..., 0], iq[..., 1]), stage_seed)
                iq = tf.stack([tf.math.real(y), tf.math.imag(y)], -1)
        return iq


def build_chain(tables: list[Any]) -> ImpairmentChain:
    """Build a `ImpairmentChain` from a TOML file's [[stage]] tables."""
    kinds: dict[str, Callable[..., Any]] = {**IMPAIRMENTS, **BUILT_IN_CHANNELS}
    stages = []
    for number, table in enumerate(tables, 1):
        arguments = dict(table) if isinstance(table, dict) else {}
        kind = str(arguments.pop("kind", "")).lower().replace("-", "_")
        if kind not in kinds:
            raise UserError(f"stage {number} needs a kind among {', '.join(kinds)}; got {table!r}")
        try:
            stages.append(call_constructor(kind, kinds[kind], arguments))
        except UserError as error:
            raise UserError(f"stage {number}: {error}") from None
    if sum(isinstance(stage, SimulatedLink) for stage in stages) != 1:
        raise UserError(
            f"exactly one stage must be among {', '.join(BUILT_IN_CHANNELS)}, to add the noise"
        )
    return ImpairmentChain(stages)


def _compute_power(x: tf.Tensor) -> tf.Tensor:
    return tf.math.real(x) ** 2 + tf.math.imag(x) ** 2


def _scale_samples(x: tf.Tensor, gain: tf.Tensor) -> tf.Tensor:
    return tf.complex(gain * tf.math.real(x), gain * tf.math.imag(x))


def _rotate_samples(x: tf.Tensor, angle: tf.Tensor) -> tf.Tensor:
    return x * tf.complex(tf.cos(angle), tf.sin(angle))


def _draw_block_offsets(x: tf.Tensor, limit: float, seed: tf.Tensor) -> tf.Tensor:
    """[batch, 1], within ±`limit`."""
    return limit * distributions.Uniform(-1.0, 1.0).sample([tf.shape(x)[0], 1], seed=seed)
