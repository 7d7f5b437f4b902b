"""The constants that were tuned for single-carrier frames, each with its reason."""

from e2e_keras.schemes.single_carrier.networks.profile import ChannelProfile
from e2e_keras.settings import Settings

# Frames sent.
DEFAULT_SYMBOL_COUNT, MIN_SYMBOL_COUNT = 2**19, 2**14  # fewer symbols cannot fit a surrogate
DEFAULT_FRAME_COUNT, MIN_FRAME_COUNT = 128, 64  # a link may draw its gain only once per frame
TEST_DIVISOR, MAX_TEST_MESSAGE_COUNT = 16, 2**16  # a GMI is then known to about ±0.01 bit
# Shares of the training budget that have been sent by the end of each stage.
SURVEY_SHARE, DDPG_SHARE, COMPARISON_SHARE = 0.1, 0.64, 0.7
DDPG_ROUND_COUNT = 6
FIRST_EXPLORATION, LAST_EXPLORATION = 0.2, 0.05  # deviation on each axis
MEASUREMENT_DIVISOR = 6  # one frame in this many has no exploration, to measure the modem
MIN_BATCH_FRAME_COUNT = 2  # for a standard error

# Updates.
BATCH_MESSAGE_COUNT = 1024
REPLAY_MESSAGE_COUNT = 64  # real ones in an update, for the critic
LOOP_UPDATE_COUNT = 250  # in one compiled loop
ACTOR_RATE, CRITIC_RATE, RECEIVER_RATE = 7e-3, 3e-3, 1e-2  # Adam's
PRECODER_UPDATE_COUNT = 250  # per loop, that a precoder needs to average out the full rate's noise
GRADIENT_CLIP_NORM = 1.0  # against rare deep fades
FIRST_FIT_LOOP_COUNT, REFIT_LOOP_COUNT = 4, 1  # of the surrogate's fit
MIN_UNREGULARISED_MESSAGE_COUNT = 2**15  # real messages; with fewer, the fit is regularised
TRIAL_LOOP_COUNT, ROUND_LOOP_COUNT, LAST_ROUND_LOOP_COUNT = 2, 4, 10  # of DDPG
FINE_TUNING_LOOP_COUNT = 4
FINE_TUNING_RATE_SCALE = 0.1  # the receiver has nearly converged by then
LATENT_BATCH_COUNT = 64  # of real segments, whose gains and noise are reused
FINALIST_COUNT = 2  # constellations that get a trial of DDPG before one is chosen
TEST_BATCH_COUNT = 32  # for a comparison on the surrogate
ROLLBACK_GAP = 0.015  # nats per message that the previous modem must lead by, on the surrogate


def get_default_budget(settings: Settings) -> int:
    """In frames."""
    return max(DEFAULT_SYMBOL_COUNT // settings.length, DEFAULT_FRAME_COUNT)


def get_min_budget(settings: Settings) -> int:
    return max(MIN_SYMBOL_COUNT // settings.length, MIN_FRAME_COUNT)


def get_test_frame_count(settings: Settings, budget: int) -> int:
    max_count = max(MAX_TEST_MESSAGE_COUNT // settings.frame, MIN_FRAME_COUNT)
    return min(budget // TEST_DIVISOR, max_count)


def get_segment_length(settings: Settings, profile: ChannelProfile) -> int:
    """The number of messages in a training segment.

    Short segments give a batch more fades. Long ones have fewer messages near their ends.
    """
    received = profile.get_received_slice(settings)
    length = max(256 if profile.memory else 64, 16 * profile.memory // settings.uses)
    return min(length, BATCH_MESSAGE_COUNT, received.stop - received.start)


def get_exploration(index: int) -> float:
    """In round `index` of DDPG."""
    ratio = LAST_EXPLORATION / FIRST_EXPLORATION
    return FIRST_EXPLORATION * ratio ** (index / (DDPG_ROUND_COUNT - 1))


def get_actor_rate(profile: ChannelProfile, update_count: int) -> float:
    """Adam's, with `update_count` updates in a loop."""
    return ACTOR_RATE * (min(update_count / PRECODER_UPDATE_COUNT, 1) if profile.memory else 1)


def get_update_count(settings: Settings, profile: ChannelProfile) -> int:
    """In one loop. Large shapes get fewer, to keep training short."""
    cost = settings.message_count * (settings.uses + 4) * (1 + 2 * profile.fades)
    return max(min(LOOP_UPDATE_COUNT, LOOP_UPDATE_COUNT * 2048 // cost), LOOP_UPDATE_COUNT // 10)
