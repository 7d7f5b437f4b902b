"""Chooses the blocks that the default trainer sends, and keeps them with the link's outputs."""

from collections.abc import Callable, Sequence

import numpy as np

from e2e_keras.core import seeds
from e2e_keras.core.replay_buffer import ReplayBuffer
from e2e_keras.core.units import Blocks, Messages, from_iq, to_iq
from e2e_keras.models.power import draw_random_blocks
from e2e_keras.training.ddpg import add_exploration
from e2e_keras.training.sender import BLOCKS_PER_SNR, TrainingSender

MIN_CALL_COUNT = 60  # for each batch that is large enough: a link may draw a fade once per call
MIN_CALL_SIZE = 2  # blocks

Encoder = Callable[[Messages], Blocks]


def split_into_calls(block_count: int) -> list[int]:
    """The sizes of the many short calls in which to send `block_count` blocks."""
    count = max(
        min(MIN_CALL_COUNT, block_count // MIN_CALL_SIZE), -(-block_count // BLOCKS_PER_SNR)
    )
    return [block_count // count + (index < block_count % count) for index in range(count)]


class BlockCollector:
    """Its random numbers depend only on the seed and the number of blocks sent so far."""

    def __init__(self, sender: TrainingSender) -> None:
        self.sender, self.settings = sender, sender.settings
        self.replay_buffer = ReplayBuffer(*np.zeros((4, 0), int))
        self.archived_count = 0  # leading blocks of `replay_buffer` whose labels are arbitrary
        self.preprocess_output: Callable[[Blocks], Blocks] = lambda received: received

    def send_random_blocks(self, block_count: int) -> ReplayBuffer:
        """Send Gaussian blocks. Their message labels are arbitrary."""
        blocks = draw_random_blocks(self.settings, block_count, self._create_rng("exploration"))
        return self._send_blocks(self._sample_messages(block_count), blocks)

    def send_messages(
        self,
        encode: Encoder,
        block_count: int,
        exploration: float = 0.0,
        snr_db: float | None = None,
        call_sizes: Sequence[int] = (),
    ) -> ReplayBuffer:
        """Send random messages through `encode`, with noise of deviation `exploration` per axis."""
        messages = self._sample_messages(block_count)
        blocks = encode(messages)
        if exploration:
            shape = (block_count, self.settings.symbol_count, 2)
            noise = self._create_rng("exploration").standard_normal(shape, np.float32)
            blocks = from_iq(add_exploration(to_iq(blocks), exploration * noise, self.settings))
        return self._send_blocks(messages, blocks, call_sizes, snr_db)

    def send_interleaved(self, encoders: Sequence[Encoder], block_count: int) -> list[ReplayBuffer]:
        """Send about `block_count` blocks in all, alternating between `encoders` in short calls.

        Each gets the same messages, so drift or slow fading affects all of them equally.
        """
        encoder_count = len(encoders)
        sizes = split_into_calls(block_count // encoder_count)
        cycles = np.repeat(np.arange(len(sizes)), sizes)
        slots = np.tile(np.arange(encoder_count), (len(sizes), 1))
        slots = self._create_rng("turns").permuted(slots, axis=1)
        order = np.argsort((cycles * encoder_count + slots[cycles].T).ravel(), kind="stable")
        messages = self._sample_messages(len(cycles))
        batch = self._send_blocks(
            np.concatenate([messages] * encoder_count)[order],
            np.concatenate([encode(messages) for encode in encoders])[order],
            np.repeat(sizes, encoder_count).tolist(),
        )
        return [batch[rows] for rows in np.split(order.argsort(), encoder_count)]

    def load_archived_blocks(self) -> bool:
        """Count and keep the blocks that another version sent. Returns whether there are any."""
        journal, link, calls = self.sender.journal, self.sender.metered_link, []
        for start, transmitted, received in journal.read_archive() if journal else ():
            link.blocks_sent = start  # the blocks of the noise check have no file
            calls.append((transmitted, link.record_output(received)))
        if not calls:
            return False
        transmitted, received = map(np.concatenate, zip(*calls, strict=True))
        sizes = [len(each) for each, _ in calls]
        if link.link.independent_blocks or max(sizes) > BLOCKS_PER_SNR:  # too long to hold out
            sizes = split_into_calls(len(transmitted))
        self._store_blocks(self._sample_messages(len(transmitted)), transmitted, received, sizes)
        self.archived_count = len(transmitted)
        return True

    def _create_rng(self, purpose: str) -> np.random.Generator:
        return seeds.create_generator(
            self.settings.seed, purpose, self.sender.metered_link.blocks_sent
        )

    def _sample_messages(self, block_count: int) -> Messages:
        """Each message equally often, in random order, since echoes may cross blocks."""
        rng, settings = self._create_rng("messages"), self.settings
        messages = np.resize(rng.permutation(settings.message_count), block_count * settings.frame)
        return rng.permutation(messages).astype(np.int32).reshape(-1, *settings.message_shape)

    def _send_blocks(
        self,
        messages: Messages,
        blocks: Blocks,
        call_sizes: Sequence[int] = (),
        snr_db: float | None = None,
    ) -> ReplayBuffer:
        call_sizes = call_sizes or split_into_calls(len(blocks))
        transmitted, received = self.sender.exchange_blocks(blocks, call_sizes, snr_db)
        return self._store_blocks(messages, transmitted, received, call_sizes)

    def _store_blocks(
        self, messages: Messages, transmitted: Blocks, received: Blocks, call_sizes: Sequence[int]
    ) -> ReplayBuffer:
        earlier = self.replay_buffer
        call_indices = np.repeat(np.arange(len(call_sizes)), call_sizes)
        call_indices += earlier.call_indices.max(initial=-1) + 1
        batch = ReplayBuffer(messages, transmitted, self.preprocess_output(received), call_indices)
        self.replay_buffer = earlier + batch if len(earlier) else batch
        return batch
