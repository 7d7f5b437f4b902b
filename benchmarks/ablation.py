"""The short-block schedule with a part removed. Each resumes from the full trainer's state."""

from e2e_keras.schemes.block.training.real_rewards import RealRewardPolicy
from e2e_keras.schemes.block.training.receiver_optimizer import ReceiverOptimizer
from e2e_keras.schemes.block.training.schedule import BlockSchedule
from e2e_keras.schemes.block.training.updates import BlockUpdateLoops


class NoRealRewards(RealRewardPolicy):
    def test_surrogate(self, scorer, blocks, rng):
        return {}

    def select_trust(self, loops, held_out, rng):
        return 0.0


class SurrogateOnlySchedule(BlockSchedule):
    """Real blocks only fit the surrogate. No real reward reaches the actor or the receiver."""

    def set_state(self, record, arrays):
        self.policy = NoRealRewards()
        super().set_state(record, arrays)

    def select_modem(self, batch):
        super().select_modem(None)


class OnlyRealRewards(RealRewardPolicy):
    def test_surrogate(self, scorer, blocks, rng):
        self.has_model_mismatch = self.has_trained_receiver = True
        return {}

    def uses_closed_form(self, modem):
        return False

    def select_trust(self, loops, held_out, rng):
        return 1.0

    def select_real_share(self, modem, replay):
        return 1.0


class RealBlockOptimizer(ReceiverOptimizer):
    def run_loop(self, replay, real_share, rate_schedule):
        super().run_loop(replay, 1.0, rate_schedule)


class RealRewardsOnlySchedule(BlockSchedule):
    """Plain DDPG with a linear critic. The surrogate only chose the start and the step sizes."""

    def set_state(self, record, arrays):
        self.policy = OnlyRealRewards()
        super().set_state(record, arrays)
        self.modem.is_gaussian = False  # so that real blocks reach the receiver
        self.loops = BlockUpdateLoops(self.loops.scorer, self.loops.repeat_count, False)
        self.optimizer = RealBlockOptimizer(self.context, self.collector, self.loops, self.policy)

    def refit_surrogate(self, batch):
        self.policy.test_surrogate(self.loops.scorer, batch, None)
