"""The contract of every transceiver. Short blocks have the default shape and a clean link."""

import re
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import expit
from untrained import KINDS as UNTRAINED
from untrained import draw_traffic, get_frame_modem

from e2e_keras.channels.fading import rayleigh
from e2e_keras.channels.noise import draw_complex_noise
from e2e_keras.core.units import build_bit_table
from e2e_keras.errors import UserError
from e2e_keras.export.savedmodel import export
from e2e_keras.models.codebook import draw_random_symbols
from e2e_keras.schemes.block.evaluation.user_modem import BlockUserModem
from e2e_keras.schemes.block.modems.classical import (
    ClassicalTransceiver,
    build_exact_modem,
    build_textbook_modem,
)
from e2e_keras.schemes.block.modems.equalised import EqualisedTransceiver
from e2e_keras.schemes.block.modems.learned import LearnedBlockTransceiver
from e2e_keras.schemes.single_carrier.modems.classical.modem import (
    ClassicalFrameTransceiver,
    KnownFrames,
    build_frames,
    limit_table,
)
from e2e_keras.schemes.single_carrier.modems.learned import LearnedFrameTransceiver
from e2e_keras.serving.config import watch_model
from e2e_keras.serving.server import Server
from e2e_keras.settings import Settings
from e2e_keras.transceivers.base import Transceiver
from e2e_keras.transceivers.networks import KerasTransceiver
from e2e_keras.transceivers.rescaled import RescaledTransceiver
from e2e_keras.transceivers.served import ServedTransceiver

MESSAGES = np.random.default_rng(0).permutation(256).astype(np.int32)


def build_equalised(codebook):
    rng, messages = np.random.default_rng(0), np.tile(MESSAGES, 8)
    received = codebook[messages] + draw_complex_noise(rng, (len(messages), 9), 0.1)
    return EqualisedTransceiver(codebook, 1, [(messages, received)])


def build_classical_frames(learned, *_):
    settings, link = UNTRAINED["antennas"]
    table = limit_table(draw_random_symbols(settings, "contract"), settings)
    messages, noise = draw_traffic(learned, 200)
    fades = draw_complex_noise(np.random.default_rng(2), (200, 2, 1))
    received = fades * np.roll(build_frames(table, messages, settings), 1, 1)[:, None] + 0.3 * noise
    return ClassicalFrameTransceiver(
        settings, link, table, KnownFrames(messages, received.reshape(200, -1))
    )


def build_served(learned, directory, stack):
    export(learned, directory)
    server = stack.enter_context(Server(watch_model("demo", directory), port=0))
    return stack.enter_context(ServedTransceiver(server.address, "demo"))


KINDS = {
    "learned": lambda learned, *_: learned,
    "exact": lambda learned, *_: build_exact_modem(learned.codebook, rayleigh(), 10),
    "textbook": lambda learned, *_: build_textbook_modem(learned.codebook, 1, rayleigh(), 10),
    "equalised": lambda learned, *_: build_equalised(learned.codebook),
    "own": lambda learned, *_: BlockUserModem(
        SimpleNamespace(encode=learned.encode, decode=learned.decode), "own", Settings(), (9,)
    ),
    "served": build_served,
}
FRAME_KINDS = {
    "learned": KINDS["learned"],
    "classical": build_classical_frames,
    "rescaled": lambda learned, *_: RescaledTransceiver(learned, *draw_traffic(learned, 20)),
    "served": build_served,
}


@pytest.fixture(scope="module", params=KINDS)
def modem(request, transceiver, tmp_path_factory):
    with ExitStack() as stack:
        yield KINDS[request.param](transceiver, tmp_path_factory.mktemp("demo"), stack)


@pytest.fixture(scope="module", params=FRAME_KINDS)
def frame_modem(request, tmp_path_factory):
    with ExitStack() as stack:
        yield FRAME_KINDS[request.param](
            get_frame_modem("antennas"), tmp_path_factory.mktemp("demo"), stack
        )


def list_subclasses(base):
    return {each for cls in base.__subclasses__() for each in (cls, *list_subclasses(cls))}


def test_every_kind_is_listed():
    actual = {
        cls
        for cls in list_subclasses(Transceiver)
        if re.match(r"e2e_keras\.(transceivers|schemes)\.(?!.*evaluation)", cls.__module__)
    }
    assert actual == {
        *(ClassicalTransceiver, EqualisedTransceiver, ServedTransceiver),
        *(
            KerasTransceiver,
            LearnedBlockTransceiver,
            LearnedFrameTransceiver,
            ClassicalFrameTransceiver,
            RescaledTransceiver,
        ),
    }


def test_messages_become_samples_within_the_energy_limit(modem):
    transmitted = modem.encode(MESSAGES)
    assert (transmitted.shape, transmitted.dtype) == ((256, modem.length), np.complex64)
    assert np.mean(np.abs(transmitted) ** 2) <= 1 + 1e-5
    if modem.codebook is not None:
        np.testing.assert_array_equal(transmitted, modem.codebook[MESSAGES])


def test_samples_become_llrs_that_agree_with_the_decisions(modem):
    received = modem.encode(MESSAGES)
    llr, soft, decided = modem.llr(received), modem.decode_soft(received), modem.decide(received)
    assert (llr.shape, llr.dtype) == ((256, 8), np.float32)
    np.testing.assert_array_equal(llr < 0, build_bit_table(8)[MESSAGES])
    np.testing.assert_allclose(soft.llr, llr, atol=1e-3)
    if type(modem).decode_soft is Transceiver.decode_soft:  # the receiver gives only LLRs
        assert soft.probabilities is None
        np.testing.assert_allclose(decided.confidence, expit(np.abs(llr)).prod(-1), atol=1e-4)
    else:
        np.testing.assert_allclose(soft.probabilities.sum(1), 1, atol=1e-4)
        np.testing.assert_allclose(soft.probabilities.max(1), decided.confidence, atol=1e-4)
    for messages in (modem.decode(received), decided.messages):
        assert messages.dtype == np.int32 and messages.tolist() == MESSAGES.tolist()


def test_bad_input_is_rejected(modem):
    with pytest.raises(UserError, match="from 0 to 255"):
        modem.encode([256])
    for receive in (modem.llr, modem.decode, modem.decide, modem.decode_soft):
        with pytest.raises(UserError, match=r"\[batch, 9\]"):
            receive(np.ones((2, 8)))
        with pytest.raises(UserError, match="NaN"):
            receive(np.full((2, 9), np.nan))


def test_frames_become_samples_within_the_energy_limit(frame_modem):
    messages, _ = draw_traffic(get_frame_modem("antennas"), 1000)
    transmitted = frame_modem.encode(messages)
    assert (frame_modem.frame, transmitted.shape, transmitted.dtype) == (
        24,
        (1000, frame_modem.length),
        np.complex64,
    )
    assert np.mean(np.abs(transmitted) ** 2) <= 1.02  # the limit is on the mean of all frames
    np.testing.assert_allclose(frame_modem.encode(messages[-1:]), transmitted[-1:], atol=1e-5)
    assert frame_modem.encode(messages[:0]).shape == (0, frame_modem.length)


def test_frames_become_llrs_that_agree_with_the_decisions(frame_modem):
    received = draw_traffic(get_frame_modem("antennas"), 200)[1].reshape(
        200, frame_modem.received_length
    )
    llr, soft, decided = (
        frame_modem.llr(received),
        frame_modem.decode_soft(received),
        frame_modem.decide(received),
    )
    assert (llr.shape, llr.dtype, soft.probabilities) == ((200, 24, 3), np.float32, None)
    np.testing.assert_allclose(soft.llr, llr, atol=1e-3)
    np.testing.assert_allclose(frame_modem.llr(received[-1:]), llr[-1:], atol=1e-2)
    np.testing.assert_allclose(decided.confidence, expit(np.abs(llr)).prod(-1), atol=1e-3)
    is_decided = np.abs(llr) > 1e-3
    for messages in (frame_modem.decode(received), decided.messages):
        assert messages.dtype == np.int32
        np.testing.assert_array_equal(build_bit_table(3)[messages][is_decided], llr[is_decided] < 0)
    assert frame_modem.decode(received[:0]).shape == (0, 24)


def test_bad_frames_are_rejected(frame_modem):
    for messages, cause in ((np.full((1, 24), 8), "from 0 to 7"), (range(24), r"\[batch, 24\]")):
        with pytest.raises(UserError, match=cause):
            frame_modem.encode(messages)
    for receive in (
        frame_modem.llr,
        frame_modem.decode,
        frame_modem.decide,
        frame_modem.decode_soft,
    ):
        for shape in ((2, 50), (1, 50, 2), (100,)):
            with pytest.raises(UserError, match=r"\[batch, 100\]"):
                receive(np.ones(shape))
        with pytest.raises(UserError, match="NaN"):
            receive(np.full((2, 100), np.nan))


@pytest.mark.parametrize("frame_modem", ["learned", "served"], indirect=True)
def test_networks_take_antennas_on_their_own_axis_and_refuse_huge_samples(frame_modem):
    _, received = draw_traffic(get_frame_modem("antennas"), 3)
    np.testing.assert_array_equal(
        frame_modem.llr(received), frame_modem.llr(received.reshape(3, -1))
    )
    received[2, 1, 7] = 1e30
    for receive in (
        frame_modem.llr,
        frame_modem.decode,
        frame_modem.decide,
        frame_modem.decode_soft,
    ):
        with pytest.raises(UserError, match="too large"):
            receive(received)
