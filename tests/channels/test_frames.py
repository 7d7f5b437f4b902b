"""Long blocks and antennas."""

import tracemalloc
from contextlib import ExitStack

import numpy as np
import pytest

from e2e_keras.channels.capture import polynomial
from e2e_keras.channels.metered import MeteredLink
from e2e_keras.channels.noise import draw_complex_noise
from e2e_keras.channels.open import open_link
from e2e_keras.errors import LinkError
from e2e_keras.settings import MAX_FRAME_USES
from tests.channels.test_links import KINDS, ONES, SEED, draw_qpsk, write_program


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_carries_its_memory_across_a_frame(kind, tmp_path):
    make_spec, taps, _ = KINDS[kind]
    with ExitStack() as stack, open_link(make_spec(tmp_path, stack)) as link:
        for sent in (draw_qpsk(7, 1025), draw_qpsk(2, MAX_FRAME_USES + 4)):
            error = (
                link.transmit_checked(sent, 20, SEED)[:, 1:]
                - taps[0] * sent[:, 1:]
                - taps[1] * sent[:, :-1]
            )
            assert np.mean(np.abs(error) ** 2) == pytest.approx(0.01, rel=0.08)
            assert np.abs(error).max() < 0.5  # a chunk boundary would drop an echo


def test_a_chain_keeps_its_phase_to_the_end_of_a_frame(tmp_path):
    stages = ['kind = "frequency_offset"\ncycles = 0.375', 'kind = "awgn"']
    (tmp_path / "link.toml").write_text("".join(f"[[stage]]\n{stage}\n" for stage in stages))
    link = open_link(str(tmp_path / "link.toml"))
    received = link.transmit_checked(np.ones((1, MAX_FRAME_USES), np.complex64), 100, SEED)
    assert np.abs(received - np.exp(0.75j * np.pi * np.arange(MAX_FRAME_USES))).max() < 1e-3


def test_a_polynomial_has_no_chunk_boundaries_and_needs_little_memory():
    rng = np.random.default_rng(0)
    x = draw_complex_noise(rng, (2**18 + 5,), 0.1)

    def amplify_signal(x):
        cubic = x * np.abs(np.roll(x, 1)) ** 2
        return x + 0.3j * np.roll(x, 16) + 0.2 * np.roll(x, -8) - 0.1 * np.roll(cubic, 3)

    fitted = polynomial.fit_polynomial(x[:4000], amplify_signal(x[:4000]), 16)
    tracemalloc.start()
    received = fitted(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.abs(received - amplify_signal(x))[np.abs(x) < 0.7].max() < 0.02
    assert peak < 8 * x.nbytes


def test_antennas_have_their_own_axis(tmp_path):
    action = (
        "write(header[:8]); [write(read(8 * length) + bytes(8 * length)) for _ in range(blocks)]"
    )
    sent = draw_qpsk(3, 5)
    for spec in (
        lambda x: np.stack([x, 0 * x], 1),
        write_program(tmp_path, action, "e2e-link 1 snr antennas=2"),
    ):
        with open_link(spec) as link:
            assert np.array_equal(
                link.transmit_checked(sent, 0, SEED), np.stack([sent, 0 * sent], 1)
            )


def test_a_program_cannot_have_no_antennas(tmp_path):
    with pytest.raises(LinkError, match="K from 1 to 99"):
        open_link(write_program(tmp_path, greeting="e2e-link 1 antennas=0"))


@pytest.mark.parametrize("shape", [(6,), (3, 2), (2, 4)], ids=str)
def test_the_output_must_keep_its_shape(shape):
    shapes = iter([(2, 3), shape])
    with open_link(lambda x: np.ones((len(x), *next(shapes)))) as link:
        metered = MeteredLink(link)
        metered.send_blocks(ONES, 0, SEED)
        with pytest.raises(LinkError) as caught:
            metered.send_blocks(ONES, 0, SEED)
    shown = " × ".join(map(str, shape))
    assert str(caught.value) == f"the link returned {shown} samples per block; expected 2 × 3"
