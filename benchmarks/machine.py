"""Names the hardware that a figure comes from."""

import platform
from pathlib import Path

import llvmlite.binding


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{models[0] if models else platform.processor()} ({llvmlite.binding.get_host_cpu_name()})"
