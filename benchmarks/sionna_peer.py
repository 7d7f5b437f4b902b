"""Time Sionna's `sim_ber` on a Rayleigh link. It runs in the peers' environment, without our code.

Usage: python sionna_peer.py PAIR.npz SNR_DB SECONDS REPEATS. PAIR holds the arguments of
`build_simulation`. Prints one JSON object.
"""

import itertools
import json
import sys
import time

import numpy as np
import tensorflow as tf
from sionna.phy import config
from sionna.phy.channel import AWGN, GenerateFlatFadingChannel
from sionna.phy.utils import sim_ber

BATCH_SIZES = (2**13, 2**15, 2**17, 2**19)


def build_simulation(codebook: np.ndarray, projection: np.ndarray, linear=None, bias=None):
    """Messages to decisions. Real matrix products are faster here than complex ones."""
    bits = len(codebook).bit_length() - 1
    labels = (np.arange(len(codebook))[:, None] >> np.arange(bits) & 1).astype(np.float32)
    fading, noise = GenerateFlatFadingChannel(1, 1), AWGN()

    def simulate_batch(batch_size, ebno_db):
        messages = config.tf_rng.uniform([batch_size], 0, len(codebook), tf.int32)
        y = noise(fading(batch_size)[:, 0] * tf.gather(codebook, messages), 10 ** (-ebno_db / 10))
        y = tf.reshape(tf.stack([tf.math.real(y), tf.math.imag(y)], 2), [-1, projection.shape[1]])
        logits = tf.square(y @ projection[0]) + tf.square(y @ projection[1])
        if linear is not None:
            logits += y @ linear + bias
        return tf.gather(labels, messages), tf.gather(labels, tf.argmax(logits, 1, tf.int32))

    return simulate_batch


def measure_throughput(
    simulate_batch, snr_db: float, batch_size: int, seconds: float
) -> tuple[float, float]:
    """(blocks per second, BLER), excluding compilation."""

    def run_iterations(iteration_count: int) -> tuple[float, float]:
        start = time.perf_counter()
        _, bler = sim_ber(
            simulate_batch, [snr_db], batch_size, iteration_count, early_stop=False, verbose=False
        )
        return iteration_count * batch_size / (time.perf_counter() - start), float(bler[0])

    run_iterations(1)
    return run_iterations(max(round(run_iterations(2)[0] * seconds / batch_size), 2))


def main(arrays: dict, snr_db: float, seconds: float, repeat_count: int) -> None:
    trials = []
    for xla, batch_size in itertools.product((False, True), BATCH_SIZES):
        simulate_batch = tf.function(build_simulation(**arrays), jit_compile=xla)
        trials.append(
            (
                measure_throughput(simulate_batch, snr_db, batch_size, seconds / 8)[0],
                xla,
                batch_size,
                simulate_batch,
            )
        )
    _, xla, batch_size, simulate_batch = max(trials, key=lambda trial: trial[0])
    rate, bler = max(
        measure_throughput(simulate_batch, snr_db, batch_size, seconds) for _ in range(repeat_count)
    )
    print(json.dumps({"rate": rate, "bler": bler, "xla": xla, "batch": batch_size}))


if __name__ == "__main__":
    main(dict(np.load(sys.argv[1])), float(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4]))
