"""Probe a link as a black box: send known blocks, and analyse its output."""

import itertools
import math
import time
from dataclasses import dataclass

import numpy as np

from e2e_keras.channels import repeated_noise
from e2e_keras.channels.link import Link
from e2e_keras.channels.metered import MeteredLink
from e2e_keras.channels.noise import draw_complex_noise
from e2e_keras.core import seeds
from e2e_keras.core.units import Blocks
from e2e_keras.probe.filter_fit import Z_THRESHOLD, compute_power, compute_standard_error
from e2e_keras.probe.frame_trial import run_frame_trial
from e2e_keras.probe.rate import FrameShape
from e2e_keras.probe.response import MAX_LAG_USES, LinkResponse, estimate_response

REPEAT_COUNT = 32  # of each pattern


@dataclass(frozen=True)
class ProbeResult:
    """The fields are JSON keys."""

    length: int
    received_length: int  # of all antennas together
    antennas: int | None  # K, if the link returns [batch, K, L']
    real_output: bool
    levels: int | None  # distinct values on the I axis, if there are so few that it is quantised
    dc_offset: complex  # 0 if too small to measure
    response: LinkResponse | None  # at the best antenna; None if no output is coherent
    antenna_snr_db: list[float | None]
    repeated_noise: bool
    blocks_sent: int
    blocks_per_second: float
    frames: FrameShape | None  # None if frames do not suit the link
    obstacle_to_frames: str | None
    frame_uses_sent: int


def probe_link(
    link: Link, snr_db: float = 10.0, length: int = 32, block_count: int = 4096
) -> ProbeResult:
    """Send a noise check, about `block_count` unit-energy blocks of `length` uses, and frames."""
    patterns = draw_complex_noise(
        seeds.create_generator(0, "probe"), (block_count // REPEAT_COUNT // 2, length)
    )
    patterns /= np.sqrt(compute_power(patterns))[:, None]
    # Each pattern's negative is also sent, so the output's mean is the DC offset.
    cycle = np.concatenate([patterns, -patterns])
    transmitted = np.tile(cycle, (REPEAT_COUNT, 1))
    metered, call_indices = MeteredLink(link), itertools.count()

    def send_batch(batch: Blocks) -> Blocks:
        return metered.send_blocks(
            batch, snr_db, seeds.derive_seed(0, "probe noise", next(call_indices))
        )

    repeated_on_opening = link.allow_repeated_noise()
    repetition = repeated_noise.diagnose_repeated_noise(
        send_batch, patterns[0], repeated_noise.MAX_CHECK_BLOCKS
    )
    start_time = time.perf_counter()
    received = metered.send_blocks(transmitted, snr_db, seeds.derive_seed(0, "probe", 2)).astype(
        complex
    )
    elapsed_seconds = time.perf_counter() - start_time
    # The call's first and last blocks lack their usual neighbours, so other repeats replace them.
    edge_count = -(-MAX_LAG_USES // length)
    received[:edge_count] = received[len(cycle) :][:edge_count]
    received[-edge_count:] = received[: -len(cycle)][-edge_count:]

    by_antenna = received.reshape(REPEAT_COUNT, len(cycle), -1, metered.spec.output_shape[-1])
    by_antenna = by_antenna.transpose(2, 1, 0, 3)  # [antennas, patterns, repeats, L']
    offsets = [_estimate_dc_offset(each) for each in by_antenna]
    responses = [
        estimate_response(cycle, each - offset)
        for each, offset in zip(by_antenna, offsets, strict=True)
    ]
    level_count = len(np.unique(received.real))
    trial = run_frame_trial(link, snr_db)
    return ProbeResult(
        length=length,
        received_length=metered.spec.sample_count,
        antennas=metered.spec.antenna_count,
        real_output=not received.imag.any(),
        levels=level_count if level_count <= min(256, patterns.size // 4) else None,
        dc_offset=max(offsets, key=abs),
        response=max(filter(None, responses), key=lambda each: each.snr_db, default=None),
        antenna_snr_db=[each.snr_db if each else None for each in responses],
        repeated_noise=bool(repetition or repeated_on_opening),
        blocks_sent=metered.blocks_sent,
        blocks_per_second=len(transmitted) / elapsed_seconds,
        frames=trial.shape,
        obstacle_to_frames=trial.rejection_reason,
        frame_uses_sent=trial.uses_sent,
    )


def _estimate_dc_offset(received: np.ndarray) -> complex:
    """The mean of blocks [..., L'], or 0 if it is not statistically significant."""
    mean, error = complex(received.mean()), compute_standard_error(received.mean(-1).ravel())
    return mean if abs(mean) >= Z_THRESHOLD * error else 0j


def suggest_block_shape(result: ProbeResult, bits: int) -> tuple[int, int]:
    """A heuristic (uses, pilots) that keeps a short block's `bits` a margin below capacity."""
    response = result.response
    if response is None:
        return 4 * bits, 0
    snr = sum(10 ** (each / 10) for each in result.antenna_snr_db if each is not None)
    distortion = 0 if response.distortion_db is None else 10 ** (response.distortion_db / 10)
    capacity = math.log2(1 + 1 / (1 / snr + distortion))
    if result.real_output or response.axis_deg is not None:
        capacity /= 2
    if distortion > 1 and result.frames:  # the linear part then underestimates the capacity
        capacity = max(capacity, result.frames.bits_per_use)
    has_fading = response.fading > 0.1
    uses = math.ceil(bits / ((0.3 if has_fading else 0.65) * capacity))
    return min(128, max(uses, response.memory + 1)), int(has_fading)
