"""How far each --quant scheme moves a real model's predictions: the mean KL divergence from its bf16 weights.

    python benchmarks/divergence.py [MODEL [SCHEME ...]]

Only weights are quantized. They are dequantized again, and every model runs in fp32 on the same text.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download

import fastconv
from fastconv.formats.gguf.mixes import MIXES
from fastconv.quant.schemes import SCHEMES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 384  # Of each text.


def texts() -> list[str]:
    """Prose and code that every Python of one version has."""
    import heapq
    import inspect
    from pydoc_data.topics import topics

    return [topics["execmodel"], inspect.getsource(heapq.nsmallest)]


def predictions(model: torch.nn.Module, batches: list[torch.Tensor]) -> torch.Tensor:
    with torch.no_grad():
        return torch.cat([model(ids).logits[0] for ids in batches]).log_softmax(-1)


def round_trip(source: Path, scheme: str, folder: Path) -> tuple[dict[str, torch.Tensor], int]:
    """The weights after quantizing, and the bytes that they took."""
    fastconv.convert(source, folder, "gguf" if scheme in MIXES else "hf", quant=scheme, sync=False)
    size = sum(path.stat().st_size for path in folder.iterdir() if path.suffix in (".gguf", ".safetensors"))
    weights = fastconv.load(folder, dtype="fp32")
    shutil.rmtree(folder)
    return weights, size


def main(name: str = MODEL, *schemes: str) -> None:
    source = Path(name if Path(name).exists() else snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    batches = [tokenizer(text, return_tensors="pt").input_ids[:, :TOKENS] for text in texts()]
    exact = predictions(model, batches)
    print(f"{len(exact)} tokens\n\n| `--quant` | MB | KL divergence |\n| --- | ---: | ---: |")
    with tempfile.TemporaryDirectory(prefix="fastconv-") as scratch:
        for scheme in schemes or (*SCHEMES, *MIXES):
            try:
                weights, size = round_trip(source, scheme, Path(scratch, scheme))
            except fastconv.FastconvError as error:
                print(f"{scheme} is refused: {error}", file=sys.stderr)
                continue
            missing = model.load_state_dict(weights, strict=False).missing_keys
            assert set(missing) <= {"lm_head.weight"}, missing  # A tied head follows the embedding.
            divergence = (exact.exp() * (exact - predictions(model, batches))).sum(-1).mean()
            print(f"| `{scheme}` | {size / 1e6:.0f} | {divergence:.4f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
