"""The codes available for a shape, scaled to the power limits and ranked."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from e2e_keras.codes.binary import iterate_binary_codes
from e2e_keras.codes.modulation import (
    build_cyclic_psk,
    build_pulse_positions,
    build_shaped_qam,
    build_uncoded_qam,
    modulate_apsk,
    modulate_pam,
    modulate_psk,
    modulate_qam,
)
from e2e_keras.core.units import Blocks, build_bit_table

RANKING_BLER = 0.01
SAMPLED_CODEWORD_COUNT = 64
MAX_CANDIDATE_COUNT = 4


@dataclass(frozen=True, eq=False)
class Code:
    name: str
    symbols: Blocks  # [M, uses], without pilots

    def apply_gain(
        self, back_off_db: float = 0, rotation_deg: float = 0, step_deg: float = 0
    ) -> Code:
        """The same code at a lower level, at another carrier phase, or with a phase step."""
        changes = [f"turned {rotation_deg:g} degrees"] * bool(rotation_deg)
        changes += [f"stepping {step_deg:g} degrees a symbol"] * bool(step_deg)
        changes += [f"backed off {back_off_db:g} dB"] * bool(back_off_db)
        phases = np.radians(rotation_deg + step_deg * np.arange(self.symbols.shape[1]))
        gain = 10 ** (-back_off_db / 20) * np.exp(1j * phases)
        return Code(", ".join([self.name, *changes]), (gain * self.symbols).astype(np.complex64))


def compute_squared_distances(blocks: Blocks, codebook: Blocks) -> NDArray[np.float64]:
    """[len(some), M]: between each of `blocks` [n, L] and each block of `codebook` [M, L]."""
    left, right = (each.astype(np.complex128).view(np.float64) for each in (blocks, codebook))
    return np.maximum((left**2).sum(1)[:, None] + (right**2).sum(1) - 2 * left @ right.T, 0)


def scale_to_limits(symbols: Blocks, power: str, peak: float | None) -> Blocks:
    """`symbols` [M, uses] at the largest scale that the energy and `peak` amplitude allow."""
    energy = np.abs(symbols) ** 2
    scale = (energy.mean(1).max() if power == "block" else energy.mean()) ** -0.5
    if peak is not None:
        scale = min(scale, peak / energy.max() ** 0.5)
    return np.ascontiguousarray(symbols * scale, np.complex64)


def format_order(bits: int, uses: int) -> str:
    return f"{2 ** (bits // uses)}-" if bits % uses == 0 else "mixed "


def _iterate_constructions(bits: int, uses: int) -> Iterator[tuple[str, Blocks]]:
    for name, words in iterate_binary_codes(bits, 2 * uses):
        yield "uncoded QPSK" if bits == 2 * uses else f"{name} on QPSK", modulate_qam(words, uses)
    if bits > 2 * uses:
        yield f"uncoded {format_order(bits, uses)}QAM", build_uncoded_qam(bits, uses)
        yield f"uncoded {format_order(bits, uses)}PSK", modulate_psk(build_bit_table(bits), uses)
    if bits > uses:
        for name, words in iterate_binary_codes(bits, 3 * uses):
            yield f"{name} on 8-PSK", modulate_psk(words, uses)
        for name, words in iterate_binary_codes(bits, 4 * uses):
            yield f"{name} on 16-QAM", modulate_qam(words, uses)
        yield "shaped QAM lattice code", build_shaped_qam(bits, uses)
    if uses > 1 and bits >= uses:
        yield "cyclic PSK code", build_cyclic_psk(bits, uses)


def _compute_noise_threshold(symbols: Blocks) -> float:
    """The noise's standard deviation at which the union bound on AWGN reaches `RANKING_BLER`."""
    rows = np.random.default_rng(0).permutation(len(symbols))[:SAMPLED_CODEWORD_COUNT]
    squared = compute_squared_distances(symbols[rows], symbols)
    squared[np.arange(len(rows)), rows] = np.inf
    values, counts = np.unique(squared.astype(np.float16), return_counts=True)
    radii = np.sqrt(values, dtype=np.float64) / 2
    low, high = 1e-6, 1e2
    for _ in range(20):
        middle = (low * high) ** 0.5
        bound = counts @ ndtr(-radii / middle) / len(rows)
        low, high = (middle, high) if bound < RANKING_BLER else (low, middle)
    return low


@functools.cache
def list_candidates(
    bits: int, uses: int, power: str = "average", peak: float | None = None
) -> list[Code]:
    """The best `MAX_CANDIDATE_COUNT` codes of 2**bits words in `uses` symbols, best on AWGN first.

    Energy per use is 1 on "average", or at most 1 in each "block"; `peak` caps the amplitude.
    Of codes with the same distances, only the best known is kept.
    """
    return _select_best(_iterate_constructions(bits, uses), MAX_CANDIDATE_COUNT, power, peak)


def _select_best(
    constructions: Iterable[tuple[str, NDArray]], count: int, power: str, peak: float | None
) -> list[Code]:
    ranked: dict[float, Code] = {}
    for name, symbols in constructions:
        code = Code(name, scale_to_limits(symbols, power, peak))
        code.symbols.flags.writeable = False
        ranked.setdefault(_compute_noise_threshold(code.symbols), code)
    return [ranked[noise] for noise in sorted(ranked, reverse=True)[:count]]


def list_constellations(bits: int, uses: int, power: str, peak: float | None) -> list[Code]:
    """Gray QAM and APSK, where a use carries more than QPSK does. APSK tolerates saturation."""
    if bits <= 2 * uses:
        return []
    shapes = {"QAM": build_uncoded_qam(bits, uses)}
    if bits > 3 * uses:
        shapes["APSK"] = modulate_apsk(build_bit_table(bits), uses)
    return [
        Code(f"uncoded {format_order(bits, uses)}{name}", scale_to_limits(symbols, power, peak))
        for name, symbols in shapes.items()
    ]


def _iterate_pam_codes(bits: int, uses: int) -> Iterator[tuple[str, int, NDArray]]:
    """(the code's name, the maximum number of levels in a symbol, its words [M, uses])."""
    if bits > uses:
        yield "uncoded", 2 ** -(-bits // uses), modulate_pam(build_bit_table(bits), uses)
    for width in (1, 2):
        for name, words in iterate_binary_codes(bits, width * uses):
            yield name, 2**width, modulate_pam(words, uses)


def _format_name(name: str, modulation: str) -> str:
    return f"{name} {modulation}" if name == "uncoded" else f"{name} with {modulation}"


@functools.cache
def list_real_candidates(bits: int, uses: int, power: str, peak: float | None) -> list[Code]:
    """Codes on PAM, for a link that ignores Q."""
    named = [
        (_format_name(name, "BPSK" if levels == 2 else f"PAM-{levels}"), words)
        for name, levels, words in _iterate_pam_codes(bits, uses)
    ]
    return _select_best(named, 2, power, peak)


@functools.cache
def list_intensity_candidates(bits: int, uses: int, power: str, peak: float | None) -> list[Code]:
    """On-off keying and its variants, for a link that passes only each symbol's power."""
    name, levels, words = next(_iterate_pam_codes(bits, uses))
    amplitudes = words - words.min(0)
    if levels == 2:
        tables = {_format_name(name, "on-off keying"): amplitudes}
    else:
        tables = {
            _format_name(name, f"unipolar PAM-{levels}"): amplitudes,
            _format_name(name, f"PAM-{levels} in power"): np.sqrt(amplitudes),
        }
    if levels == 2 and power == "block":  # or words with few pulses would waste their energy
        weights = np.maximum(np.linalg.norm(amplitudes, axis=1, keepdims=True), 1)
        tables[_format_name(name, "on-off keying, each block at full energy")] = (
            amplitudes / weights
        )
    if uses >= 2**bits:
        slots = np.arange(uses) // (uses // 2**bits)
        tables["pulse-position modulation"] = 1.0 * (slots == np.arange(2**bits)[:, None])
    for distance in (2, 4):
        for pulses in range(2, uses // 2 + 1):
            if (positions := build_pulse_positions(bits, uses, pulses, distance)) is not None:
                tables[f"on-off keying with {pulses} pulses, distance {distance}"] = positions
                break
    return [Code(name, scale_to_limits(symbols, power, peak)) for name, symbols in tables.items()]


def list_noncoherent_candidates(
    bits: int, uses: int, pilots: int, power: str = "average", peak: float | None = None
) -> list[Code]:
    """Codes for an unknown carrier phase, where a linear code confuses words with negatives."""
    codes = {"non-coherent cyclic PSK code": build_cyclic_psk(bits, uses, pilots)}
    if uses > 1:
        shorter = list_candidates(bits, uses - 1, power, peak)[0]
        reference = np.full((2**bits, 1), min(peak or 1, 1))
        codes[f"{shorter.name} after a reference symbol"] = np.hstack([reference, shorter.symbols])
    return [Code(name, scale_to_limits(symbols, power, peak)) for name, symbols in codes.items()]
