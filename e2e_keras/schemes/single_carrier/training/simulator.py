"""Fits the surrogate to real frames, and draws outputs from it with their gains and noise."""

import numpy as np

from e2e_keras.core.replay_buffer import ReplayBuffer
from e2e_keras.models.quantiser import Quantiser
from e2e_keras.schemes.single_carrier.surrogate.model import FrameLatents, FrameSurrogate
from e2e_keras.schemes.single_carrier.training import tuning
from e2e_keras.schemes.single_carrier.training.modem import SegmentModem
from e2e_keras.schemes.single_carrier.training.segments import SegmentSampler
from e2e_keras.training.context import TrainingContext, build_cosine_decay


class SegmentSimulator:
    def __init__(
        self, context: TrainingContext, modem: SegmentModem, quantiser: Quantiser | None
    ) -> None:
        self.context, self.modem = context, modem
        self.surrogate = FrameSurrogate(
            modem.settings, modem.profile, modem.segment_length, quantiser
        )
        self.latents = FrameLatents(*np.zeros((2, 0), np.float32))

    def initialise_surrogate(self, frames: ReplayBuffer) -> None:
        shape, rng = (
            (tuning.LATENT_BATCH_COUNT, self.modem.batch_size),
            self.context.create_rng("batches"),
        )
        _, transmitted, aligned = SegmentSampler(frames, self.modem).sample_segments(shape, rng)
        self.surrogate.initialise_filter(np.concatenate(transmitted), np.concatenate(aligned))
        self.fit_surrogate(frames, frames, tuning.FIRST_FIT_LOOP_COUNT)

    def fit_surrogate(self, frames: ReplayBuffer, latest: ReplayBuffer, loop_count: int) -> None:
        """Fit to all `frames`, with half the weight on the `latest`, which match the modem."""
        context, modem = self.context, self.modem
        repeated = latest[np.arange(len(frames) - len(latest)) % len(latest)]
        sampler = SegmentSampler(frames + repeated, modem)
        rate_scale = min(frames.messages.size / tuning.MIN_UNREGULARISED_MESSAGE_COUNT, 1.0)
        for rate_schedule in rate_scale * build_cosine_decay(loop_count, tuning.LOOP_UPDATE_COUNT):
            shape = (len(rate_schedule), modem.batch_size)
            _, transmitted, aligned = sampler.sample_segments(shape, context.create_rng("batches"))
            loss = self.surrogate.fit_batches(transmitted, aligned, rate_schedule)
            context.record_updates(rate_schedule, link_model=loss)
        # Recent frames give the most relevant noise, but contain too few fades on a fading link.
        recent_count = max(
            len(latest), -(-tuning.MIN_UNREGULARISED_MESSAGE_COUNT // modem.settings.frame)
        )
        self._infer_latents(frames if modem.profile.fades else frames[-recent_count:])

    def sample_latents(self, count: int, rng: np.random.Generator) -> FrameLatents:
        rows = rng.integers(len(self.latents.gains), size=count)
        return FrameLatents(*(each[rows] for each in self.latents))

    def _infer_latents(self, frames: ReplayBuffer) -> None:
        sampler, rng = SegmentSampler(frames, self.modem), self.context.create_rng("latents")
        segments = sampler.sample_segments((tuning.LATENT_BATCH_COUNT, self.modem.batch_size), rng)
        self.latents = self.surrogate.infer_latents(segments.transmitted, segments.aligned, rng)
        # With few real frames, mix in Gaussian noise of equal power to prevent overfitting.
        noise = self.latents.noise[:, 1:]
        is_replaced = (
            rng.random(len(noise)) > sampler.messages.size / tuning.MIN_UNREGULARISED_MESSAGE_COUNT
        )
        deviations = np.sqrt(np.mean(noise[is_replaced] ** 2, 1, keepdims=True))
        noise[is_replaced] = deviations * rng.standard_normal(noise[is_replaced].shape)
