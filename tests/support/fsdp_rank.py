"""One of two ranks that train a model for a step with FSDP2, and save it in every way that torch has."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard


def main(rank, root):
    dist.init_process_group("gloo", init_method=f"file://{root}/store", rank=rank, world_size=2)
    model = transformers.AutoModelForCausalLM.from_pretrained(root / "start", dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    tokens = torch.arange(5, 25)[None] + 30 * rank
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()

    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments, "step": 1}, checkpoint_id=root / "nested")
    dcp.save({"model": weights}, checkpoint_id=root / "index-per-rank", use_collectives=False)
    dcp.save(weights, storage_writer=dcp.HuggingFaceStorageWriter(str(root / "pieces"), save_distributed=True))
    (root / "file-per-rank").mkdir(exist_ok=True)
    torch.save(model.state_dict(), root / f"file-per-rank/model_world_size_2_rank_{rank}.pt")
    with torch.no_grad():
        torch.save(model.eval()(torch.arange(3, 20)[None]).logits, root / f"logits-{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
