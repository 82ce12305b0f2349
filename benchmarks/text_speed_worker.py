"""Times sentence-transformers, a request per line: BACK_END MODEL FOLDER.

Its ONNX back end needs an older transformers than the project does, so this runs in any Python.
"""

import json
import os
import sys
import time
from pathlib import Path

import sentence_transformers as library


def load(back_end: str, name: str, work: Path):
    if back_end == "encode":
        model = library.SentenceTransformer(name, device="cpu")
        return lambda body: model.encode(body["query"])
    options = {}
    if back_end == "openvino":
        options = {"backend": "openvino", "model_kwargs": {"ov_config": {"INFERENCE_NUM_THREADS": "1"}}}
    elif back_end != "torch":
        import onnxruntime

        session = onnxruntime.SessionOptions()
        session.intra_op_num_threads = 1
        options = {"backend": "onnx", "model_kwargs": {"session_options": session}}
    if options:
        folder = work / back_end
        if not folder.exists():
            exported = library.CrossEncoder(name, backend="onnx", model_kwargs={"export": True})
            exported.save_pretrained(str(folder))
            if back_end == "onnx-int8":
                library.export_dynamic_quantized_onnx_model(exported, "avx512_vnni", str(folder))
            if back_end == "openvino":  # its own exporter needs a part of torch that is gone
                import openvino

                converted = openvino.convert_model(folder / "onnx" / "model.onnx")
                openvino.save_model(converted, folder / "openvino" / "openvino_model.xml", False)
        name = str(folder)
        if back_end == "onnx-int8":
            options["model_kwargs"]["file_name"] = "onnx/model_qint8_avx512_vnni.onnx"
    model = library.CrossEncoder(name, device="cpu", **options)
    return lambda body: model.predict([(body["query"], text) for text in body["documents"]])


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the exporters print
    run = load(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
    for body in map(json.loads, sys.stdin):
        started = time.perf_counter()
        scores = run(body)
        print(json.dumps([time.perf_counter() - started, scores.tolist()]), file=replies, flush=True)


if __name__ == "__main__":
    main()
