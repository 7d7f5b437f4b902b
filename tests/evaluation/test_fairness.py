"""Modems meet the same link state, repeated noise is rejected, and context is not scored."""

import itertools

import numpy as np
import pytest
from scipy.signal import lfilter

from e2e_keras.channels import repeated_noise
from e2e_keras.channels.fading import awgn
from e2e_keras.channels.link import Link
from e2e_keras.channels.metered import MeteredLink
from e2e_keras.channels.noise import draw_complex_noise
from e2e_keras.core import statistics
from e2e_keras.errors import LinkError, UserError
from e2e_keras.evaluation import measure
from e2e_keras.evaluation.bler.metric import VERDICT_BLOCKS, BlerMetric
from e2e_keras.evaluation.metric import MeasurementSpec
from e2e_keras.evaluation.results import Curve
from e2e_keras.evaluation.verdict import decide_verdict
from e2e_keras.settings import Settings
from e2e_keras.transceivers.base import Decisions, Transceiver
from tests.evaluation.helpers import create_plan, run_evaluation

SEED = 0
SETTINGS = Settings(bits=2, uses=1, pilots=0, snr_db=7)


class Qpsk(Transceiver):
    bits = 2
    length = received_length = 1

    def __init__(self, level_db=0.0, context=0):
        self.codebook = np.complex64(10 ** (level_db / 20) / 2**0.5) * np.array(
            [[1 + 1j], [-1 + 1j], [1 - 1j], [-1 - 1j]], np.complex64
        )
        self.context = context

    def encode(self, messages):
        return self.codebook[messages]

    def llr(self, received):
        return np.hstack([received.imag, received.real])

    def decide(self, received):
        messages = (received[:, 0].real < 0) + 2 * (received[:, 0].imag < 0)
        return Decisions(messages.astype(np.int32), np.ones(len(received)))

    def decode_soft(self, received):
        raise NotImplementedError


class ScriptedLink(Link):
    """`transform(x, rng, clock)`, where `clock` [batch, 1] numbers the blocks since opening."""

    def __init__(self, transform, seed=None):
        self.transform, self.calls, self.clock = transform, [], 0
        self.private_rng = None if seed is None else np.random.default_rng([SEED, seed])

    def transmit(self, blocks, snr_db, seed):
        clock = self.clock + np.arange(len(blocks))[:, None]
        self.clock += len(blocks)
        self.calls.append((len(blocks), abs(blocks[0, 0])))
        return self.transform(blocks, self.private_rng or np.random.default_rng(seed), clock)


def sample_noise(x, rng):
    return 0.45 * draw_complex_noise(rng, x.shape)


def add_noise(x, rng, clock):
    return x + sample_noise(x, rng)


def create_gain_function(kind, seed):
    """The link's amplitude for each block, given its generator and clock."""
    fades = np.abs(draw_complex_noise(np.random.default_rng([SEED, seed, 1]), (1024,)))
    return {
        "steady": lambda rng, clock: 1,
        # A drift of 0.3 dB per million blocks, scaled to a short evaluation.
        "losing": lambda rng, clock: 10 ** (-3 * clock / 8192 / 20),
        "gaining": lambda rng, clock: 10 ** ((3 * clock / 8192 - 3) / 20),
        "a fade a call": lambda rng, clock: np.abs(draw_complex_noise(rng, (1,))),
        "lasting fades": lambda rng, clock: fades[clock // 3000],
    }[kind]


def compare_modems(link, modems, seed, blocks=None, precision=None):
    spec = MeasurementSpec(7.0, blocks or VERDICT_BLOCKS // 4, precision, 1000 * SEED + seed)
    points = BlerMetric().measure_modems(modems, MeteredLink(link), spec)
    learned, *baselines = (Curve("", "", [point]) for point in points)
    return decide_verdict(BlerMetric(), learned, baselines, [], 7), points


def collect_outcomes(kind, level_db, trials, blocks=None, **limits):
    results = []
    for seed in range(trials):
        gain = create_gain_function(kind, seed)
        # The link has its private_rng generator, so that common seeds cannot cause the tie.
        link = ScriptedLink(
            lambda x, rng, clock, g=gain: g(rng, clock) * x + sample_noise(x, rng), seed
        )
        results.append(
            compare_modems(link, [Qpsk(), Qpsk(level_db)], seed, blocks=blocks, **limits)[0].outcome
        )
    return np.array(results)


KINDS = ["steady", "losing", "gaining", "a fade a call", "lasting fades"]


@pytest.mark.parametrize("kind", KINDS)
def test_identical_modems_tie(kind):
    fixed, early_stopped = (
        collect_outcomes(kind, 0, 60, 4096),
        collect_outcomes(kind, 0, 15, precision=0.3),
    )
    assert np.mean(np.append(fixed, early_stopped) == "tied") >= 0.93


@pytest.mark.parametrize(
    ("kind", "level_db", "blocks"),
    [("steady", 1, 2**15), ("gaining", 4, 4096), ("a fade a call", 5, 2**16)],
)
def test_a_real_difference_is_found(kind, level_db, blocks):
    assert set(collect_outcomes(kind, -level_db, 2, blocks)) == {"better"}


def test_modems_alternate_in_random_order_and_stop_together():
    link, levels = ScriptedLink(add_noise), [0, -6, -12]
    _, points = compare_modems(link, [Qpsk(level) for level in levels], 0, precision=0.05)
    assert len({point.blocks for point in points}) == 1
    assert max(point.precision for point in points) <= 0.05
    orders = np.round([20 * np.log10(level) for _, level in link.calls]).reshape(-1, 3)
    assert len(orders) >= 64
    assert {tuple(turn) for turn in orders} == set(itertools.permutations(levels))


@pytest.mark.parametrize("groups", [32, 128])
@pytest.mark.parametrize("errors", [1, 2, 3])
def test_few_errors_give_a_near_binomial_interval(groups, errors):
    blocks = np.array([len(part) for part in np.array_split(range(10_534), groups)], float)
    totals = np.zeros(groups)
    totals[5 : 5 + 7 * errors : 7] = 1
    rate, exact = (
        statistics.estimate_event_rate(totals, blocks),
        statistics.estimate_binomial_rate(errors, 10_534),
    )
    assert exact.low / 5 < rate.low <= exact.low * (1 + 1e-9)  # they may be equal but for rounding
    assert exact.high * (1 - 1e-9) <= rate.high < 4 * exact.high
    assert rate.low >= 0.025 * rate.value


def sample_frozen_noise(x):
    return sample_noise(x, np.random.default_rng(SEED))


def create_noise_pool(size):
    return 0.45 * draw_complex_noise(np.random.default_rng(SEED), (size,))


def apply_fading(x, rng):
    return draw_complex_noise(rng, (len(x), 1)) * x


def apply_filter(x):
    return lfilter([1, 0.5j], [1, -0.6], x.ravel()).reshape(x.shape)


def get_sample_indices(x, clock):
    return clock * x.shape[1] + np.arange(x.shape[1])


POOL, BUFFER = create_noise_pool(4096), create_noise_pool(50_000)
REPEATING = {
    "restarted": lambda x, rng, clock: x + sample_frozen_noise(x),
    "real": lambda x, rng, clock: (x + sample_frozen_noise(x)).real,
    "memory": lambda x, rng, clock: apply_filter(apply_fading(x, rng) + sample_frozen_noise(x)),
    "new fades": lambda x, rng, clock: apply_fading(x, rng) + sample_frozen_noise(x),
    "scaled to the signal": lambda x, rng, clock: x + np.abs(x).mean() * sample_frozen_noise(x),
    "one bit": lambda x, rng, clock: np.sign((x + sample_frozen_noise(x)).real),
    "pool": lambda x, rng, clock: apply_fading(x, rng) + rng.choice(POOL, x.shape),
    "real pool": lambda x, rng, clock: (apply_filter(x) + rng.choice(POOL, x.shape)).real,
    "buffer": lambda x, rng, clock: (
        apply_fading(x, rng) + POOL[get_sample_indices(x, clock) % 3001]
    ),
}
FRESH = {
    "noiseless": lambda x, rng, clock: x,
    "noiseless memory": lambda x, rng, clock: apply_filter(x),
    "noiseless offset": lambda x, rng, clock: (
        x * np.exp(0.1j * get_sample_indices(x, clock - clock[0]))
    ),
    "noiseless slips": lambda x, rng, clock: x * 1j ** rng.integers(4, size=(len(x), 1)),
    "one bit": lambda x, rng, clock: np.sign((apply_fading(x, rng) + sample_noise(x, rng)).real),
    "ten bits": lambda x, rng, clock: np.round(512 * add_noise(x, rng, clock).real),
    "rotated levels": lambda x, rng, clock: np.round(32 * add_noise(x, rng, clock)) * 1j**0.3,
    "magnitudes": lambda x, rng, clock: np.abs(np.round(64 * add_noise(x, rng, clock))),
    "normalised": lambda x, rng, clock: x / np.abs(x).mean() + sample_noise(x, rng),
}


def check_noise(transform, blocks):
    link, rng = ScriptedLink(transform, 1), np.random.default_rng(SEED)
    try:
        repeated_noise.check_block_noise(
            lambda x: link.transmit_checked(x, 0, (0, 0)), draw_complex_noise(rng, (9,)), blocks
        )
    finally:
        assert link.clock == repeated_noise.round_check_size(blocks) <= blocks


@pytest.mark.parametrize("name", REPEATING)
def test_repeated_noise_is_refused(name):
    pooled = "pool" in name or "buffer" in name
    for blocks in [1024] if pooled else [64, 1024]:
        with pytest.raises(LinkError, match="stored pool" if pooled else "every call"):
            check_noise(REPEATING[name], blocks)


@pytest.mark.parametrize("name", FRESH)
def test_fresh_noise_and_no_noise_pass(name):
    for blocks in (64, 203, 1024):
        check_noise(FRESH[name], blocks)


@pytest.mark.parametrize(
    "transform", [REPEATING["restarted"], lambda x, rng, clock: x + BUFFER[clock % len(BUFFER)]]
)
def test_measuring_stops_on_repeated_noise(transform):
    with pytest.raises(LinkError, match="noise repeats") as caught:
        measure(Qpsk(), ScriptedLink(transform), 7, precision=0.01, seed=SEED)
    assert "\n" not in str(caught.value)
    with pytest.raises(LinkError, match="noise repeats"):
        run_evaluation(Qpsk(), ScriptedLink(transform), SETTINGS, 7, baselines=False)


@pytest.mark.parametrize("context", [0, 3])
@pytest.mark.parametrize("limits", [{"blocks": 1001}, {"blocks": 1}, {}], ids=str)
def test_every_block_is_counted_and_capped(context, limits):
    link, limits = ScriptedLink(add_noise), {"max_blocks": 2000, "baselines": False, **limits}
    result = run_evaluation(Qpsk(context=context), link, SETTINGS, 7, **limits)
    planned = create_plan(link, SETTINGS, 7, context=context, **limits).total_blocks
    assert result.point.blocks < result.blocks_sent == link.clock <= planned <= 2000
    assert result.point.blocks == limits.get("blocks", result.point.blocks)


class CircularQpsk(Qpsk):
    """For a link that delays by two blocks, so it is correct only on a whole call, in order."""

    def decide(self, received):
        return super().decide(np.roll(received, -2, axis=0))


@pytest.mark.parametrize("precision", [None, 0.05])
def test_context_is_sent_but_not_scored(precision):
    def count_errors(context):
        link, sent = ScriptedLink(lambda x, rng, clock: np.pad(x, [(2, 0), (0, 0)])[:-2]), []
        options = {"max_blocks": 3000, "precision": precision, "on_sent": sent.append}
        point = measure(CircularQpsk(context=context), link, 7, confidence=True, **options)
        assert sum(sent) == link.clock
        assert link.clock <= 3000 if precision else point.blocks == 3000
        return point.errors + point.sure_errors

    assert count_errors(2) == 0 < count_errors(1)


def test_context_on_a_built_in_link_and_one_that_cannot_fit():
    sent = []
    point = measure(Qpsk(context=2), awgn(), 7, max_blocks=9, precision=None, on_sent=sent.append)
    assert (point.blocks, sum(sent)) == (9, 13)
    with pytest.raises(UserError, match="over 4 blocks"):
        measure(Qpsk(context=2), awgn(), 7, max_blocks=4)


@pytest.mark.parametrize("perturbation", ["fresh noise", "a new phase"])
def test_restarted_noise_is_detected_in_perturbed_outputs(perturbation):
    fresh = np.random.default_rng(1)

    def send_blocks(x):
        y = x + draw_complex_noise(np.random.default_rng(0), x.shape)
        if perturbation == "a new phase":
            return y * np.exp(2j * np.pi * fresh.random())
        return y + 0.1 * draw_complex_noise(fresh, x.shape)

    with pytest.raises(LinkError, match="same noise"):
        repeated_noise.check_block_noise(send_blocks, np.ones(8, np.complex64), 64)
