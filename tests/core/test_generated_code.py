import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_python_stubs_match_the_proto(tmp_path):
    outputs = [f"--{kind}_out={tmp_path}" for kind in ("python", "pyi", "grpc_python")]
    proto = "proto/rerank_server/api/v1/rerank.proto"
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", "-Iproto", *outputs, proto], cwd=ROOT, check=True
    )
    generated = list(tmp_path.rglob("rerank_pb2*"))
    assert len(generated) == 3
    for path in generated:
        assert path.read_text() == (ROOT / path.relative_to(tmp_path)).read_text(), "run `make proto`"
