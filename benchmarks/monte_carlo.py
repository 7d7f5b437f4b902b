"""Monte Carlo speed beside Sionna's `sim_ber`, and importance sampling beside plain counting."""

import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.commands import ensure_peer_python
from benchmarks.table import Comparison, format_comparisons
from e2e_keras import evaluation, experiment
from e2e_keras.channels.fading import awgn, rayleigh
from e2e_keras.codes import list_candidates
from e2e_keras.evaluation.comparison import evaluate_modem
from e2e_keras.evaluation.evaluator import EvaluationJob
from e2e_keras.evaluation.options import EvaluationOptions
from e2e_keras.models.codebook import compute_codebook, draw_random_symbols
from e2e_keras.models.pair import find_layer
from e2e_keras.schemes import get_scheme
from e2e_keras.schemes.block.modems.classical import build_exact_modem
from e2e_keras.schemes.block.modems.learned import LearnedBlockTransceiver
from e2e_keras.schemes.block.networks.detectors import Subspace
from e2e_keras.schemes.block.networks.receiver import Scaling, build_matched_receiver
from e2e_keras.schemes.block.networks.transmitter import build_transmitter
from e2e_keras.settings import Settings
from e2e_keras.transceivers.base import Transceiver

SNR_DB = 10.0
LOW_BLER_SNR_DB = 7.25  # Nordstrom-Robinson's BLER on AWGN is close to 1e-6 here
REPEAT_COUNT = 3


def measure_timed_point(*arguments, **options) -> tuple[float, evaluation.Point]:
    start = time.perf_counter()
    point = evaluation.measure(*arguments, **options)
    return time.perf_counter() - start, point


def evaluate_timed_point(modem: Transceiver, block_count: int) -> tuple[float, evaluation.Point]:
    start = time.perf_counter()
    settings, link = Settings(), rayleigh()
    options = EvaluationOptions(SNR_DB, blocks=block_count, baselines=False)
    train_receiver = experiment.build_receiver_trainer(settings, link)
    job = EvaluationJob(get_scheme(settings).evaluator, link, settings, options, train_receiver)
    result = evaluate_modem(modem, job)
    return time.perf_counter() - start, result.point


def compare_with_sionna(
    receiver_name: str, modem: Transceiver, arrays: dict, seconds: float
) -> Comparison:
    """Both sides compute the terms in `arrays`, and report their fastest warm run."""
    with tempfile.TemporaryDirectory() as directory:
        np.savez(Path(directory, "pair.npz"), **arrays)
        script = Path(__file__).with_name("sionna_peer.py")
        command = [
            ensure_peer_python(),
            script,
            "pair.npz",
            str(SNR_DB),
            str(seconds),
            str(REPEAT_COUNT),
        ]
        output = subprocess.run(command, cwd=directory, check=True, capture_output=True).stdout
    peer = json.loads(output.splitlines()[-1])
    block_count = int(4e6 * seconds)
    elapsed, point = min(
        (evaluate_timed_point(modem, block_count) for _ in range(REPEAT_COUNT)),
        key=lambda run: run[0],
    )
    if abs(point.bler / peer["bler"] - 1) > 0.05:
        raise RuntimeError(f"our BLER {point} differs from Sionna's {peer['bler']}")
    baseline_name = (
        f"Sionna `sim_ber`, {'XLA' if peer['xla'] else 'graph'} mode, batch {peer['batch']:,}"
    )
    workload = f"`evaluate` on Rayleigh fading, {receiver_name}"
    return Comparison(
        workload, baseline_name, block_count / elapsed, peer["rate"], "blocks/s", 3, True
    )


def compare_receivers(seconds: float) -> list[Comparison]:
    """The ML receiver, which is the largest |xᴴy|², and a Keras one with a linear term as well."""
    settings, link = Settings(), rayleigh()
    transmitter = build_transmitter(settings, draw_random_symbols(settings, "benchmark"))
    codebook = compute_codebook(transmitter, settings.bits)
    receiver = build_matched_receiver(link.compute_gaussians(codebook, SNR_DB), Scaling())
    folded = find_layer(receiver, Subspace).fold_weights()
    exact = {"codebook": codebook, "projection": folded.projection}
    full = exact | {"linear": folded.linear, "bias": folded.bias}
    learned = LearnedBlockTransceiver(transmitter, receiver, settings.bits)
    return [
        compare_with_sionna(
            "ML receiver", build_exact_modem(codebook, link, SNR_DB), exact, seconds
        ),
        compare_with_sionna("Keras subspace receiver", learned, full, seconds),
    ]


def compare_sampling_methods(snr_db: float) -> Comparison:
    modem = build_exact_modem(list_candidates(8, 8)[0].symbols, awgn(), snr_db)
    options = {"max_blocks": 10**10, "precision": 0.1}
    weighted_seconds, weighted = measure_timed_point(
        modem, awgn(), snr_db, importance=True, **options
    )
    plain_seconds, plain = measure_timed_point(modem, awgn(), snr_db, **options)
    if weighted.high < plain.low or plain.high < weighted.low:
        raise RuntimeError(f"the weighted BLER {weighted} differs from the plain BLER {plain}")
    workload = f"Time to measure a BLER of {weighted.bler:.1e} to ±10% by importance sampling"
    return Comparison(
        workload,
        f"our plain Monte Carlo, which gave {plain.bler:.1e}",
        weighted_seconds,
        plain_seconds,
        "s",
        20,
        False,
    )


def build_tables() -> dict[str, str]:
    rows = [*compare_receivers(seconds=1.5), compare_sampling_methods(LOW_BLER_SNR_DB)]
    return {"monte_carlo": format_comparisons(rows)}


if __name__ == "__main__":
    print(*build_tables().values(), sep="\n\n")
