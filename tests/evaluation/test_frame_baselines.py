"""The classical modems for frames, against published values and closed forms."""

import numpy as np
import pytest

from benchmarks import stream_links
from benchmarks.links import add_noise, draw_gaussian
from e2e_keras.channels.metered import MeteredLink
from e2e_keras.channels.open import open_link
from e2e_keras.codes import Code, labelled
from e2e_keras.codes.catalogue import compute_squared_distances
from e2e_keras.evaluation import frames
from e2e_keras.evaluation.gmi.operating_point import OperatingPoint
from e2e_keras.runtime.blas import limit_blas_threads
from e2e_keras.schemes.single_carrier.evaluation.baselines import describe_profile, survey_link
from e2e_keras.schemes.single_carrier.evaluation.trials import ConstellationTuner, SymbolTable
from e2e_keras.schemes.single_carrier.modems.classical import build_frames, limit_table
from e2e_keras.settings import Settings


@pytest.fixture(autouse=True)
def _single_blas_thread():
    with limit_blas_threads():
        yield


def survey_channel(channel, bits, snr_db, *, frame=1024, pilots=0, uses=1, **limits):
    settings = Settings("link", bits, uses, pilots, snr_db, frame=frame, **limits)
    operating_point = OperatingPoint(MeteredLink(open_link(channel)), snr_db, 0)
    return settings, operating_point, survey_link(operating_point, settings, 2**15 // frame)


def measure_gmi(settings, operating_point, profile, table, receiver="linear", symbols=2**17):
    count = symbols // settings.length
    table = SymbolTable(table, table.symbols) if isinstance(table, Code) else table
    known = table.send_known_frames(operating_point, settings, count // 2, "fit", 4)
    modem = table.fit_modem(settings, profile, known, receiver)
    return frames.measure(
        modem,
        operating_point.metered.link,
        operating_point.snr_db,
        max_blocks=count,
        precision=None,
    ).gmi


@pytest.mark.parametrize(("bits", "snr_db"), [(4, 10.161), (6, 15.430), (8, 20.488)])
def test_gray_qam_has_its_published_gmi(bits, snr_db):
    """TU/e's table of binary labellings gives these SNRs for 0.8 of the bits."""
    measured = measure_gmi(*survey_channel("awgn", bits, snr_db), labelled.build_gray_qam(bits, 1))
    assert measured == pytest.approx(0.8 * bits, abs=0.02)


def test_the_gmi_is_for_each_use_with_the_pilots_charged():
    measured = measure_gmi(
        *survey_channel("awgn", 12, 10.161, uses=3, frame=32, pilots=32),
        labelled.build_gray_qam(12, 3),
    )
    assert measured == pytest.approx(3.2 * 96 / 128, abs=0.02)


@pytest.mark.parametrize(
    ("bits", "label", "degrees", "ratio"),
    [(3, 0b001, 0, 1), (4, 0b0000, 45, 2.85), (4, 0b1001, -75, 2.85), (5, 0b11110, 180, 5.27)],
)
def test_apsk_has_the_standards_points(bits, label, degrees, ratio):
    points = labelled.build_dvb_s2(bits).symbols[:, 0]
    expected = ratio * np.exp(1j * np.radians(degrees))
    assert points[label] / np.abs(points).min() == pytest.approx(expected, abs=1e-4)
    assert len(np.unique(points)) == 2**bits


@pytest.mark.parametrize("bits", [3, 4])
def test_nearest_neighbours_in_dvb_s2_differ_in_one_bit(bits):
    symbols = labelled.build_dvb_s2(bits).symbols
    nearest = np.argsort(compute_squared_distances(symbols, symbols), 1)[:, 1:3]
    assert (np.bitwise_count(nearest ^ np.arange(2**bits)[:, None]) == 1).all()


def test_whole_frame_fade_estimate_beats_the_pilot_only_one():
    """Exact inference gives 1.78 from the pilot, and 1.94 from the whole frame."""
    setup, qam = survey_channel("rayleigh", 4, 10, frame=8, pilots=1), labelled.build_gray_qam(4, 1)
    assert measure_gmi(*setup, qam, "pilot-only", 2**18) == pytest.approx(1.78, abs=0.045)
    assert measure_gmi(*setup, qam, "linear", 2**18) == pytest.approx(1.92, abs=0.045)


@pytest.mark.parametrize(
    "code", [labelled.build_gray_qam(4, 1), labelled.build_apsk(4, 1)], ids=["QAM", "APSK"]
)
def test_antennas_are_combined(code):
    """Two paths of equal strength and unknown phase are worth 3 dB."""

    def duplicate_antenna(x, snr_db, rng):
        return add_noise(np.sign(draw_gaussian(rng, len(x), 2, 1)) * x[:, None], snr_db, rng)

    one = measure_gmi(*survey_channel("awgn", 4, 13.01, frame=256, pilots=4), code, symbols=2**15)
    combined = measure_gmi(
        *survey_channel(duplicate_antenna, 4, 10, frame=256, pilots=4), code, symbols=2**15
    )
    assert combined == pytest.approx(one, abs=0.06)


@pytest.mark.parametrize(
    ("antenna_count", "oversampling", "expected"),
    [(2, 1, "2 antennas"), (1, 2, "2 samples per use"), (3, 2, "3 antennas and 2 samples per use")],
)
def test_remark_distinguishes_antennas_from_oversampling(antenna_count, oversampling, expected):
    def repeat_samples(x, snr_db, rng):
        return add_noise(x[:, None].repeat(antenna_count, 1).repeat(oversampling, 2), snr_db, rng)

    *_, profile = survey_channel(repeat_samples, 2, 10)
    assert describe_profile(profile) == [f"The baselines were built for a link with {expected}."]


def test_far_echoes_and_a_delay_are_equalised():
    """Left as noise, the echoes would hold the SNR to 6 dB, and the GMI below 2.4."""
    setup = survey_channel(stream_links.far_echoes, 4, 14)
    assert measure_gmi(*setup, labelled.build_gray_qam(4, 1), symbols=2**16) > 3.1


@pytest.mark.parametrize(
    ("name", "bits", "snr_db", "family", "reference_gmi"),
    [("optical", 2, 20, 1, 1.57), ("satellite", 4, 14, 2, 3.32), ("coarse", 4, 16, 0, 2.33)],
)
def test_tuning_reaches_the_reference_gmi(shared, name, bits, snr_db, family, reference_gmi):
    settings, operating_point, profile = survey_channel(
        f"{shared}/acceptance/streams.py:{name}", bits, snr_db
    )
    tuned = ConstellationTuner(operating_point, settings, profile, 16).tune_family(
        labelled.list_families(bits, 1)[family]
    )
    measured = [
        measure_gmi(settings, operating_point, profile, each.table, name)
        for name, each in tuned.items()
    ]
    assert max(measured) > reference_gmi - 0.015


def test_a_link_that_ignores_the_sign_gets_unipolar_pam():
    def detect_envelope(x, snr_db, rng):
        return add_noise(np.abs(x), snr_db, rng).real

    settings, operating_point, profile = survey_channel(detect_envelope, 2, 20)
    tuned = ConstellationTuner(operating_point, settings, profile, 4).tune_family(
        labelled.list_families(2, 1)[1]
    )
    assert tuned["linear"].table.code.name.startswith("unipolar")
    assert tuned["linear"].gmi > 1.9


@pytest.mark.parametrize("limits", [{"power": "block"}, {"peak_db": -2}])
def test_baselines_obey_the_power_limits(limits):
    settings = Settings("awgn", 4, 1, 2, frame=4, **limits)
    table = limit_table(3 * labelled.build_gray_qam(4, 1).symbols, settings)
    sent = build_frames(table, np.random.default_rng(0).integers(16, size=(500, 4)), settings)
    power = np.abs(sent[:, 2:]) ** 2
    assert (sent[:, :2] == 1).all()
    assert power.mean(1).max() == pytest.approx((settings.peak_amplitude or 1) ** 2, rel=1e-4)
    assert (power.max() <= 10**-0.2 * 1.0001) == ("peak_db" in limits)
