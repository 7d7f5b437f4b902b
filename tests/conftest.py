from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

from e2e_keras.core.gaussian import Gaussians
from e2e_keras.core.units import compute_noise_variance, to_iq
from e2e_keras.runs.directory import Run
from e2e_keras.settings import Settings


@pytest.fixture(scope="session")
def shared():
    """Public data and reference links, kept beside the checkout."""
    directory = Path(__file__).resolve().parents[2] / "shared"
    if not directory.is_dir():
        pytest.skip("needs the shared folder beside the checkout")
    return directory


@pytest.fixture(scope="session")
def transceiver():
    """The default shape: a random codebook, and its exact receiver for Rayleigh fading at 10 dB."""
    from e2e_keras.models.codebook import compute_codebook, draw_random_symbols
    from e2e_keras.schemes.block.modems.learned import LearnedBlockTransceiver
    from e2e_keras.schemes.block.networks.receiver import Scaling, build_matched_receiver
    from e2e_keras.schemes.block.networks.transmitter import build_transmitter

    settings = Settings()
    transmitter = build_transmitter(settings, draw_random_symbols(settings, "fixture"))
    codebook = compute_codebook(transmitter, settings.bits)
    fades = to_iq(np.stack([codebook, 1j * codebook], 1)).reshape(len(codebook), 2, -1) / 2**0.5
    zeros = np.zeros_like(fades[:, 0])
    gaussians = Gaussians(zeros, fades, zeros + compute_noise_variance(settings.snr_db) / 2)
    return LearnedBlockTransceiver(
        transmitter, build_matched_receiver(gaussians, Scaling()), settings.bits
    )


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    """An empty working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def stored_run(transceiver, workdir):
    """A working directory that holds `transceiver` as the finished run "demo", not yet exported."""
    from e2e_keras.runs.store import save_models

    run = Run.create("demo", Settings())
    save_models(run.folder, transmitter=transceiver.transmitter, receiver=transceiver.receiver)
    stage = {"step": 0, "blocks_sent": 0, "seconds": 0.0, "bler": None, "scalars": {}}
    run.save_training_record(transceiver.codebook, [stage], [])
    return run


@pytest.fixture(scope="session")
def frame_run(tmp_path_factory, worker_id):
    """The briefly trained run "frames": 64 messages of 2 bits through an amplifier with echoes.

    It is shared, so copy `frame_run.folder` before changing anything in it.
    """
    from e2e_keras import experiment
    from e2e_keras.channels.open import open_link
    from e2e_keras.schemes.single_carrier.training import tuning

    channel = "benchmarks.stream_links:ringing"
    settings = Settings(channel, bits=2, uses=1, pilots=1, frame=64, snr_db=8, budget=1024)
    own = tmp_path_factory.getbasetemp()
    root = (own if worker_id == "master" else own.parent) / "trained" / "runs"
    with FileLock(root.parent / "lock"):  # the first worker to need it trains it for all
        if not root.exists():
            with pytest.MonkeyPatch.context() as patch, open_link(channel) as link:
                patch.setattr(tuning, "LOOP_UPDATE_COUNT", 30)
                experiment.run_training(Run.create("frames", settings, root), link)
    return Run.open("frames", root)
