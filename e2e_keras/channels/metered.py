"""The access to a link that trainers, the evaluation and `probe` share. It counts every block."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from e2e_keras.channels.link import Link
from e2e_keras.core.seeds import Seed
from e2e_keras.core.units import Blocks
from e2e_keras.errors import LinkError, UserError


@dataclass(frozen=True)
class LinkSpec:
    """What a link returns for one block."""

    output_shape: tuple[int, ...]  # (L',), or (K, L') for K antennas

    @property
    def sample_count(self) -> int:
        """The samples of all antennas together."""
        return math.prod(self.output_shape)

    @property
    def antenna_count(self) -> int | None:
        """K, or None if the output has no antenna axis."""
        return self.output_shape[0] if len(self.output_shape) > 1 else None

    def __str__(self) -> str:
        return " × ".join(map(str, self.output_shape))


class MeteredLink:
    """Sends at most `budget` blocks of one length through `link`, and checks the output's shape.

    Without a `spec`, the first output fixes it. `on_sent` receives each call's block count.
    """

    def __init__(
        self,
        link: Link,
        spec: LinkSpec | None = None,
        budget: float = math.inf,
        on_sent: Callable[[int], None] | None = None,
    ) -> None:
        self.link, self.budget, self.on_sent = link, budget, on_sent
        self.blocks_sent = 0
        self._spec = spec

    @property
    def spec(self) -> LinkSpec:
        assert self._spec, "no block has been sent"
        return self._spec

    def send_blocks(self, blocks: Blocks, snr_db: float, seed: Seed) -> Blocks:
        """One call, from complex64 [batch, L] to [batch, samples], antenna by antenna."""
        self.check_budget(len(blocks))
        return self.record_output(self.link.transmit_checked(blocks, snr_db, seed))

    def record_output(self, received: Blocks) -> Blocks:
        """Count and flatten an output [batch, *output_shape], such as one that was stored."""
        self.check_spec(LinkSpec(received.shape[1:]))
        self.count_blocks(len(received))
        return received.reshape(len(received), -1)

    def count_blocks(self, block_count: int) -> None:
        """Count blocks that bypass `send_blocks`, as in a compiled loop or on another worker."""
        self.blocks_sent += block_count
        if self.on_sent:
            self.on_sent(block_count)

    def check_spec(self, spec: LinkSpec) -> None:
        """Raise `LinkError` if `spec` differs from that of earlier outputs."""
        if self._spec not in (None, spec):
            raise LinkError(f"the link returned {spec} samples per block; expected {self._spec}")
        self._spec = spec

    def check_budget(self, block_count: int) -> None:
        if self.blocks_sent + block_count > self.budget:
            raise UserError(f"a budget of {self.budget:,} blocks is too small for this trainer")
