"""The thresholds of the statistical tests on real blocks. Those in standard errors end in _Z."""

# A more general model is tried several times on each link, and costs little if wrongly chosen.
GENERAL_MODEL_Z = 2.5
# Six statistics are tested. After a false alarm, the receiver loses its closed form.
NON_GAUSSIAN_Z = 4.0
# Noise is not Gaussian if its largest sample, over all the blocks, is less likely than this.
OUTLIER_PROBABILITY = 1e-5
# With many blocks, a smaller skew or excess kurtosis is significant but negligible.
MIN_MOMENT_EXCESS = 0.03
# Thousands of correlations are tested, so false alarms must be very rare.
CORRELATION_Z = 6.0
# A frame's paths are searched for at hundreds of lags, but its gain is tested for fading once.
PATH_Z, FADING_Z = 5.0, 4.0
# Thousands of frequency bins are searched, but a false detection only adds a little noise.
OCCUPIED_BIN_Z = 3.0
# The surrogate is tested in every round. After a mismatch, the lower threshold applies.
MODEL_MISMATCH_Z, REPEATED_MISMATCH_Z = 4.0, 2.0
# With many blocks, a gap below this fraction of the reward is significant but negligible.
MIN_MISMATCH_GAP = 0.1
# The critic's fitted slope is tested in every loop. A false detection is scaled down.
CRITIC_SLOPE_Z = 3.0
# The margin at which real error counts select the final modem; higher if the link is Gaussian.
MODEM_SELECTION_Z, GAUSSIAN_MODEM_SELECTION_Z = 1.5, 2.5
# A round on frames is reverted if the reward drops. Its error is estimated from few frames.
REWARD_DROP_Z = 4.0
# A receiver trained on real blocks is kept if it is better by this much on held-out ones.
RECEIVER_IMPROVEMENT_Z = 1.5
