"""Splits a trainer's blocks into calls of the link, each with its SNR, seed and journal file."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from e2e_keras.channels.metered import LinkSpec, MeteredLink
from e2e_keras.core import seeds
from e2e_keras.core.units import Blocks
from e2e_keras.errors import LinkError
from e2e_keras.settings import Settings
from e2e_keras.training.journal import Journal, LinkCall

BLOCKS_PER_CALL = 4096
BLOCKS_PER_SNR = 128  # when training over a range, each call draws one SNR


class TrainingSender:
    """A call's seed and SNR depend only on the number of blocks sent before it.

    With a `journal_directory`, every call is stored there, and a resumed run reads it back instead
    of sending it again. `validate_spec` raises `UserError` for an output that cannot be trained on.
    """

    def __init__(
        self,
        metered_link: MeteredLink,
        settings: Settings,
        journal_directory: Path | None = None,
        validate_spec: Callable[[LinkSpec], object] = lambda spec: None,
    ) -> None:
        self.metered_link, self.settings, self.validate_spec = metered_link, settings, validate_spec
        self.journal = journal_directory and Journal(journal_directory)
        self._has_varying_output = False

    def exchange_blocks(
        self, blocks: Blocks, call_sizes: Sequence[int] = (), snr_db: float | None = None
    ) -> tuple[Blocks, Blocks]:
        """(transmitted [batch, L], received [batch, samples]); on a resume, both from the journal.

        Without `snr_db`, each call draws a training SNR.
        """
        self.metered_link.check_budget(len(blocks))
        link, (low, high) = self.metered_link.link, self.settings.snr_range
        draws_snr = snr_db is None and low < high and link.takes_snr
        if not call_sizes or (link.independent_blocks and not draws_snr):  # sizes do not matter
            size = BLOCKS_PER_SNR if draws_snr else BLOCKS_PER_CALL
            call_sizes = [size] * -(-len(blocks) // size)
        start, parts = self.metered_link.blocks_sent, np.split(blocks, np.cumsum(call_sizes)[:-1])
        calls = [self._exchange_call(part, snr_db) for part in parts]
        transmitted, received = map(np.concatenate, zip(*calls, strict=True))
        if (
            not self._has_varying_output
            and (transmitted != transmitted[0]).any()
            and (received == received[0]).all()
        ):
            if self.journal:  # or a resumed run would replay them after the link is repaired
                self.journal.delete_calls(start, self.metered_link.blocks_sent)
            raise LinkError("the link returned the same output for every block, whatever was sent")
        self._has_varying_output = True
        return transmitted, received

    def send_noise_check(self, blocks: Blocks) -> Blocks:
        """One call at the lowest SNR, counted but not journalled: [batch, *output_shape]."""
        return self._send_call(blocks, self.settings.snr_range[0]).received

    def _exchange_call(self, blocks: Blocks, snr_db: float | None) -> tuple[Blocks, Blocks]:
        start = self.metered_link.blocks_sent
        if call := self.journal and self.journal.read_call(start, start + len(blocks)):
            return call.sent, self.metered_link.record_output(call.received)
        if snr_db is None:
            rng = seeds.create_generator(self.settings.seed, "snr", start)
            snr_db = rng.uniform(*self.settings.snr_range)
        call = self._send_call(blocks, snr_db)
        if self.journal:
            self.journal.write_call(start, call)
        return blocks, call.received.reshape(len(blocks), -1)

    def _send_call(self, blocks: Blocks, snr_db: float) -> LinkCall:
        link = self.metered_link
        seed = seeds.derive_seed(self.settings.seed, "link", link.blocks_sent)
        received = link.send_blocks(blocks, snr_db, seed)
        self.validate_spec(link.spec)
        return LinkCall(blocks, snr_db, seed, received.reshape(-1, *link.spec.output_shape))
