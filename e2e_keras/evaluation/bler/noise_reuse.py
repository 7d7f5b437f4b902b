"""Stop a measurement whose noise repeats, since its interval would count each draw many times."""

import numpy as np

from e2e_keras.channels import repeated_noise
from e2e_keras.channels.metered import MeteredLink
from e2e_keras.core import seeds
from e2e_keras.core.units import Blocks, Messages
from e2e_keras.evaluation.metric import BatchObserver
from e2e_keras.evaluation.monte_carlo import check_sample_count
from e2e_keras.transceivers.base import Transceiver

MIN_MONITORED_SAMPLES, MAX_MONITORED_SAMPLES = 2**12, 2**19


class NoisePoolMonitor:
    """Detects a looped noise buffer that is too long for `check_noise` to find."""

    def __init__(self) -> None:
        self.batches: list[Blocks] = []
        self.sample_count, self.next_check = 0, MIN_MONITORED_SAMPLES

    def check_batch(self, messages: Messages, transmitted: Blocks, received: Blocks) -> None:
        if self.next_check > MAX_MONITORED_SAMPLES:
            return
        self.batches.append(received.copy())
        self.sample_count += received.size
        if self.sample_count >= self.next_check:
            self.next_check *= 2
            if repeated_noise.has_recurring_values(np.concatenate(self.batches)):
                raise repeated_noise.make_repeated_noise_error(repeated_noise.POOLED_NOISE_ADVICE)


def check_noise(
    modem: Transceiver, link: MeteredLink, snr_db: float, block_count: int, seed: int
) -> tuple[BatchObserver, ...]:
    """Returns a monitor if the output is unquantised, so that samples never recur by chance."""
    if not block_count:
        return ()
    outputs: list[Blocks] = []
    call_indices = iter(range(block_count))

    def send_batch(blocks: Blocks) -> Blocks:
        call_seed = seeds.derive_seed(seed, "noise check", next(call_indices))
        outputs.append(link.send_blocks(blocks, snr_db, call_seed))
        check_sample_count(modem, outputs[-1].shape[1])
        return outputs[-1]

    # Message 0 of an on-off code has no energy, so use the strongest of several codewords.
    codewords = modem.encode(np.linspace(0, 2**modem.bits - 1, 8).astype(np.int32))
    strongest = codewords[np.linalg.norm(codewords, axis=1).argmax()]
    repeated_noise.check_block_noise(send_batch, strongest, block_count)
    return (NoisePoolMonitor().check_batch,) if repeated_noise.is_unquantised(outputs) else ()
