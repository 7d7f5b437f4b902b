"""Our transmitter and receiver, untrained, for the trainers that the default is compared with."""

from e2e_keras.channels.link import Link
from e2e_keras.models.codebook import draw_random_symbols
from e2e_keras.models.pair import ModemNetworks
from e2e_keras.schemes.block.networks.receiver import Scaling, build_receiver
from e2e_keras.schemes.block.networks.transmitter import build_transmitter
from e2e_keras.settings import Settings


def is_flat_fading(link: Link) -> bool:
    """Whether a built-in link has one fade per block. These baselines get this hint for free."""
    known = link.statistics
    return known is not None and known.taps == 1 and not known.per_symbol


def get_receiver_rate(link: Link) -> float:
    return 2e-2 if is_flat_fading(link) else 5e-3


def build_networks(settings: Settings, link: Link, length: int, scaling: Scaling) -> ModemNetworks:
    """On a flat link, rank 2 holds the optimal detector and trains fastest."""
    flat = is_flat_fading(link)
    return ModemNetworks(
        build_transmitter(settings, draw_random_symbols(settings, "transmitter")),
        build_receiver(
            settings.message_count,
            length,
            scaling,
            rank=2 if flat else 6,
            own_noise=not flat,
            flexible=not flat,
            seed=settings.seed,
        ),
    )
