"""The constants that were tuned for short blocks, each with its reason."""

import math

from e2e_keras.settings import Settings

# Blocks sent.
MIN_BUDGET = 512  # blocks; fewer cannot fit a surrogate and test the result too
MAX_SAMPLE_COUNT = 2**26  # received and kept in memory, so a long output lowers the budget
FIRST_BLOCK_COUNT = 1024  # enough for a linear filter, which already gives a usable modem
PROJECTION_BLOCK_COUNT = 4096  # a long output needs more, to show its signal subspace
MAX_SURVEY_BLOCK_COUNT = 20_480  # at 8 bits or fewer; more do not improve the surrogate
MIN_BLOCK_COUNT = 12  # a smaller batch is not sent
EXPLORATION = 0.2  # deviation per axis: a little under the noise that the learning rates suit

# Updates.
MIN_LATENT_COUNT = 40_000  # beyond this many real blocks, the oldest give no latents
SURROGATE_BLOCK_WEIGHT = 4000  # the number of real blocks that weigh as much as the surrogate
BATCH_SIZE = 512  # simulated blocks in an update; small alphabets get half
SMALL_ALPHABET = 64  # messages; a batch then holds many blocks of each, and the receiver is cheap
MAX_REPEAT_COUNT = 8  # of a codeword in a batch, with different noise and one surrogate pass
REPLAY_BATCH_SIZE = 128  # real blocks in an update, for the critic and the receiver
BLOCKS_PER_WEIGHT = 0.5  # real blocks for each of the receiver's weights, that get half of its loss
ACTOR_RATE, CRITIC_RATE, RECEIVER_RATE = 1e-2, 3e-3, 5e-3  # Adam's, tuned on the reference links
NOMINAL_DEVIATION = 0.3  # of standardised noise, for which the learning rates were chosen
MAX_UPDATE_COUNT, MIN_UPDATE_COUNT = 500, 50  # in a compiled loop, which should take about 1 s
LOOP_COST = MAX_UPDATE_COUNT * 256 * 300  # multiply-adds per simulated block, over a loop
MIN_ROUND_COUNT, MAX_ROUND_COUNT = 4, 12  # of DDPG; each costs a refit of the surrogate
CONVERGENCE_RATIO = 0.985  # a round ends when two loops leave more than this share of the loss

# Rare errors give weak gradients, so simulated noise is raised until the BLER has these values.
DDPG_BLER, FINAL_BLER = 0.05, 0.003
RANKING_BLER = 0.03  # for ranking the starting codes

# Decisions.
TEST_BLOCK_COUNT = 16_384  # for a comparison; more would cost time and change no decision
MIN_REWARD = -5.0  # nats; one block with a lower reward would decide a comparison by itself
FINALIST_COUNT = 3  # starting codes whose blocks are sent, so that the surrogate holds for each
INIT_LOSS_FACTOR = 0.9  # the user asked for --init, so another start must be clearly better
# (Real blocks' share of the loss, learning rate scale): many blocks suit the first, few the second.
FINE_TUNING_STAGES = ((0.9, 1.0), (0.3, 0.2))

# Calibration.
LOGIT_SCALE_RANGE = (0.1, 10)  # bounded, since without errors there is no optimum
MIN_NOISE_DIMENSIONS = 4  # real ones; fewer give too noisy an estimate of the noise level
MAX_NOISE_ESTIMATION_COST = 1.06  # the factor by which it may raise the loss at the training SNR


def get_default_budget(settings: Settings) -> int:
    """Blocks: enough to measure the surrogate's errors around each codeword."""
    return max(65_536, 64 * settings.message_count)


def get_repeat_count(settings: Settings) -> int:
    """Fewer above 8 bits, so that a loop of updates still reaches nearly every codeword."""
    return max(MAX_REPEAT_COUNT >> max(settings.bits - 8, 0), 1)


def get_ddpg_round_count(settings: Settings, budget: int) -> int:
    """One more for each doubling of the blocks for each weight of the actor.

    Real rewards move the actor only a little in a round, so a large budget needs many.
    """
    doubling_count = int(math.log2(budget / (2 * settings.message_count * settings.uses)))
    return min(max(doubling_count, MIN_ROUND_COUNT), MAX_ROUND_COUNT)


def get_max_loop_count(index: int, round_count: int) -> int:
    """In DDPG round `index`. The first moves furthest, and the last only converges."""
    return 10 if index == 0 else 4 if index == round_count - 1 else max(10 // (round_count - 2), 3)


def get_target_bler(index: int, round_count: int) -> float:
    """Raised noise moves the best codebook, so with many rounds it soon falls to the true noise."""
    return max(DDPG_BLER * (MIN_ROUND_COUNT / round_count) ** index, FINAL_BLER)
