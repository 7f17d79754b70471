"""Records llama-quantize's answers in tests/data/gguf/blocks.json: python -m tests.consumers.llama_cpp.record_blocks"""

import json
import subprocess
import tempfile
from pathlib import Path

import torch

import fastconv
from tests.support.gguf import (
    ALL_MIXES,
    CASES,
    NO_VOCAB,
    RULE_CASES,
    summary_of,
    tensor_digests_by_own_reader,
    write_awkward_llama,
    write_imatrix,
)


def llama_quantize(plain, folder, mix, imatrix=None):
    folder.mkdir(exist_ok=True)
    options = ["--imatrix", imatrix] if imatrix else []
    command = ["llama-quantize", *options, plain / "model.gguf", folder / "model.gguf", mix, "1"]
    subprocess.run(command, check=True, capture_output=True)
    return tensor_digests_by_own_reader(folder)


def answers(folder):
    """The awkward Llama's importance matrix has the older form, which takes no package to write."""
    found = {}
    cases = {"fp32": {}, "bf16": {"dtype": torch.bfloat16}, **RULE_CASES}
    for case, changes in cases.items():
        source, plain = folder / case, folder / f"{case}-gguf"
        write_awkward_llama(source, **changes)
        fastconv.convert(source, plain, "gguf", options=NO_VOCAB)
        imatrix = write_imatrix(folder / ("imatrix.gguf" if case in RULE_CASES else "imatrix.dat"), source)
        for mix in ALL_MIXES:
            found[f"{case} {mix}"] = summary_of(llama_quantize(plain, folder / "out", mix))
            found[f"{case} {mix} imatrix"] = summary_of(llama_quantize(plain, folder / "out", mix, imatrix))
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        (CASES / "blocks.json").write_text(json.dumps(answers(Path(scratch)), indent=1) + "\n")
