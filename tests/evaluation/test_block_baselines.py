"""The choice and tuning of short-block baselines."""

import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from scipy.special import ndtr

from benchmarks import links
from e2e_keras.channels.fading import awgn, rayleigh
from e2e_keras.channels.link import LinkTraits
from e2e_keras.channels.metered import MeteredLink
from e2e_keras.channels.open import open_link
from e2e_keras.cli import main
from e2e_keras.codes import Code, list_candidates
from e2e_keras.codes.catalogue import compute_squared_distances, list_constellations
from e2e_keras.codes.selection import list_suitable_codes
from e2e_keras.core.units import from_iq, to_iq
from e2e_keras.evaluation import measure
from e2e_keras.schemes.block import SCHEME
from e2e_keras.schemes.block.evaluation.baselines import build_codebook
from e2e_keras.schemes.block.evaluation.trials import LinkTrials
from e2e_keras.schemes.block.modems.classical import build_exact_modem
from e2e_keras.schemes.block.training.tuning import MAX_UPDATE_COUNT, get_max_loop_count
from e2e_keras.settings import Settings
from e2e_keras.training.baseline_cache import BaselineCache
from tests.evaluation.helpers import run_evaluation


def create_noisy_link(distort):
    return lambda x, snr_db, rng: links.add_noise(distort(x), snr_db, rng)


def add_echo(x):
    """Real, with an echo that crosses from each block into the next."""
    stream = x.real.ravel()
    return (stream + 0.5 * np.roll(stream, 1)).reshape(x.shape)


def create_trials(link, settings):
    return LinkTrials(MeteredLink(open_link(link)), settings, settings.snr_db, 512)


@pytest.mark.parametrize(
    ("link", "expected_text"),
    [
        (create_noisy_link(lambda x: x), ""),
        (links.impulsive, ""),
        (create_noisy_link(lambda x: x.real), "ignores Q"),
        (
            create_noisy_link(lambda x: (x * np.exp(0.7j)).real),
            "passes only one axis of the symbols",
        ),
        (links.photodiode, "returns no steady carrier phase"),
        (links.flickering, "returns no steady carrier phase"),
        (create_noisy_link(add_echo), "ignores Q and smears each block into its neighbours"),
    ],
)
def test_the_links_traits_are_found(link, expected_text):
    assert str(create_trials(link, Settings(uses=4, pilots=0)).detect_traits()) == expected_text


def test_pam_behind_an_equaliser_nears_the_zero_forcing_rate():
    """Undoing the echo costs a factor of 1 − 0.5² in SNR. Without that, most blocks are lost."""
    settings = Settings(uses=4, pilots=0, snr_db=18)
    trials = create_trials(create_noisy_link(add_echo), settings)
    code, pair = trials.tune_equaliser(
        list_suitable_codes(settings, LinkTraits(axis=1), faded=False)
    )
    zero_forcing = 4 * 1.5 * ndtr(-((2 * 0.75 * 10**1.8) ** 0.5) / 3)
    assert code.name.startswith("uncoded PAM-4")
    point = measure(pair, trials.link.link, 18, max_blocks=200_000, precision=None)
    assert 0.2 * zero_forcing < point.bler < 1.2 * zero_forcing


def test_apsk_has_the_rings_of_dvb_s2():
    for bits, counts, ratios in [(4, [4, 12], [1, 2.85]), (5, [4, 12, 16], [1, 2.84, 5.27])]:
        qam, apsk = list_constellations(bits, 1, "average", None)
        radii = np.abs(apsk.symbols[:, 0])
        found = np.unique((radii / radii.min()).round(2), return_counts=True)
        assert (found[0].tolist(), found[1].tolist()) == (pytest.approx(ratios), counts)
        assert qam.name == f"uncoded {2**bits}-QAM"


@pytest.mark.parametrize("power", ["block", "average"])
@pytest.mark.parametrize(("bits", "uses"), [(1, 1), (2, 8), (7, 3), (8, 16), (12, 1)])
def test_every_suited_code_has_distinct_words_within_the_limits(bits, uses, power):
    settings = Settings(bits=bits, uses=uses, power=power, peak_db=4.0)
    for code in list_suitable_codes(settings, LinkTraits(is_coherent=False, axis=1j), faded=True):
        assert len(np.unique(code.symbols, axis=0)) == 2**bits
        np.testing.assert_allclose(build_codebook(code, settings)[:, 1:], code.symbols, atol=1e-5)
        if "distance 4" in code.name:
            squared = (
                compute_squared_distances(code.symbols, code.symbols)
                / np.abs(code.symbols).max() ** 2
            )
            assert np.sort(squared, axis=1)[:, 1].min() == pytest.approx(4, rel=1e-4)


def choose_code(link, **settings):
    trainer = SCHEME.build_baseline_trainer(
        Settings(**{"pilots": 0, "budget": 8192} | settings), link, None
    )
    for _ in range(2):
        trainer.run_round()
    return trainer.schedule.start_name


def apply_saturation(x):
    return 2 * x / (1 + 4 * np.abs(x) ** 4)


def quantise_to_one_bit(x, snr_db, rng):
    return from_iq(np.sign(to_iq(links.add_noise(x * np.exp(-0.5j), snr_db, rng))))


@pytest.mark.parametrize(
    ("link", "settings", "expected_text"),
    [
        (awgn(), {"snr_db": 4}, "Nordstrom-Robinson (16, 256, 6) on QPSK"),
        (rayleigh(), {"pilots": 1}, "non-coherent"),
        (create_noisy_link(lambda x: x.real), {"bits": 4, "uses": 2}, "PAM-4"),
        (links.flickering, {"bits": 2, "uses": 4}, "pulse-position"),
        (quantise_to_one_bit, {"bits": 2, "uses": 1, "snr_db": 6}, "turned"),
        (create_noisy_link(apply_saturation), {"bits": 2, "uses": 1, "snr_db": 6}, "backed off"),
    ],
)
def test_the_classical_code_is_chosen_and_tuned_for_the_link(link, settings, expected_text):
    name = choose_code(open_link(link), **settings)
    assert expected_text in name
    assert ("turned" in name or "backed off" in name) == (expected_text in ("turned", "backed off"))


def test_a_built_in_link_that_fades_every_symbol_gets_on_off_keying():
    settings, link = Settings(bits=2, uses=4, pilots=0), rayleigh(per_symbol=True)
    psk = build_exact_modem(build_codebook(list_candidates(2, 4)[0], settings), link, 10)
    verdict = run_evaluation(psk, link, settings, 10, blocks=4000).verdict
    assert verdict.outcome == "worse" and "pulse-position" in verdict.baseline


@pytest.mark.long
def test_baseline_receiver_gets_the_maximum_update_count_with_a_fixed_code():
    settings = Settings(bits=2, uses=1, pilots=0, snr_db=6.0, budget=512)
    qpsk = np.exp(0.5j * np.pi * np.arange(4))[:, None]
    trainer = SCHEME.build_baseline_trainer(
        settings, open_link(quantise_to_one_bit), Code("QPSK", qpsk)
    )
    updates = [trainer.run_round().step for _ in trainer.schedule.rounds]
    round_count = trainer.schedule.ddpg_round_count
    loops = sum(get_max_loop_count(index, round_count) for index in range(round_count))
    assert (
        updates[-3] - updates[1]
        >= loops * trainer.schedule.loops.step_multiplier * MAX_UPDATE_COUNT
    )
    np.testing.assert_allclose(trainer.schedule.modem.codebook, qpsk, atol=1e-6)


def test_baseline_receiver_batch_covers_every_message():
    settings = Settings(bits=8, uses=4, pilots=0, budget=1024)
    code = Code("QPSK", list_candidates(8, 4)[0].symbols)
    trainer = SCHEME.build_baseline_trainer(settings, open_link(links.jammed), code)
    trainer.run_round()
    loops = trainer.schedule.loops
    assert loops.batch_size // loops.repeat_count >= settings.message_count


def test_cached_receiver_is_reused_only_while_the_link_output_is_unchanged(tmp_path):
    gain, call_sizes, trained_codes = [1], [], []

    def rotate_blocks(x, snr_db, rng):
        call_sizes.append(len(x))
        return links.add_noise(gain[0] * x, snr_db, rng)

    def build_trainer(code, journal_directory):
        trained_codes.append(code)
        return SCHEME.build_baseline_trainer(settings, link, code, journal_directory)

    settings, link = Settings(bits=2, uses=1, pilots=0, budget=1024), open_link(rotate_blocks)
    cache = BaselineCache(link, build_trainer, tmp_path)
    for gain[0], should_train in [(1, True), (1, False), (np.exp(1j), True), (np.exp(1j), False)]:
        call_sizes.clear(), trained_codes.clear()
        modem = SCHEME.build_modem(cache.get_networks(None)[1], settings)
        assert bool(trained_codes) == should_train and sum(call_sizes) <= 1024
        assert modem.decode(gain[0] * modem.codebook).tolist() == [0, 1, 2, 3]


USER_MODEM_SOURCE = """
import numpy as np

class Scrambled:
    '''QPSK, one bit per symbol, behind a scrambler whose two ends must stay synchronised.'''

    def __init__(self):
        self.sending, self.receiving = np.random.default_rng(1), np.random.default_rng(1)

    def encode(self, messages):
        scrambled = messages ^ self.sending.integers(256, size=len(messages))
        return np.pad(1.0 - 2 * (scrambled[:, None] >> np.arange(8) & 1), [(0, 0), (1, 0)])

    def decode(self, received):
        scrambled = (received[:, 1:].real < 0) @ 2 ** np.arange(8)
        return scrambled ^ self.receiving.integers(256, size=len(received))
"""


def test_user_modems_are_measured_as_baselines(stored_run):
    Path("own.py").write_text(USER_MODEM_SOURCE)
    np.save("codebook.npy", list_candidates(8, 8, "block")[0].symbols)
    command = "evaluate demo --channel awgn --snr-db 2,4 --no-baselines --json --precision 0.03"
    outcome = CliRunner().invoke(
        main, f"{command} --against own.py:Scrambled --against codebook.npy"
    )
    result = json.loads(outcome.stdout)
    own, codebook = result["baselines"]
    assert (own["code"], own["receiver"]) == ("own.py:Scrambled", "own")
    for point in own["points"]:
        bit_errors = ndtr(-((2 * 10 ** (point["snr_db"] / 10)) ** 0.5))
        assert point["bler"] == pytest.approx(1 - (1 - bit_errors) ** 8, rel=0.1)
    assert codebook["points"][1]["bler"] == pytest.approx(0.00424, rel=0.1)
    assert (
        result["verdict"]["outcome"] == "worse" and "codebook.npy" in result["verdict"]["baseline"]
    )
