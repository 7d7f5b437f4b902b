"""Capture the pulse-shaped signal of a learned modem, and that of QAM with the same waveform."""

from typing import cast

from e2e_keras.channels.metered import MeteredLink
from e2e_keras.channels.waveform_link import WaveformLink
from e2e_keras.codes import labelled
from e2e_keras.core import seeds
from e2e_keras.evaluation.evaluator import EvaluationJob
from e2e_keras.evaluation.results import Emission
from e2e_keras.settings import Settings
from e2e_keras.transceivers.base import Transceiver
from e2e_keras.waveform.burst import RAMP_SYMBOLS, count_burst_blocks


def count_emission_blocks(settings: Settings) -> int:
    """One burst of the learned modem and one of QAM, if the run has a waveform."""
    return 2 * count_burst_blocks(settings.length) if settings.is_pulse_shaped else 0


def measure_emission(modem: Transceiver, link: MeteredLink, job: EvaluationJob) -> Emission:
    waveform_link, settings = cast(WaveformLink, job.link), job.settings
    shape = (count_burst_blocks(settings.length), *settings.message_shape)
    rng = seeds.create_generator(settings.seed, "emission")
    messages = rng.integers(settings.message_count, size=shape, dtype="i")
    qam = labelled.build_gray_qam(settings.bits, settings.uses)
    blocks_by_name = {
        "learned": modem.encode(messages),
        qam.name: job.evaluator.encode_messages(qam, messages, settings),
    }
    emission, ramp = (
        Emission(settings.samples_per_symbol, {}, {}),
        RAMP_SYMBOLS * settings.samples_per_symbol,
    )
    for name, blocks in blocks_by_name.items():
        link.send_blocks(
            blocks, settings.middle_snr_db, seeds.derive_seed(settings.seed, "emission")
        )
        emission.transmitted[name] = waveform_link.waveform.modulate_burst(blocks)[ramp:-ramp]
        emission.received[name] = waveform_link.received_samples
    return emission
