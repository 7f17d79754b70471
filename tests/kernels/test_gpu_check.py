"""A GPU's time is short, so what benchmarks/gpu_check.sh will need there is tried here."""

import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.command import run

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "benchmarks/gpu_check.sh"
COLLECT = """
import sys, pytest
sys.modules.update({name: None for name in sys.argv[1].split() if name not in sys.modules})
sys.exit(pytest.main(["--collect-only", "-q", "-p", "no:cacheprovider", "-m", "gpu and not hub", *sys.argv[2:]]))
"""


def with_dependencies(names):
    found, waiting = set(), list(names)
    while waiting:
        name = canonicalize_name(waiting.pop())
        if name not in found:
            found.add(name)
            required = map(Requirement, metadata.requires(name) or ())
            waiting += [r.name for r in required if r.marker is None or r.marker.evaluate({"extra": ""})]
    return found


@pytest.mark.slow
def test_every_gpu_test_is_collected_with_only_the_packages_in_the_header():
    allowed = with_dependencies(re.search(r"packages: (.*)", SCRIPT.read_text())[1].split()) | {"fastconv"}
    owners = metadata.packages_distributions()
    hidden = {module for module, names in owners.items() if allowed.isdisjoint(map(canonicalize_name, names))}
    hidden -= {path.name for path in ROOT.iterdir()}
    assert "gguf" in hidden
    files = subprocess.check_output([SCRIPT, "--test-files"], text=True).split()

    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = run(" ".join(hidden), *files, program=(sys.executable, "-c", COLLECT), cwd=ROOT, env=env)

    assert result.returncode == 0, result.stdout[-3000:]
    collected = re.findall(r"^(tests/\S+)::", result.stdout, re.MULTILINE)
    assert len(collected) >= 212
    assert {"tests/kernels/test_gguf_blocks.py", "tests/kernels/test_on_a_gpu.py"} <= set(collected)
