#!/usr/bin/python3
"""A GNU Radio flowgraph that e2e-keras can train through. Run it with GNU Radio's own Python.

    /usr/bin/python3 examples/flowgraph.py --samples-per-symbol 4 --snr-db 14
    e2e-keras train --channel zmq --samples-per-symbol 4 --snr-db 14 \\
        --bits 4 --uses 1 --pilots 0 --frame 1024              (in another terminal)

It then passes shaped samples with a frequency offset and a clock offset, as two radios would.
Without --samples-per-symbol it passes bare symbols, and both offsets are off.
With --play, it passes one cf32 recording through the same blocks and ends.
"""

import argparse
import signal
from pathlib import Path

from gnuradio import analog, blocks, channels, gr, zeromq

ITEM_SIZE = gr.sizeof_gr_complex
SOURCE_TIMEOUT_MS = 1000  # with the default of 100, the first batch after a pause is slow
FLUSH_SAMPLES = 2**17  # zeros after a recording, which fill a transmitter's last buffer
MAX_LATENCY_SAMPLES = 2**22  # extra samples recorded from a radio, whose output never ends


def connect_link(graph, source, sink, options):
    """Everything between `source` and `sink` is the link: put your own blocks here.

    With radios, the graph falls into two halves at one sample rate, and needs no filters.
    The factor of 0.25 is also the scale of the integer files that `send` writes:

        graph.connect(source, blocks.multiply_const_cc(0.25), soapy_or_uhd_sink)
        graph.connect(soapy_or_uhd_source, sink)
    """
    # The matched filter sums a symbol's samples, so each may have that much more noise.
    voltage = options.samples_per_symbol**0.5 * 10 ** (-options.snr_db / 20)
    model = channels.channel_model(
        noise_voltage=0.0 if options.fresh_noise else voltage,
        frequency_offset=options.frequency_offset,
        epsilon=1 + options.clock_ppm * 1e-6,
        taps=options.taps,
        noise_seed=options.seed,
    )
    if options.fresh_noise:
        add, noise = (
            blocks.add_cc(),
            analog.noise_source_c(analog.GR_GAUSSIAN, voltage, options.seed),
        )
        graph.connect(source, model, add, sink)
        graph.connect(noise, (add, 1))
    else:
        graph.connect(source, model, sink)


def serve_link(options):
    graph = gr.top_block()
    source = zeromq.pull_source(ITEM_SIZE, 1, options.send, SOURCE_TIMEOUT_MS, False)  # connects
    sink = zeromq.push_sink(ITEM_SIZE, 1, options.receive, 100, False)  # binds
    connect_link(graph, source, sink, options)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    print(f"Ready: --channel zmq:send={options.send},receive={options.receive}", flush=True)
    graph.run()


def play_recording(sent, received, options):
    sample_count = sent.stat().st_size // ITEM_SIZE
    graph = gr.top_block()
    padded = blocks.stream_mux(ITEM_SIZE, [sample_count, FLUSH_SAMPLES])
    source = blocks.head(ITEM_SIZE, sample_count + FLUSH_SAMPLES)
    sink = blocks.head(ITEM_SIZE, sample_count + FLUSH_SAMPLES + MAX_LATENCY_SAMPLES)
    graph.connect(blocks.file_source(ITEM_SIZE, str(sent), True), padded, source)
    graph.connect(blocks.null_source(ITEM_SIZE), (padded, 1))
    graph.connect(sink, blocks.file_sink(ITEM_SIZE, str(received)))
    connect_link(graph, source, sink, options)
    graph.run()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--snr-db", type=float, default=10.0, help="Es/N0 of a signal of unit power (default 10)")
    add(
        "--fresh-noise",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="use a Noise Source (the default), not channel_model's repeating pool",
    )
    add("--samples-per-symbol", type=int, default=1, help="as given to train (default 1)")
    add("--frequency-offset", type=float, help="in cycles per sample (default 0.003 for samples)")
    add("--clock-ppm", type=float, help="sample clock offset (default 50 for samples)")
    add("--taps", type=complex, nargs="+", default=[1], help="echoes, such as 1 0.3j")
    add("--seed", type=int, default=1, help="of the noise")
    add("--send", default="tcp://127.0.0.1:5555", help="where e2e-keras sends")
    add("--receive", default="tcp://127.0.0.1:5556", help="where e2e-keras receives")
    add("--play", type=Path, nargs=2, metavar=("SENT.cf32", "RECEIVED.cf32"))
    options = parser.parse_args()
    is_pulse_shaped = options.samples_per_symbol > 1
    if options.frequency_offset is None:
        options.frequency_offset = 0.003 * is_pulse_shaped
    if options.clock_ppm is None:
        options.clock_ppm = 50.0 * is_pulse_shaped
    if not options.play:
        serve_link(options)
    elif not options.play[0].is_file() or options.play[1].exists():
        parser.error("--play needs a recording that exists, then the name of one that does not")
    else:
        play_recording(*options.play, options)


if __name__ == "__main__":
    main()
