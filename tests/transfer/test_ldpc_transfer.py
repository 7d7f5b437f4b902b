"""Files under the LDPC code. The modem is classical, so no test depends on training."""

from pathlib import Path

import numpy as np
import pytest

from benchmarks import links
from e2e_keras.channels.noise import draw_complex_noise
from e2e_keras.codes import labelled
from e2e_keras.core.gmi_log import GmiLog
from e2e_keras.core.information import compute_bit_loss, compute_llr_margins
from e2e_keras.core.units import build_bit_table
from e2e_keras.errors import UserError
from e2e_keras.transceivers.base import Transceiver
from e2e_keras.transfer.ldpc import rate
from e2e_keras.transfer.ldpc.transmission import build_carrier
from e2e_keras.waveform.burst import Waveform
from examples import radios
from tests.transfer.helpers import read_recordings, receive_file, send_file

DATA = np.random.default_rng(0).bytes(60_000)


class QamModem(Transceiver):
    """Gray QAM with exact LLRs for Gaussian noise at `snr_db`."""

    frame = length = received_length = 256
    output_shape = (256,)

    def __init__(self, bits=4, snr_db=12, waveform=None):
        self.bits, self.snr_db, self.waveform = bits, snr_db, waveform
        self.points = labelled.build_gray_qam(bits, 1).symbols[:, 0]

    def encode(self, messages):
        return self.points[messages]

    def llr(self, received):
        logits = -(np.abs(received[..., None] - self.points) ** 2) * 10 ** (self.snr_db / 10)
        likelihoods = np.exp(np.maximum(logits - logits.max(-1, keepdims=True), -70))
        ones = build_bit_table(self.bits).astype(np.float32)
        return (np.log(likelihoods @ (1 - ones)) - np.log(likelihoods @ ones)).astype(np.float32)


UNSHAPED, SHAPED = QamModem(), QamModem(waveform=Waveform(4))


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def measure_gmi(modem, rng, fades=1.0):
    """From 64 calls of 4 frames, each of which has its own gain out of `fades`."""
    messages = rng.integers(2**modem.bits, size=(256, modem.frame))
    noise = 10 ** (-modem.snr_db / 20) * draw_complex_noise(rng, messages.shape)
    gains = np.resize(fades, 64).repeat(4)[:, None]
    llr = modem.llr(modem.encode(messages) + noise / gains) * gains[..., None] ** 2
    return GmiLog.from_losses(
        compute_bit_loss(compute_llr_margins(llr, messages)), np.arange(256) // 4, 1
    )


def send_planned(modem, data=DATA, code_rate=0.6, depths=(2,), log=None, byte_ranges=None):
    capacity = build_carrier(modem).capacity
    plan = rate.choose_plan(log, capacity, len(data), depths, None if log else code_rate)
    return send_file(modem, data, plan.rate, plan.depth, byte_ranges), plan


def simulate_link(modem, samples, rng):
    if modem.waveform:
        return radios.simulate_radios(samples, 14, rng)
    return 40j * links.add_noise(np.pad(samples, (777, 50))[None], modem.snr_db, rng)[0]


@pytest.mark.parametrize(("bits", "snr_db"), [(1, -4), (4, 12), (6, 15)])
def test_the_planned_rate_is_near_the_gmi_and_the_file_arrives(bits, snr_db, rng):
    modem = QamModem(bits, snr_db)
    log = measure_gmi(modem, rng)
    samples, _ = send_planned(modem, log=log, depths=range(1, 33))
    assert receive_file(modem, simulate_link(modem, samples, rng)) == (DATA, [])
    long_plan = rate.choose_plan(log, build_carrier(modem).capacity, 10**7, range(1, 33), None)
    assert log.gmi - 0.09 < long_plan.rate < log.gmi - 0.02


def test_slow_fades_get_deeper_groups_and_a_lower_rate(rng):
    logs = measure_gmi(UNSHAPED, rng), measure_gmi(UNSHAPED, rng, rng.uniform(0.5, 1.5, 64))
    capacity = build_carrier(UNSHAPED).capacity
    static, shallow, deep = (
        rate.choose_plan(log, capacity, 10**7, depths, None)
        for log, depths in [(logs[0], [1]), (logs[1], [1]), (logs[1], range(1, 33))]
    )
    assert deep.depth > 16 and shallow.rate + 0.1 < deep.rate < static.rate - 0.05
    with pytest.raises(UserError, match="too low or too variable"):
        rate.choose_plan(measure_gmi(QamModem(4, -12), rng), capacity, 1000, [32], None)


@pytest.mark.parametrize("modem", [UNSHAPED, SHAPED])
@pytest.mark.parametrize("data", [b"", b"\0", bytes(20_000)], ids=len)
def test_any_content_arrives_and_is_sent_at_the_same_power(modem, data, rng):
    samples, _ = send_planned(modem, data)
    assert receive_file(modem, simulate_link(modem, samples, rng)) == (data, [])
    assert 0.93 < np.mean(np.abs(samples) ** 2) < 1.02


@pytest.mark.parametrize("modem", [UNSHAPED, SHAPED])
def test_a_gap_loses_only_its_group_and_the_range_can_be_sent_again(modem, rng):
    samples, plan = send_planned(modem)
    group = len(samples) // plan.group_count
    cut = np.delete(
        simulate_link(modem, samples, rng), np.s_[group + group // 5 : 2 * group - group // 5]
    )
    content, lost = receive_file(modem, cut)
    assert lost == [range(plan.capacity, 2 * plan.capacity)]
    assert content == DATA[: plan.capacity] + bytes(plan.capacity) + DATA[2 * plan.capacity :]
    resent, _ = send_planned(modem, byte_ranges=lost)
    assert len(resent) < 1.2 * group
    assert receive_file(modem, cut, simulate_link(modem, resent, rng)) == (DATA, [])


def test_a_deep_group_survives_dropped_samples(rng):
    samples, plan = send_planned(SHAPED, depths=[16])
    assert plan.group_count == 1
    slipped = np.delete(simulate_link(SHAPED, samples, rng), np.s_[200_000:200_333])
    assert receive_file(SHAPED, slipped) == (DATA, [])


@pytest.mark.parametrize("modem", [UNSHAPED, SHAPED])
def test_a_live_stream_is_closed_even_if_the_last_burst_is_lost(modem, rng):
    samples, plan = send_planned(modem, DATA[:9000], 0.4, [4])
    assert plan.group_count == 1

    def iterate_chunks():
        yield simulate_link(modem, samples[: len(samples) * 7 // 10], rng).astype("c8")
        yield draw_complex_noise(rng, (len(samples),)).astype("c8")
        pytest.fail("the receiver waited for more samples")

    assert receive_file(modem, iterate_chunks()) == (DATA[:9000], [])


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda x: x * 1j ** (np.arange(len(x)) % 4), "carrier offset is about +2"),
        (lambda x: x.real, "only one of I and Q"),
        (lambda x: x[:20_000], "is truncated"),
        (lambda x: x + 2 * draw_complex_noise(np.random.default_rng(0), x.shape), "its SNR is"),
    ],
)
def test_a_burst_that_is_found_but_not_read_is_diagnosed(fault, cause, rng):
    samples = send_planned(SHAPED, b"short", depths=[1])[0]
    samples = fault(samples + 0.2 * draw_complex_noise(rng, samples.shape))
    receiver = read_recordings(SHAPED, [samples])
    assert not receiver.assembler.is_complete and cause in receiver.diagnose_signal(14)


def test_a_rate_above_the_gmi_gives_no_bytes_rather_than_wrong_ones(rng):
    samples, _ = send_planned(UNSHAPED, code_rate=0.93)
    assert receive_file(UNSHAPED, simulate_link(UNSHAPED, samples, rng)) == (
        bytes(len(DATA)),
        [range(len(DATA))],
    )


@pytest.mark.parametrize(("modem", "name"), [(UNSHAPED, "bare"), (SHAPED, "shaped")])
def test_stored_recordings_of_format_3_still_open(modem, name):
    parts = np.load(Path(__file__).with_name("format_3_bursts.npz"))[name]
    assert receive_file(modem, parts @ [1, 1j]) == (b"Bursts of format 3.", [])
