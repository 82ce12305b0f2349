"""Run Maven with our JDK, trusting the certificate authorities that the machine trusts."""

import base64
import os
import ssl
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rerank_cli.local.toolchain import Jdk, cache_dir, find_jdk, find_maven
from rerank_server.core.errors import RerankError

_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
_BUNDLE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


def run_maven(project: Path, arguments: Sequence[str], *, show_output: bool = False) -> None:
    jdk = find_jdk()
    command = [
        str(find_maven(jdk)),
        "--batch-mode",
        "--no-transfer-progress",
        f"-Dmaven.repo.local={cache_dir() / 'maven'}",
        *arguments,
    ]
    with tempfile.TemporaryDirectory(prefix="rerank-trust-") as scratch:
        # A build ends before the optimising compiler pays off. The user's own options come last, and win.
        options = ["-XX:TieredStopAtLevel=1", *_trust_options(jdk, Path(scratch) / "authorities.jks")]
        options.append(os.environ.get("MAVEN_OPTS", ""))
        result = subprocess.run(
            command,
            cwd=project,
            env={**os.environ, "JAVA_HOME": str(jdk.home), "MAVEN_OPTS": " ".join(options)},
            stdin=subprocess.DEVNULL,
            stdout=None if show_output else subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
    if result.returncode:
        raise RerankError(f"Maven could not build the plugin.\n{_complaint(result.stdout or '')}".strip())


def _complaint(output: str) -> str:
    lines = output.partition("[ERROR] To see the full stack trace")[0].splitlines()
    errors = [line for line in lines if line.startswith("[ERROR]") and line.strip() != "[ERROR]"]
    return "\n".join(errors[:15] or lines[-15:])


def _trust_options(jdk: Jdk, store: Path) -> list[str]:
    """A downloaded JDK knows only the public authorities, and so would refuse a company's proxy."""
    if "javax.net.ssl.trustStore" in os.environ.get("MAVEN_OPTS", ""):
        return []
    context = ssl.create_default_context()
    for bundle in filter(None, (*_SYSTEM_BUNDLES, *map(os.environ.get, _BUNDLE_VARIABLES))):
        with suppress(OSError):
            context.load_verify_locations(bundle)
    lines = b"\n".join(map(base64.b64encode, context.get_ca_certs(binary_form=True)))
    program = Path(__file__).with_name("TrustStore.java")
    result = subprocess.run(
        [jdk.java, "-XX:TieredStopAtLevel=1", program, store], input=lines, capture_output=True
    )
    if result.returncode:
        raise RerankError(
            f"{jdk.java} cannot prepare the certificates for Maven. Point JAVA_HOME at a working JDK 21.\n"
            + result.stderr.decode(errors="replace").strip()
        )
    return [f"-Djavax.net.ssl.trustStore={store}"]
