"""Golden vectors: the Keras models' outputs for fixed inputs. Exports must reproduce them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import softmax

from e2e_keras.channels.noise import draw_complex_noise
from e2e_keras.core import seeds
from e2e_keras.core.units import Floats, Messages, from_iq, to_iq
from e2e_keras.errors import UserError
from e2e_keras.transceivers.base import get_message_shape
from e2e_keras.transceivers.networks import KerasTransceiver

VECTOR_COUNT = 64
FRAME_MESSAGE_COUNT = (
    4096  # total messages in a frame model's vectors, which hold at least two frames
)
SENT_TOLERANCE, CONFIDENCE_TOLERANCE, LLR_TOLERANCE = 1e-5, 2e-3, 0.05
MAX_LLR = 50  # LLRs are compared after clipping to this magnitude
MIN_LOGIT_MARGIN = (
    0.05  # of the best logit over the next, so that rounding cannot change a decision
)
PERTURBATION = 2e-6  # relative to the samples' RMS; some tens of float32 rounding steps

Outputs = dict[str, NDArray]


class Tolerances(NamedTuple):
    sent: float
    confidence: float
    llr: float


class GoldenVectors(NamedTuple):
    """Inputs and expected outputs. For frames, per-message arrays have a frame axis after n."""

    messages: Messages  # [n]: the transmitter's input
    sent: Floats  # [n, L, 2]: the transmitter's output
    received: Floats  # [n, *output_shape, 2]: the receiver's input
    decisions: Messages  # [n]; -1 for a message in a frame whose decision rounding could change
    confidence: Floats  # [n]
    llr: Floats  # [n, bits]
    tolerances: Tolerances

    @classmethod
    def from_modem(cls, modem: KerasTransceiver) -> GoldenVectors:
        compute = _compute_block_vectors if modem.frame == 1 else _compute_frame_vectors
        return compute(modem, seeds.create_generator(0, "golden"))

    @property
    def arrays(self) -> Outputs:
        return {name: each for name, each in self._asdict().items() if name != "tolerances"}

    def check_export(self, run: Callable[[str, NDArray], Outputs]) -> Outputs:
        """Check an export, which `run(signature, input)` calls. Returns all of its outputs."""
        actual = run("encode", self.messages)
        actual |= run("decode", self.received) | run("decode_soft", self.received)
        check_close("codewords", actual["iq"], self.sent, self.tolerances.sent)
        check_close(
            "decisions", np.where(self.decisions < 0, -1, actual["messages"]), self.decisions
        )
        check_close(
            "confidences", actual["confidence"], self.confidence, self.tolerances.confidence
        )
        check_close("LLRs", _clip_llr(actual["llr"]), _clip_llr(self.llr), self.tolerances.llr)
        return actual


def check_close(
    quantity: str, exported: ArrayLike, expected: ArrayLike, tolerance: float = 0
) -> None:
    same_shape = np.shape(exported) == np.shape(expected)
    if not (same_shape and np.allclose(exported, expected, rtol=0, atol=tolerance)):
        raise UserError(
            f"the export's {quantity} differ from the Keras model's; nothing was written"
        )


def check_finite(*outputs: ArrayLike) -> None:
    if not all(np.isfinite(output).all() for output in outputs):
        raise UserError("the model gives values that are not finite, so nothing was exported")


def _clip_llr(llr: Floats) -> Floats:
    return llr.clip(-MAX_LLR, MAX_LLR)


def _simulate_blocks(
    modem: KerasTransceiver, block_count: int, rng: np.random.Generator
) -> tuple[Messages, Floats, Floats, Floats]:
    """Messages, transmitted blocks, received blocks and the receiver's scores.

    The received blocks range from noiseless to pure noise, at the level seen in training.
    """
    shape = (block_count, *get_message_shape(modem.frame))
    messages = rng.integers(2**modem.bits, size=shape, dtype=np.int32)
    messages.flat[:2] = 0, 2**modem.bits - 1
    sent = modem.transmitter(messages, training=False).numpy()
    signal = from_iq(sent)[:, np.arange(modem.received_length) % modem.length]
    noise = draw_complex_noise(rng, signal.shape)
    noise_fraction = rng.uniform(size=(block_count, 1)) ** 2
    mixed = signal * (1 - noise_fraction) ** 0.5 + noise * noise_fraction**0.5
    level = modem.input_level
    received = to_iq(level.mean + level.std * mixed).reshape(-1, *modem.output_shape, 2)
    halves = np.array_split(received, 2)  # to halve the peak memory
    scores = np.concatenate([modem.receiver(half, training=False) for half in halves])
    check_finite(sent, scores)
    return messages, sent, received, scores


def _compute_block_vectors(modem: KerasTransceiver, rng: np.random.Generator) -> GoldenVectors:
    """Selects the received blocks whose decisions are furthest from a tie."""
    messages, sent, received, logits = _simulate_blocks(modem, 4 * VECTOR_COUNT, rng)
    second, best = np.sort(logits, 1)[:, -2:].T
    indices = np.argsort(-np.minimum(best - second, MIN_LOGIT_MARGIN), stable=True)[:VECTOR_COUNT]
    logits = logits[indices]
    llr_tolerance = LLR_TOLERANCE + 1e-5 * float(np.abs(logits).max())  # rounding error is relative
    return GoldenVectors(
        messages[:VECTOR_COUNT],
        sent[:VECTOR_COUNT],
        received[indices],
        logits.argmax(1).astype(np.int32),
        softmax(logits, 1).max(1),
        modem.compute_soft_decisions(logits)["llr"].numpy(),
        Tolerances(SENT_TOLERANCE, CONFIDENCE_TOLERANCE, llr_tolerance),
    )


def _compute_frame_vectors(modem: KerasTransceiver, rng: np.random.Generator) -> GoldenVectors:
    frame_count = min(max(FRAME_MESSAGE_COUNT // modem.frame, 2), VECTOR_COUNT)
    messages, sent, received, llr = _simulate_blocks(modem, frame_count, rng)
    llr_tolerance = LLR_TOLERANCE + _measure_sensitivity(modem, received, rng)
    decoded = {name: each.numpy() for name, each in modem.compute_decisions(llr).items()}
    decisions = np.where(np.abs(llr).min(-1) > llr_tolerance, decoded["messages"], -1)
    # A frame's energy is a long sum, so its rounding error is larger. A bit's probability changes
    # by at most a quarter of the change in its LLR.
    tolerances = Tolerances(10 * SENT_TOLERANCE, modem.bits * llr_tolerance / 4, llr_tolerance)
    return GoldenVectors(
        messages, sent, received, decisions, decoded["confidence"], llr, tolerances
    )


def _measure_sensitivity(
    modem: KerasTransceiver, received: Floats, rng: np.random.Generator
) -> float:
    """The largest change in an LLR that rounding can cause. It is large at very high SNR."""
    blocks = from_iq(received)
    perturbation = (
        PERTURBATION * modem.input_level.rms * np.exp(2j * np.pi * rng.uniform(size=blocks.shape))
    )
    unperturbed, *perturbed = (
        _clip_llr(modem.llr(blocks + factor * perturbation)) for factor in (0, 1, 1j)
    )
    return float(np.abs(np.array(perturbed) - unperturbed).max())
