"""Fills one rank of a model that knows nothing of fastconv, reading only that rank's share.

The checkpoint may have any format that fastconv reads, and any model whose layers have Llama's MLP:

    fastconv convert HuggingFaceTB/SmolLM2-135M /tmp/run --to megatron --tp 3 --pp 2
    python examples/lazy_loader.py /tmp/run --tp 4 --rank 1
"""

import argparse

import torch

import fastconv


class ShardedMLPs(torch.nn.Module):
    """Written as a server's models are. It is handed whole Hugging Face tensors, and takes what it needs."""

    def __init__(self, layers, dim, ffn, tp, rank):
        super().__init__()
        self.width, self.start = ffn // tp, rank * (ffn // tp)
        self.gate_up = torch.nn.Parameter(torch.empty(layers, 2, self.width, dim), requires_grad=False)
        self.down = torch.nn.Parameter(torch.empty(layers, self.width, dim), requires_grad=False)

    def load_weights(self, weights):
        for name, weight in weights:
            if ".mlp." not in name:
                continue
            layer = int(name.split(".")[2])
            if name.endswith("down_proj.weight"):
                self.down[layer].copy_(weight.T.narrow(0, self.start, self.width))
            else:
                half = 0 if name.endswith("gate_proj.weight") else 1
                self.gate_up[layer, half].copy_(weight.narrow(0, self.start, self.width))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--rank", type=int, default=0)
    args = parser.parse_args()

    with fastconv.lazy(args.checkpoint) as weights:
        layers = sum(name.endswith("gate_proj.weight") for name in weights)
        ffn, dim = weights["model.layers.0.mlp.gate_proj.weight"].shape  # Nothing is read for a shape.
        model = ShardedMLPs(layers, dim, ffn, args.tp, args.rank)
        model.load_weights(weights.items())  # This only records the copies.
    # They have now run as one job, which also merged the source's ranks, transposed, and cast to fp32.

    eager = ShardedMLPs(layers, dim, ffn, args.tp, args.rank)
    eager.load_weights(fastconv.stream(args.checkpoint))
    assert torch.equal(model.gate_up, eager.gate_up) and torch.equal(model.down, eager.down)
    print(f"rank {args.rank} of {args.tp}: {layers} layers, equal to a load of the whole checkpoint")


if __name__ == "__main__":
    main()
