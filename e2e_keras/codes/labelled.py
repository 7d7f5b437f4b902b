"""Constellations whose bits are labelled for a binary code, as a frame's modem needs."""

import numpy as np

from e2e_keras.codes import modulation
from e2e_keras.codes.catalogue import Code
from e2e_keras.core.units import Blocks, build_bit_table

MAX_BITS_PER_USE = 8  # of PAM and APSK
# By bits per symbol, the rings from the inside: (first angle in degrees, labels anticlockwise).
DVB_S2_LABELS = {
    3: [(0, [1, 0, 4, 6, 2, 3, 7, 5])],
    4: [(45, [12, 14, 15, 13]), (15, [4, 0, 8, 10, 2, 6, 7, 3, 11, 9, 1, 5])],
    5: [
        (45, [17, 21, 23, 19]),
        (15, [16, 0, 1, 5, 4, 20, 22, 6, 7, 3, 2, 18]),
        (0, [24, 8, 25, 9, 13, 29, 12, 28, 30, 14, 31, 15, 11, 27, 10, 26]),
    ],
}


def normalise_energy(symbols: np.ndarray) -> Blocks:
    return (symbols / np.sqrt(np.mean(np.abs(symbols) ** 2))).astype(np.complex64)


def build_gray_qam(bits: int, uses: int) -> Code:
    """Symbols [2**bits, uses] of unit mean energy, like every constellation in this module."""
    symbols = modulation.build_uncoded_qam(bits, uses)
    return Code(f"Gray {_format_size(bits, uses)}QAM", normalise_energy(symbols))


def build_gray_pam(bits: int, uses: int) -> Code:
    symbols = modulation.modulate_pam(build_bit_table(bits), uses)
    return Code(f"Gray {_format_size(bits, uses)}PAM", normalise_energy(symbols))


def build_gray_apsk(bits: int, ring_bits: int) -> Code:
    """One use. `ring_bits` bits choose a ring, at Rayleigh quantiles, and the rest a phase."""
    labels, ring_count = build_bit_table(bits), 2**ring_bits
    quantiles = (modulation.compute_gray_rank(labels[:, :ring_bits]) + 0.5) / ring_count
    radii = np.sqrt(-np.log1p(-quantiles))[:, None]
    symbols = radii * modulation.modulate_psk(labels[:, ring_bits:], 1)
    name = f"{2**bits}-APSK on {ring_count} rings" if ring_bits else f"{2**bits}-PSK"
    return Code(f"Gray {name}", normalise_energy(symbols))


def _format_size(bits: int, uses: int) -> str:
    return f"{2 ** (bits // uses)}-" if bits % uses == 0 else ""


def build_dvb_s2(bits: int) -> Code:
    """One use, of 3 to 5 bits: the 8-PSK, 16-APSK or 32-APSK of EN 302 307, with its bit labels."""
    radii = modulation.DVB_S2_RINGS[bits][1] if bits > 3 else (1,)
    symbols = np.zeros((2**bits, 1), complex)
    for radius, (first_deg, labels) in zip(radii, DVB_S2_LABELS[bits], strict=True):
        turns = first_deg / 360 + np.arange(len(labels)) / len(labels)
        symbols[labels, 0] = radius * np.exp(2j * np.pi * turns)
    return Code(f"DVB-S2 {2**bits}-{'APSK' if bits > 3 else 'PSK'}", normalise_energy(symbols))


def build_apsk(bits: int, uses: int) -> Code:
    """In each use, DVB-S2's points where it has that size, or else Gray rings.

    `bits` must be at least 3 for each use, and the same for all.
    """
    width = bits // uses
    base = (
        build_dvb_s2(width) if width in DVB_S2_LABELS else build_gray_apsk(width, (width - 2) // 2)
    )
    labels = np.arange(2**bits)[:, None] >> width * np.arange(uses)[::-1] & 2**width - 1
    return Code(base.name, base.symbols[labels, 0])


def list_families(bits: int, uses: int) -> list[list[Code]]:
    """The QAM, PAM and APSK families that exist at this size, each as a list of variants."""
    families, pam = [[build_gray_qam(bits, uses)]] if bits > 1 else [], build_gray_pam(bits, uses)
    if bits <= MAX_BITS_PER_USE * uses:
        unipolar = Code(
            f"unipolar {pam.name}", normalise_energy(pam.symbols - pam.symbols.real.min())
        )
        families.append([pam, Code(f"{pam.name} on Q", 1j * pam.symbols), unipolar])
    if bits % uses == 0 and 3 <= bits // uses <= MAX_BITS_PER_USE:
        families.append([build_apsk(bits, uses)])
    return families
