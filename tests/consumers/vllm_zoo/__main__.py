"""Quantizes a tiny model of every type that vLLM and transformers share, and has vLLM load it.

    python -m tests.consumers.vllm_zoo [TYPES [SCHEMES]]

Both are regular expressions. vLLM's own class loads the original too. Each weight, as its kernels would dequantize it,
must be near that one's. The exit status is 1 if any result is wrong or does not load.
"""

import json
import re
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

from tests.consumers.vllm_oracle import building

# isort: split
import torch

import fastconv
from tests.consumers.vllm_zoo import specimens
from tests.support.quantizers import dequantize
from tests.zoo.children import answers

# These are also loaded at TP 2, and with their second layer skipped.
LEADING = (
    r"llama|llama4|qwen3|qwen3_moe|qwen3_next|qwen3_5(_moe)?|qwen3_vl(_moe)?|deepseek_v(3|32|4)|glm4_moe|glm5_next"
    r"|glm_moe_dsa|gemma[34](/moe)?|granitemoehybrid|kimi_k25|minimax_m2|mistral3|mixtral|nemotron_h|phi3"
)
SUFFIXES = ("", "_packed", "_scale", "_scale_inv", "_global_scale")
UNREAD = re.compile(r"\.(q|k|v|prob)_(scale|zero_point)$|input_global_scale$")


class Wrong(AssertionError):
    """The result loads, but is another model."""


def varied(number, shape):
    """Rows and columns differ in size from one 128 to the next, so that a misplaced scale shows."""
    generator = torch.Generator().manual_seed(number)
    values = torch.randn(shape, generator=generator) * (1 + number % 5) / 100
    for axis in (-1, -2)[: len(shape)]:
        sizes = 1 + torch.arange(shape[axis]) // 128 % 3
        values *= sizes if axis == -1 else sizes[:, None]
    return values


def parameters(engine):
    return dict(building.loaded(engine, unfilled=torch.nan).named_parameters())


def decoded(stored):
    """`stored` has a layer's parameters, under the names that a linear layer gives them."""
    if stored["weight_scale" if "weight_scale" in stored else "weight_scale_inv"].ndim == 3:
        experts = zip(*stored.values(), strict=True)
        return torch.stack([decoded(dict(zip(stored, expert, strict=True))) for expert in experts])
    if "weight_global_scale" in stored:
        scales = stored["weight_global_scale"]
        if scales.min() != scales.max():
            raise Wrong(f"it has the global scales {scales.tolist()}, of which vLLM keeps one")
        stored = stored | {"weight_global_scale": scales.max()}
    if "weight" in stored and "weight_scale" in stored and len(stored["weight_scale"]) < len(stored["weight"]):
        stored = {"weight": stored["weight"], "weight_scale_inv": stored["weight_scale"]}  # Blocks.
    return dequantize(stored, torch.float32)


def quantized_share(got, want, bound):
    """Raises `Wrong`."""
    coded = 0
    for name, plain in want.items():
        stored = {
            f"weight{suffix}": got.pop(name + suffix).data
            for suffix in SUFFIXES
            if name + suffix in got and (not suffix or name + suffix not in want)
        }
        if not stored:
            raise Wrong(f"{name} is gone")
        coded += plain.numel() * (len(stored) > 1)
        weight = decoded(stored) if len(stored) > 1 else stored["weight"]
        error = (weight.float() - plain.float()).where(plain.isfinite(), 0)  # Padding stays unfilled.
        if not (error.norm(dim=-1) <= bound * plain.float().where(plain.isfinite(), 0).norm(dim=-1)).all():
            raise Wrong(f"{name} has rows that are unfilled or far from the original")
    if unfilled := [name for name, tensor in got.items() if tensor.float().isnan().any() and not UNREAD.search(name)]:
        raise Wrong(f"{unfilled[0]} is unfilled")
    return coded / sum(plain.numel() for plain in want.values())


def judge_in_rank(engines, report, rank):
    outcomes = {}
    try:
        want = parameters(engines["plain"])
    except Exception as error:
        outcomes = dict.fromkeys(engines.keys() - {"plain"}, ("unjudged", specimens.described(error)))
    for job in [job for job in engines if job != "plain" and job not in outcomes]:
        try:
            share = quantized_share(parameters(engines[job]), want, 0.25 if "4" in job else 0.06)
            outcomes[job] = (
                "right" if share > (0 if "--skip" in job else 0.3) else "partial",
                f"{share:.0%} is quantized",
            )
        except Exception as error:
            outcomes[job] = "wrong" if isinstance(error, Wrong) else "broken", specimens.described(error)
    (report / f"{rank}.json").write_text(json.dumps(outcomes))


def judged(folders, tp, root):
    """The worse outcome of the ranks, for each job."""
    (report := root / f"tp{tp}").mkdir()
    engines = {job: specimens.engine(folder, tp) for job, folder in folders.items()}
    building.in_ranks(partial(judge_in_rank, engines, report), engines["plain"], report)
    ranks = [json.loads(path.read_text()) for path in report.glob("*.json")]
    return {f"{job}, TP {tp}": max((rank[job] for rank in ranks), key=lambda o: o[0] != "right") for job in ranks[0]}


def try_specimen(name, schemes):
    is_leading = re.fullmatch(LEADING, name)
    jobs = {scheme: {"quant": scheme} for scheme in schemes}
    if is_leading:
        jobs |= {f"{scheme} --skip": {"quant": scheme, "skip": r"\.1\."} for scheme in schemes if "fp8" in scheme}
    with tempfile.TemporaryDirectory() as scratch:
        folders, outcomes = {"plain": Path(scratch, "plain")}, {}
        try:
            specimens.write(name, folders["plain"], varied)
        except Exception as error:
            return {"any": ("unjudged", specimens.described(error))}
        warned = set()
        # Conversions come first, because vLLM puts config classes of its own into transformers.
        for job, keywords in jobs.items():
            try:
                report = fastconv.convert(folders["plain"], Path(scratch, job), "hf", sync=False, **keywords)
                warned |= {f"{job}, TP 2" for warning in report.warnings if "TP 1" in warning}
                folders[job] = Path(scratch, job)
            except fastconv.FastconvError as error:
                outcomes[job] = "refused", specimens.described(error)
        try:
            specimens.engine(folders["plain"])
        except Exception as error:
            return {"any": ("unjudged", specimens.described(error))}
        for tp in (1, 2) if is_leading else (1,):
            outcomes |= judged(folders, tp, Path(scratch))
        return outcomes | {
            job: ("warned", outcomes[job][1]) for job in warned & outcomes.keys() if outcomes[job][0] == "broken"
        }


def main(types="", wanted=""):
    specimens.prepare()
    names = [name for name in specimens.NAMES if re.search(types, name)]
    work = partial(try_specimen, schemes=[scheme for scheme in specimens.SERVED if re.search(wanted, scheme)])
    tally = Counter()
    for name, outcomes in answers(work, names, {"any": ("broken", "it died or hung")}):
        for job, (outcome, why) in outcomes.items():
            tally[outcome] += 1
            if outcome != "right":
                print(f"{outcome:8} {name}, {job}: {why}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in tally.most_common()))
    return bool(tally["wrong"] or tally["broken"] or not tally["right"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
