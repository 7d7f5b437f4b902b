"""Call the evaluation with the evaluator of the settings' scheme, and options as keywords."""

from dataclasses import fields

import numpy as np

from e2e_keras.evaluation.comparison import evaluate_modem
from e2e_keras.evaluation.evaluator import EvaluationJob
from e2e_keras.evaluation.options import EvaluationOptions
from e2e_keras.evaluation.planning import plan_evaluation
from e2e_keras.evaluation.user_modem import open_user_baseline
from e2e_keras.schemes import get_scheme


def create_job(link, settings, snrs, train_receiver=None, **keywords):
    names = [each.name for each in fields(EvaluationOptions) if each.name in keywords]
    options = EvaluationOptions(snrs, **{name: keywords.pop(name) for name in names})
    evaluator = get_scheme(settings).evaluator
    return EvaluationJob(evaluator, link, settings, options, train_receiver, **keywords)


def run_evaluation(modem, link, settings, snrs=None, on_planned=lambda text: None, **keywords):
    return evaluate_modem(modem, create_job(link, settings, snrs, **keywords), on_planned)


def create_plan(link, settings, snrs=None, context=0, **keywords):
    return plan_evaluation(create_job(link, settings, snrs, **keywords), context)


def open_baseline(spec, settings, output_shape=None):
    modem_type = get_scheme(settings).evaluator.user_modem_type
    return open_user_baseline(spec, modem_type, settings, output_shape)


class GrayQpsk:
    """A user's modem for both schemes. Its LLRs are exact on AWGN at `snr_db`."""

    def __init__(self, snr_db=4):
        self.llr_scale = 2**1.5 * 10 ** (snr_db / 10)

    def encode(self, messages):
        symbols = ((1 - 2 * (messages >> 1)) + 1j * (1 - 2 * (messages & 1))) / 2**0.5
        return symbols.reshape(len(messages), -1)

    def decode(self, received):
        return 2 * (received[:, 0].real < 0) + (received[:, 0].imag < 0)

    def llr(self, received):
        return self.llr_scale * np.stack([received.real, received.imag], -1)
