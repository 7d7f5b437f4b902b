"""Rewards of a modem on real or simulated segments. Nothing here sends frames."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from e2e_keras.core import seeds
from e2e_keras.core.units import Floats
from e2e_keras.models.rewards import compute_bit_reward
from e2e_keras.runtime.xla import compile_xla
from e2e_keras.schemes.single_carrier.training import tuning
from e2e_keras.schemes.single_carrier.training.segments import Segments
from e2e_keras.schemes.single_carrier.training.simulator import SegmentSimulator


class SegmentScorer:
    def __init__(self, simulator: SegmentSimulator) -> None:
        self.simulator, self.modem = simulator, simulator.modem
        self._score = compile_xla(
            lambda y, s: compute_bit_reward(self.modem.networks.receiver(y), s)
        )
        self._simulate = compile_xla(lambda *inputs: simulator.surrogate.simulator(list(inputs)))

    def simulate_segments(self, batch_count: int, purpose: str) -> Segments:
        """Random messages through the transmitter and the surrogate: the same for a `purpose`."""
        modem, rng = self.modem, seeds.create_generator(self.modem.settings.seed, purpose)
        shape = (batch_count * modem.batch_size, modem.segment_length)
        messages = rng.integers(modem.settings.message_count, size=shape, dtype=np.int32)
        # In training mode the transmitter normalises each batch, so it needs no calibration.
        transmitted = modem.networks.transmitter(messages, training=True).numpy()
        return Segments(messages, transmitted, self.simulate_output(transmitted, rng))

    def simulate_output(self, transmitted: Floats, rng: np.random.Generator) -> Floats:
        latents = self.simulator.sample_latents(len(transmitted), rng)
        return self._map_batches(self._simulate, transmitted, *latents)

    def compute_rewards(self, segments: Segments) -> Floats:
        """[N, segment_length], in nats."""
        return self._map_batches(self._score, segments.aligned, segments.messages)

    def estimate_reward(self, batch_count: int = tuning.TEST_BATCH_COUNT) -> float:
        """A message's mean reward on the surrogate, with the same draws for every modem."""
        return float(self.compute_rewards(self.simulate_segments(batch_count, "check")).mean())

    def _map_batches(self, function: Callable, *arrays: NDArray) -> Floats:
        """Every call has one shape, so that it compiles once."""
        count, size = len(arrays[0]), self.modem.batch_size
        batches = np.arange(-(-count // size) * size).reshape(-1, size) % count
        return np.concatenate([function(*(x[rows] for x in arrays)) for rows in batches])[:count]
