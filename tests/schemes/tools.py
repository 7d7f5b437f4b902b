"""What the tests of the trainers share."""

from benchmarks import links
from e2e_keras.schemes import get_scheme


def build_trainer(settings, link, **options):
    return get_scheme(settings).build_trainer(settings, link, **options)


def finish_training(trainer):
    """Returns the progress of each remaining round."""
    return [trainer.run_round() for _ in iter(lambda: trainer.is_finished, True)]


class MutableLink:
    """Gaussian noise at 5 dB, after a `fault` that a test sets once the surrogate is fitted."""

    def __init__(self):
        self.fault = lambda x, rng: x

    def __call__(self, x, rng):
        return links.add_noise(self.fault(x, rng), 5, rng)


def add_noise_above_real_axis(x, rng):
    return x + 4 * (x.imag > 0) * rng.normal(size=x.shape)
