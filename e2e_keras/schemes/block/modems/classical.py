"""A fixed codebook with a receiver that is derived from a built-in link's statistics."""

import functools
import operator
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from e2e_keras.channels.fading import Fading
from e2e_keras.core.regression import stack_delayed_blocks
from e2e_keras.core.units import Blocks, Floats, Messages, compute_noise_variance
from e2e_keras.models.pair import find_layer
from e2e_keras.runtime.tiles import count_tile_rows, look_up_rows, map_tiles
from e2e_keras.schemes.block.networks.detectors import Subspace
from e2e_keras.schemes.block.networks.receiver import Scaling, build_matched_receiver
from e2e_keras.transceivers import graphs
from e2e_keras.transceivers.base import Decisions, SoftDecisions, Transceiver
from e2e_keras.transceivers.validation import validate_blocks, validate_messages

NEGLIGIBLE_LOGIT = 1e-4


class ClassicalTransceiver(Transceiver):
    """`codebook` is complex64 [M, L], pilots included; `logits` maps [batch, L] to [batch, M]."""

    codebook: Blocks

    def __init__(self, codebook: Blocks, logits: Callable[[Blocks], Floats]) -> None:
        self.codebook, self.logits = codebook, logits
        self.bits = len(codebook).bit_length() - 1
        self.length = self.received_length = codebook.shape[1]

    def encode(self, messages: ArrayLike) -> Blocks:
        return look_up_rows(self.codebook, validate_messages(messages, self.bits))

    def decode(self, received: ArrayLike) -> Messages:
        blocks, rows = validate_blocks(received, self.length), count_tile_rows(2**self.bits)
        return map_tiles(lambda tile: [self.logits(tile).argmax(1)], blocks, rows)[0].astype(
            np.int32
        )

    def decide(self, received: ArrayLike) -> Decisions:
        return Decisions(**self._apply_head(graphs.compute_decisions, received))

    def decode_soft(self, received: ArrayLike) -> SoftDecisions:
        return SoftDecisions(**self._apply_head(graphs.compute_soft_decisions, received))

    def llr(self, received: ArrayLike) -> Floats:
        return self.decode_soft(received).llr

    def _apply_head(self, head: Callable, received: ArrayLike) -> dict:
        outputs = head(self.logits(validate_blocks(received, self.length)))
        return {name: value.numpy() for name, value in outputs.items()}


class ExactLogits:
    """The maximum-likelihood receiver: it knows the link's statistics, but not the fade."""

    def __init__(self, codebook: Blocks, link: Fading, snr_db: float) -> None:
        receiver = build_matched_receiver(link.compute_gaussians(codebook, snr_db), Scaling())
        folded = find_layer(receiver, Subspace).fold_weights()
        # The Keras model's terms, less those that this link makes equal for every message.
        self.projections = folded.projection.numpy()
        self.linear = folded.linear.numpy() if link.k or not len(self.projections) else None
        self.quadratic = None if folded.quadratic is None else folded.quadratic.numpy()
        self.bias = folded.bias.numpy() if np.ptp(folded.bias) > NEGLIGIBLE_LOGIT else None

    def __call__(self, received: Blocks) -> Floats:
        y = received.view(np.float32)
        terms = [np.square(term, out=term) for term in y @ self.projections]
        terms += [] if self.linear is None else [y @ self.linear]
        terms += [] if self.quadratic is None else [np.square(y) @ self.quadratic]
        terms += [] if self.bias is None else [self.bias]
        return functools.reduce(operator.iadd, terms)


class TextbookLogits:
    """An MMSE estimate of the taps from the pilots, then soft decoding as if it were exact."""

    def __init__(self, codebook: Blocks, pilots: int, link: Fading, snr_db: float) -> None:
        self.pilots, self.noise = pilots, compute_noise_variance(snr_db)
        paths = stack_delayed_blocks(codebook, range(link.taps))  # [M, taps, L]
        design = paths[0, :, :pilots].real.astype(np.float64)
        precision = design @ design.T + self.noise / link.tap_variance * np.eye(link.taps)
        estimator = np.linalg.solve(precision, design).T  # [pilots, taps]
        self.estimator = estimator.astype(np.float32)
        self.prior = (link.mean_gains - link.mean_gains @ design @ estimator).astype(np.float32)
        overlaps = (paths @ paths.conj().mT).reshape(len(codebook), -1)
        table = np.concatenate([2 * codebook, -overlaps], 1) / self.noise
        self.table = np.ascontiguousarray(table.astype(np.complex64).view(np.float32).T)

    def __call__(self, received: Blocks) -> Floats:
        """−|y − ĥ∗x|² for each codeword x, less the term that they share."""
        gains = self.prior + received[:, : self.pilots] @ self.estimator
        advanced = stack_delayed_blocks(received, range(0, -gains.shape[1], -1))
        matched = (gains.conj()[..., None] * advanced).sum(1)
        products = (gains.conj()[:, :, None] * gains[:, None]).reshape(len(gains), -1)
        return np.concatenate([matched, products], 1).view(np.float32) @ self.table


def build_exact_modem(codebook: Blocks, link: Fading, snr_db: float) -> ClassicalTransceiver:
    return ClassicalTransceiver(codebook, ExactLogits(codebook, link, snr_db))


def build_textbook_modem(
    codebook: Blocks, pilots: int, link: Fading, snr_db: float
) -> ClassicalTransceiver:
    """For a link with one fade per block, and at least one pilot."""
    return ClassicalTransceiver(codebook, TextbookLogits(codebook, pilots, link, snr_db))
