"""A gRPC server that returns a stored response, to measure the overhead of Python's gRPC.

python -m benchmarks.replay_server RESPONSE_AS_HEX
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc


def main(response: bytes) -> None:
    server = grpc.server(ThreadPoolExecutor(1))
    methods = {"Predict": grpc.unary_unary_rpc_method_handler(lambda request, context: response)}
    server.add_registered_method_handlers("tensorflow.serving.PredictionService", methods)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(f"gRPC on 127.0.0.1:{port}", flush=True)
    server.wait_for_termination()


if __name__ == "__main__":
    main(bytes.fromhex(sys.argv[1]))
