"""Local nodes that differ from the demo's: a pair with k-NN, and OpenSearch 2.19 with the security plugin."""

import json
import os
import subprocess
from contextlib import contextmanager
from dataclasses import replace

import trustme
from cryptography.hazmat.primitives import serialization
from opensearchpy import OpenSearch

from rerank_cli.local.home import NodeSpec
from rerank_cli.local.maven import run_maven
from rerank_cli.local.node import local_opensearch
from rerank_cli.local.toolchain import OPENSEARCH_VERSION, cache_dir, find_jdk, find_opensearch

OLD_VERSION = "2.19.1"
TOKEN = "a-token-that-no-log-may-show"
AUTHORITY = trustme.CA()
# These nodes live too briefly for the optimising compiler to pay off.
QUICK_START = ("-XX:TieredStopAtLevel=1",)


def published_plugin(name, version):
    folder = cache_dir() / "published-plugins"
    if not (archive := folder / f"{name}-{version}.0.zip").exists():
        folder.mkdir(parents=True, exist_ok=True)
        goal = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy"
        artifact = f"org.opensearch.plugin:{name}:{version}.0:zip"
        run_maven(folder, [goal, f"-Dartifact={artifact}", f"-DoutputDirectory={folder}"])
    return archive


def identity(name):
    """Return a certificate and its key, which Java reads only as PKCS #8."""
    issued = AUTHORITY.issue_cert(name)
    key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return issued.cert_chain_pems[0].bytes(), key


def write_keystore(folder, servers):
    """Store each server's secrets with OpenSearch's own tool."""
    arguments = []
    for name, entries in servers.items():
        for suffix, content in entries.items():
            (path := folder / f"{name}.{suffix}").write_bytes(content)
            arguments += [f"grpc_rerank.servers.{name}.{suffix}", path]
    for name in ("jvm.options", "opensearch.yml"):
        (folder / name).touch()
    variables = {"OPENSEARCH_PATH_CONF": str(folder), "OPENSEARCH_JAVA_HOME": str(find_jdk().home)}
    subprocess.run(
        [find_opensearch() / "bin" / "opensearch-keystore", "add-file", "--force", *arguments],
        env={**os.environ, **variables, "OPENSEARCH_JAVA_OPTS": " ".join(QUICK_START)},
        check=True,
        capture_output=True,
    )
    return folder / "opensearch.keystore"


def secrets():
    cert, key = identity("node.test")
    whole = {
        "token": f"{TOKEN}\n".encode(),
        "tls_ca": AUTHORITY.cert_pem.bytes(),
        "tls_cert": cert,
        "tls_key": key,
    }
    return {
        "whole": whole,
        "wrong_token": whole | {"token": f"{TOKEN}-but-wrong".encode()},
        "no_token": {name: whole[name] for name in ("tls_ca", "tls_cert", "tls_key")},
        "no_cert": {name: whole[name] for name in ("token", "tls_ca")},
        "other_ca": whole | {"tls_ca": trustme.CA().cert_pem.bytes()},
        "broken_key": whole | {"tls_key": TOKEN.encode()},
    }


@contextmanager
def two_nodes(keystore):
    cluster = {"discovery.type": "zen", "cluster.initial_cluster_manager_nodes": ["first"]}
    spec = NodeSpec(
        settings=cluster | {"node.name": "first", "discovery.seed_hosts": []},
        modules=["transport-grpc"],
        plugins=[published_plugin("opensearch-knn", OPENSEARCH_VERSION)],
        config_files=[keystore],
        jvm_options=QUICK_START,
    )
    with local_opensearch(spec) as first:
        seeds = (first.home / "logs" / "transport.ports").read_text().split()
        joining = replace(spec, settings=cluster | {"node.name": "second", "discovery.seed_hosts": seeds})
        with local_opensearch(joining) as second:
            OpenSearch(first.url, timeout=60).cluster.health(params={"wait_for_nodes": "2"})
            yield first, second


def secured_node(folder, keystore, roles):
    """A caller who gives no name may do anything. One who gives a role's name, and any password, has it."""
    basic = {
        "http_enabled": True,
        "order": 0,
        "http_authenticator": {"type": "basic", "challenge": False},
        "authentication_backend": {"type": "noop"},
    }
    sections = {
        "config": {
            "config": {"dynamic": {"http": {"anonymous_auth_enabled": True}, "authc": {"any": basic}}}
        },
        "roles": roles,
        "roles_mapping": {
            "all_access": {"users": ["opendistro_security_anonymous"]},
            **{name: {"users": [name]} for name in roles},
        },
        **{name: {} for name in ("internal_users", "action_groups", "tenants", "nodes_dn")},
        **{name: {"config": {"enabled": False}} for name in ("whitelist", "allowlist")},
    }
    (folder / "opensearch-security").mkdir()
    for name, content in sections.items():
        meta = {"_meta": {"type": name.replace("_", ""), "config_version": 2}}
        (folder / "opensearch-security" / f"{name}.yml").write_text(json.dumps(meta | content))
    files = dict(zip(("pemcert", "pemkey"), identity("127.0.0.1"), strict=True))
    settings = {"allow_default_init_securityindex": True, "nodes_dn": ["*"], "ssl.http.enabled": False}
    for name, content in (files | {"pemtrustedcas": AUTHORITY.cert_pem.bytes()}).items():
        (folder / f"{name}.pem").write_bytes(content)
        settings[f"ssl.transport.{name}_filepath"] = f"{name}.pem"
    spec = NodeSpec(
        version=OLD_VERSION,
        settings={f"plugins.security.{name}": value for name, value in settings.items()},
        plugins=[published_plugin("opensearch-security", OLD_VERSION)],
        config_files=[keystore, *folder.iterdir()],
        jvm_options=QUICK_START,
    )
    return local_opensearch(spec)
