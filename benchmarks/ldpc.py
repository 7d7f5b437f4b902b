"""LDPC decoding beside Sionna's 20 flooding iterations, on the same LLRs."""

import json
import subprocess
import tempfile
import timeit
from pathlib import Path

import numpy as np

from benchmarks.commands import ensure_peer_python
from benchmarks.table import Comparison, format_comparisons
from e2e_keras.codes.ldpc import LDPC

K, N, EBNO_DB = 1000, 2000, 1.5


def decode_with_sionna(data, codewords, llr, repeat_count: int = 1) -> dict:
    """Sionna's `errors`, `seconds` and `batch`, for a multiple of 1,024 codewords."""
    with tempfile.TemporaryDirectory() as directory:
        np.savez(Path(directory, "job.npz"), data=data, codewords=codewords, llr=llr)
        script = Path(__file__).with_name("ldpc_peer.py")
        command = [ensure_peer_python(), script, "job.npz", str(repeat_count)]
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"ldpc_peer.py failed:\n{process.stderr}")
    return json.loads(process.stdout.splitlines()[-1])


def measure_comparisons(codeword_count: int = 8192, repeat_count: int = 3) -> list[Comparison]:
    """`codeword_count` is a multiple of 1,024. Each side reports its fastest warm run."""
    code, rng = LDPC(K, N), np.random.default_rng(0)
    data = rng.integers(0, 2, (codeword_count, K), np.uint8)
    codewords = code.encode(data)
    llr_mean = 4 * code.rate * 10 ** (EBNO_DB / 10)  # of QPSK's LLRs, whose variance is twice that
    llr = rng.normal(llr_mean * (1 - 2.0 * codewords), np.sqrt(2 * llr_mean)).astype(np.float32)
    peer = decode_with_sionna(data, codewords, llr, repeat_count)
    error_count = (code.decode(llr) != data).any(1).sum()
    seconds = min(timeit.repeat(lambda: code.decode(llr), number=1, repeat=repeat_count))
    workload = f"Decoding {codeword_count:,} ({N}, {K}) codewords at Eb/N0 {EBNO_DB} dB"
    workload += f": {error_count} wrong"
    baseline_name = (
        f"Sionna `LDPC5GDecoder`, XLA mode, batch {peer['batch']:,}: {peer['errors']} wrong"
    )
    megabits = data.size / 1e6
    return [
        Comparison(
            workload,
            baseline_name,
            megabits / seconds,
            megabits / peer["seconds"],
            "Mbit/s",
            50,
            True,
        )
    ]


def build_tables() -> dict[str, str]:
    return {"ldpc": format_comparisons(measure_comparisons())}


if __name__ == "__main__":
    print(*build_tables().values(), sep="\n\n")
