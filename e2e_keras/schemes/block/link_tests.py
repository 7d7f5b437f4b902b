"""The tests on the real link that every short-block trainer runs, before and after training."""

from pathlib import Path

import numpy as np

from e2e_keras.channels.link import Link
from e2e_keras.channels.metered import MeteredLink
from e2e_keras.channels.repeated_noise import check_block_noise, choose_check_size
from e2e_keras.core import seeds
from e2e_keras.core.error_log import ErrorLog, plan_test_calls
from e2e_keras.models.pair import ModemNetworks
from e2e_keras.models.power import draw_random_blocks
from e2e_keras.schemes.block.modems.learned import LearnedBlockTransceiver
from e2e_keras.schemes.block.surrogate.projection import check_output_size
from e2e_keras.settings import Settings
from e2e_keras.training.sender import TrainingSender

MAX_TEST_BLOCK_COUNT = 16_384  # a BLER of 0.01 is then known to ±15%
MIN_TEST_BLOCK_COUNT = 16


def build_sender(
    link: Link, settings: Settings, budget: int, journal_directory: Path | None = None
) -> TrainingSender:
    """A sender that refuses an output too long to train on."""
    return TrainingSender(
        MeteredLink(link, budget=budget),
        settings,
        journal_directory,
        lambda spec: check_output_size(spec.sample_count),
    )


def check_noise(sender: TrainingSender) -> None:
    """Raise `LinkError` if the link repeats its noise."""
    link, settings = sender.metered_link, sender.settings
    if not link.link.independent_blocks:
        check_block_noise(
            lambda blocks: sender.send_noise_check(blocks).reshape(len(blocks), -1),
            draw_random_blocks(settings, 1, seeds.create_generator(settings.seed, "check"))[0],
            choose_check_size(int(link.budget) // 64),
        )


def get_test_block_count(budget: int) -> int:
    """The part of `budget` that is reserved for the final test."""
    return min(budget // 4, MAX_TEST_BLOCK_COUNT)


def compute_total_budget(training_budget: int) -> int:
    """The budget that leaves `training_budget` after the final test's share."""
    return training_budget + min(training_budget // 3, MAX_TEST_BLOCK_COUNT)


def run_final_test(networks: ModemNetworks, sender: TrainingSender) -> ErrorLog | None:
    """Send the reserved blocks, at the middle of the training SNRs. None if too few remain."""
    settings, budget = sender.settings, int(sender.metered_link.budget)
    count = min(get_test_block_count(budget), budget - sender.metered_link.blocks_sent)
    if count < MIN_TEST_BLOCK_COUNT:
        return None
    modem, sizes = LearnedBlockTransceiver(*networks, settings.bits), plan_test_calls(count)
    messages = seeds.create_generator(settings.seed, "final test").integers(
        settings.message_count, size=count
    )
    _, received = sender.exchange_blocks(modem.encode(messages), sizes, settings.middle_snr_db)
    decided, confidence = modem.decide(received)
    return ErrorLog((decided ^ messages).astype(np.uint16), confidence, np.array(sizes))
