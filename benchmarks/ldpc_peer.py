"""Time Sionna's 5G LDPC decoder under XLA. It runs in the peers' environment, without our code.

Usage: python ldpc_peer.py JOB.npz REPEATS. JOB holds `data` [C, k], our `codewords` [C, n] and
`llr` [C, n]. Prints one JSON object.
"""

import json
import sys
import time

import numpy as np
import tensorflow as tf
from sionna.phy.fec.ldpc import LDPC5GDecoder, LDPC5GEncoder

BATCH_SIZES = (16, 32, 64, 128, 256, 512, 1024)
ITERATION_COUNT = 20


def measure_decoder(decode, logits: np.ndarray, batch_size: int) -> tuple[float, np.ndarray]:
    """(seconds, bits [C, k]), excluding compilation."""
    batches = [tf.constant(batch) for batch in logits.reshape(-1, batch_size, logits.shape[1])]
    decode(batches[0])
    start = time.perf_counter()
    bits = [decode(batch).numpy() for batch in batches]
    return time.perf_counter() - start, np.concatenate(bits)


def main(data: np.ndarray, codewords: np.ndarray, llr: np.ndarray, repeat_count: int) -> None:
    encoder = LDPC5GEncoder(data.shape[1], codewords.shape[1])
    subset = slice(max(BATCH_SIZES))
    if not np.array_equal(encoder(data[subset].astype(np.float32)), codewords[subset]):
        sys.exit("Sionna's encoder gives different codewords")
    decode = tf.function(LDPC5GDecoder(encoder, num_iter=ITERATION_COUNT), jit_compile=True)
    logits = -llr  # Sionna takes log P(1)/P(0)
    batch_size = min(
        BATCH_SIZES, key=lambda batch_size: measure_decoder(decode, logits[subset], batch_size)[0]
    )
    runs = [measure_decoder(decode, logits, batch_size) for _ in range(repeat_count)]
    seconds, bits = min(runs, key=lambda run: run[0])
    error_count = int((bits != data).any(1).sum())
    print(json.dumps({"seconds": seconds, "errors": error_count, "batch": batch_size}))


if __name__ == "__main__":
    main(**np.load(sys.argv[1]), repeat_count=int(sys.argv[2]))
