"""Seeded random programs over a mapping of tensors. One seed takes the same steps on lazy and on eager tensors."""

import random

import torch

from tests.support.tensors import FLOATS, awkward

DTYPES = (*FLOATS, *FLOATS, torch.float64, torch.int32)


def narrowed(rng, x):
    axis = rng.randrange(x.dim())
    start = rng.randrange(x.shape[axis])
    return x.narrow(axis, start, rng.randint(1, x.shape[axis] - start))


def stepped(rng, x):
    return x[tuple(slice(rng.randrange(size), None, rng.randint(1, 3)) for size in x.shape)]


def reshaped(rng, x):
    left, shape = x.numel(), []
    for _ in range(rng.randrange(4)):
        shape.append(rng.choice([n for n in range(1, 25) if left % n == 0]))
        left //= shape[-1]
    return x.reshape(rng.sample([*shape, left], len(shape) + 1))


def restrided(rng, x):
    """Anywhere in the storage up to the tensor's first element, and over itself."""
    reach = x.storage_offset()
    return x.as_strided((3, 2), (rng.randint(0, reach // 4), rng.randint(0, reach // 4)), rng.randint(0, reach // 4))


def joined(rng, x):
    if rng.random() < 0.5:
        return torch.stack([x, x.clone()], rng.randint(0, x.dim()))
    axis = rng.randrange(x.dim())
    return torch.cat(x.chunk(3, axis)[::-1], axis)


def may_overlap_itself(x):
    reach = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


DERIVED = [
    *[narrowed, reshaped] * 4,
    stepped,
    restrided,
    joined,
    lambda rng, x: x.permute(rng.sample(range(x.dim()), x.dim())),
    lambda rng, x: x.transpose(0, -1),
    lambda rng, x: x.transpose(0, -1).contiguous(),
    lambda rng, x: x[rng.randrange(len(x))],
    lambda rng, x: rng.choice(x.chunk(rng.randint(1, 4), rng.randrange(x.dim()))),
    lambda rng, x: x.unsqueeze(0).expand(2, *x.shape),
    lambda rng, x: x.diagonal(rng.randint(0, 1)),
    lambda rng, x: x.unfold(0, 2, 1),
    lambda rng, x: x.data,
    lambda rng, x: x.detach().unsqueeze_(-1),
    lambda rng, x: x.clone(),
    lambda rng, x: x.to(rng.choice(DTYPES)),
    lambda rng, x: x.to(rng.choice(FLOATS)),
    lambda rng, x: x.view(rng.choice([torch.uint8, torch.int16, torch.int32])),
    lambda rng, x: torch.nn.Parameter(x, requires_grad=False),
]
WRITES = [
    lambda rng, x: x.mul_(2),
    lambda rng, x: x.zero_(),
    lambda rng, x: x.fill_(3),
    lambda rng, x: x.__setitem__(0, 7),
    lambda rng, x: torch.add(x, 1, out=x),
    lambda rng, x: torch._foreach_add_([x], 1),
]
READS = [
    lambda x: x.tolist() if x.numel() < 99 else None,
    lambda x: x[(0,) * x.dim()].item(),
    lambda x: torch.tensor([x[(-1,) * x.dim()]]),
    lambda x: x.sum(),
    lambda x: x.flip(0),
    lambda x: x + 1,
    lambda x: torch.zeros_like(x).stride(),
]


class Program:
    def __init__(self, seed, weights, device):
        self.rng, self.weights, self.device = random.Random(seed), weights, device
        self.is_ordered = device == "cpu"  # A GPU writes in any order, so overlapping writes have no one answer.
        self.names = self.rng.sample(sorted(weights), 2)
        self.sources, self.targets, self.seen = [], [], []

    def run(self, steps=40):
        """Afterwards, `seen` holds all that the program could observe."""
        choices = [self.keep_source] * 3 + [self.copy_to_new, self.copy_to_old] * 3 + [self.write, self.read]
        for _ in range(steps):
            try:
                self.rng.choice([*choices, self.assign, self.drop])()
            except (RuntimeError, IndexError, ValueError, TypeError):
                self.seen.append("refused")
        return self

    def source(self):
        x = self.rng.choice([*self.sources[-4:], self.weights[self.rng.choice(self.names)]])
        for _ in range(self.rng.randrange(4)):
            if 1 < x.numel() < 20_000 and x.dim() < 5:
                x = self.rng.choice(DERIVED)(self.rng, x)
        return x

    def any_tensor(self):
        x = self.rng.choice(self.targets) if self.rng.random() < 0.6 else self.source()
        return narrowed(self.rng, x) if self.rng.random() < 0.7 else x

    def keep_source(self):
        self.sources.append(self.source())
        self.seen.append((self.sources[-1].shape, self.sources[-1].stride(), self.sources[-1].dtype))

    def copy_to_new(self):
        x = self.source()
        shape = (2, *x.shape) if self.rng.random() < 0.2 else x.shape
        dtype = x.dtype if self.rng.random() < 0.5 else self.rng.choice(DTYPES)
        target, storage = awkward(self.rng, torch.zeros(shape, dtype=dtype), self.device)
        self.seen.append(storage)
        self.targets.append(target.copy_(x))

    def copy_to_old(self):
        target, x = self.any_tensor(), self.source()
        while x.dim() > target.dim():
            x = x[-1]
        for axis in range(-x.dim(), 0):
            count = min(x.shape[axis], target.shape[axis])
            x, target = (t.narrow(axis, self.rng.randint(0, t.shape[axis] - count), count) for t in (x, target))
        if self.is_ordered:
            target[...] = x
        elif not may_overlap_itself(target):
            target[...] = x.clone()  # The two may share a storage.

    def write(self):
        change, x = self.rng.choice(WRITES), self.any_tensor()
        if self.is_ordered or not may_overlap_itself(x):
            change(self.rng, x)

    def read(self):
        self.seen.append(self.rng.choice(READS)(self.any_tensor()))

    def assign(self):
        if self.rng.random() < 0.3:
            self.targets.append(torch.nn.Parameter(torch.empty(0, device=self.device), requires_grad=False))
            self.targets[-1].data = self.source()

    def drop(self):
        x = self.source()
        torch.empty(x.shape, device=self.device).copy_(x)
