"""Trains a QLoRA adapter for a few steps, and prints how far each merge is from the model that was trained.

Run it as `python -m tests.consumers.check_qlora`. It downloads SmolLM2-135M-Instruct.
"""

import tempfile
from pathlib import Path

import peft
import torch
import transformers

import fastconv
from tests.transforms.test_qlora import as_in_training

MODEL, SCHEME, STEPS, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", "nf4-double", 8, 128


def divergence(want, got):
    """The mean KL divergence of the next token's distribution, in nats."""
    want, got = (logits.float().log_softmax(-1) for logits in (want, got))
    return float((want.exp() * (want - got)).sum(-1).mean())


def main(scratch):
    torch.manual_seed(0)
    text = Path(transformers.__file__).with_name("trainer.py").read_text()[:20_000]
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    held_out, *batches = ids.split(TOKENS, dim=1)[1 : STEPS + 2]
    settings = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    trained = peft.get_peft_model(as_in_training(MODEL, SCHEME, torch.float32), settings).train()
    optimizer = torch.optim.AdamW([p for p in trained.parameters() if p.requires_grad], 2e-4)
    for batch in batches:
        trained(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    trained.save_pretrained(scratch / "adapter")

    with torch.no_grad():
        want = trained(held_out).logits
        found = {}
        for name, options in (("quantized", {"qlora": SCHEME}), ("plain", {})):
            fastconv.convert(MODEL, scratch / name, "hf", lora=scratch / "adapter", src_options=options)
            merged = transformers.AutoModelForCausalLM.from_pretrained(scratch / name, dtype=torch.float32)
            found[name] = divergence(want, merged(held_out).logits)
            print(f"merged into the {name} base: KL {found[name]:.2g}")
    assert found["quantized"] < found["plain"] / 20


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
