"""Plain grpcio servers to time ours against: `echo` does nothing, and `lightgbm` scores with a model file."""

import json
import signal
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

from rerank_server.api.v1 import rerank_pb2 as pb


def lightgbm_handler(model_file: str) -> Callable[[bytes, object], bytes]:
    import lightgbm

    booster = lightgbm.Booster(model_file=model_file)

    def rerank(content: bytes, _: object) -> bytes:
        request = pb.RerankRequest.FromString(content)
        rows = np.frombuffer(request.matrix, "<f4").reshape(len(request.ids), -1)
        order = np.argsort(-(scores := booster.predict(rows, num_threads=1)), kind="stable")
        packed = {"order": order.astype("<i4").tobytes(), "scores": scores[order].astype("<f4").tobytes()}
        return pb.RerankResponse(**packed).SerializeToString()

    return rerank


def main() -> None:
    # The echo takes the same request, and answers with as few bytes as a ranking has.
    handler = lightgbm_handler(sys.argv[2]) if sys.argv[1] == "lightgbm" else lambda content, _: content[:870]
    server, service = (
        grpc.server(ThreadPoolExecutor(4)),
        pb.DESCRIPTOR.services_by_name["RerankService"].full_name,
    )
    server.add_registered_method_handlers(service, {"Rerank": grpc.unary_unary_rpc_method_handler(handler)})
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(json.dumps({"grpc": f"127.0.0.1:{port}"}), flush=True)
    signal.pause()


if __name__ == "__main__":
    main()
