"""Time Sionna on its Autoencoder tutorial's job, in the peers' environment and without our code.

Usage: python tutorial_peer.py. Prints one JSON object. The sizes and the schedule are the
tutorial's. Weights do not change the time, so none is trained beyond the timed steps.
"""

import itertools
import json
import time

import tensorflow as tf
from sionna.phy.channel import AWGN
from sionna.phy.fec.ldpc import LDPC5GDecoder, LDPC5GEncoder
from sionna.phy.mapping import BinarySource, Constellation, Mapper
from sionna.phy.utils import sim_ber

BITS, K, N, EBNO_DB = 6, 750, 1500, 6.0
NOISE_VARIANCE = 10 ** (-EBNO_DB / 10) * N / (K * BITS)
TRAINING_BATCH_SIZE, EXPLORATION_VARIANCE = 128, 0.01  # the batch size is in codewords
RECEIVER_STEPS, TRANSMITTER_STEPS = 7000 * 10 + 3000, 7000
BATCH_SIZES = (32, 128, 512)

source, awgn = BinarySource(), AWGN()
points = tf.Variable(Constellation("qam", BITS).points.numpy().view("f4").reshape(-1, 2))
hidden = [tf.keras.layers.Dense(128, "relu") for _ in range(2)]
demapper = tf.keras.Sequential([tf.keras.Input((None, 3)), *hidden, tf.keras.layers.Dense(BITS)])


def map_symbols(bits: tf.Tensor) -> tf.Tensor:
    table = tf.complex(points[:, 0], points[:, 1])
    constellation = Constellation("custom", BITS, points=table, normalize=True, center=True)
    return Mapper(constellation=constellation)(bits)


def simulate_logits(x: tf.Tensor) -> tf.Tensor:
    y = awgn(x, NOISE_VARIANCE)
    log_variance = tf.fill(tf.shape(y), tf.math.log(NOISE_VARIANCE))
    return tf.reshape(
        demapper(tf.stack([tf.math.real(y), tf.math.imag(y), log_variance], 2)), [-1, N]
    )


def measure_call_seconds(step, call_count: int) -> float:
    """The mean time of one call, excluding compilation."""
    step()
    start = time.perf_counter()
    for _ in range(call_count):
        step()
    return (time.perf_counter() - start) / call_count


def estimate_training_seconds(xla: bool) -> float:
    """The whole recipe's time, from a few steps of each kind."""

    def build_step(weights: list, explores: bool):
        optimizer = tf.keras.optimizers.Adam()
        optimizer.build(weights)

        def run_step() -> None:
            bits = source([TRAINING_BATCH_SIZE, N])
            with tf.GradientTape() as tape:
                x = map_symbols(bits)
                explored = tf.stop_gradient(awgn(x, EXPLORATION_VARIANCE) if explores else x)
                loss = tf.nn.sigmoid_cross_entropy_with_logits(bits, simulate_logits(explored))
                if explores:  # REINFORCE, with a reward for each symbol
                    symbol_loss = tf.reduce_mean(
                        tf.reshape(loss, [TRAINING_BATCH_SIZE, -1, BITS]), 2
                    )
                    perturbation = explored - x
                    squared = tf.math.real(perturbation) ** 2 + tf.math.imag(perturbation) ** 2
                    loss = -tf.stop_gradient(symbol_loss) * squared / EXPLORATION_VARIANCE
                loss = tf.reduce_mean(loss)
            optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

        return tf.function(run_step, jit_compile=xla)

    receiver = measure_call_seconds(build_step(demapper.trainable_weights, False), 100)
    return RECEIVER_STEPS * receiver + TRANSMITTER_STEPS * measure_call_seconds(
        build_step([points], True), 20
    )


def measure_codeword_rate(xla: bool, batch: int) -> float:
    encoder = LDPC5GEncoder(K, N, BITS)
    decoder = LDPC5GDecoder(encoder)

    @tf.function(jit_compile=xla)
    def simulate_batch(batch_size, ebno_db):
        data = source([batch_size, K])
        return data, decoder(simulate_logits(map_symbols(encoder(data))))

    def run_simulation() -> None:
        sim_ber(simulate_batch, [EBNO_DB], batch, 512 // batch, early_stop=False, verbose=False)

    return 512 / measure_call_seconds(run_simulation, 2)


if __name__ == "__main__":
    modes = (False, True)
    rate = max(
        (measure_codeword_rate(*options), *options)
        for options in itertools.product(modes, BATCH_SIZES)
    )
    print(
        json.dumps(
            {"sim_ber": rate, "training": min((estimate_training_seconds(x), x) for x in modes)}
        )
    )
