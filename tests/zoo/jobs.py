"""Jobs for fastconv on one model, each judged by what transformers then loads and computes."""

import copy
from contextlib import contextmanager
from functools import partial

import peft
import torch

import fastconv
from fastconv.quant.schemes import SCHEMES

WEIGHT_ERROR = 0.2  # Above that of any 4-bit scheme. A lost scale or a missing weight is off by 1 or more.
LOGIT_ERROR = 0.3  # Some schemes also round the activations.
ONLY_BF16 = ("nvfp4", "nvfp4-search", "mxfp4", "mxfp8")


class Wrong(AssertionError):
    """The result loads, but is another model."""


class Warned(Exception):
    """transformers cannot load the result, as fastconv said."""


class Unjudged(Exception):
    """transformers or peft cannot make the reference."""


@contextmanager
def making_the_reference():
    try:
        yield
    except Exception as error:
        raise Unjudged(repr(error)) from error


def load(specimen, folder, dtype=torch.float32):
    model, info = type(specimen.model).from_pretrained(folder, dtype=dtype, output_loading_info=True)
    if odd := [*info["missing_keys"], *info["unexpected_keys"]]:
        raise Wrong(f"{min(odd)} is missing or unused")
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # bitsandbytes would repack it, for only some shapes.
            module.support_avx512bf16_for_cpu = False
    return model


def check_close(what, got, want, bound):
    error = (got.float() - want.float()).norm()
    if not error <= bound * want.float().norm():
        raise Wrong(f"{what} is off by {error / want.float().norm():.2g}")


def check_same_weights(got, want):
    got = got.state_dict()
    for name, tensor in want.state_dict().items():
        if not torch.equal(got[name], tensor):
            raise Wrong(f"{name} differs")


def save(specimen, folder):
    with making_the_reference():
        specimen.model.save_pretrained(folder)
        check_same_weights(load(specimen, folder), specimen.model)


def cast(specimen, source, out):
    fastconv.convert(source, out, "hf", dtype="bf16", sync=False)
    got, want = load(specimen, out, torch.bfloat16), load(specimen, source, torch.bfloat16)
    try:
        check_same_weights(got, want)
    except Wrong:
        with making_the_reference():  # XLNet keeps some weights in fp32 by accident, and then cannot run.
            specimen.logits(want)
        raise


def fill(specimen, source, _):
    scrambled = copy.deepcopy(specimen.model)
    for parameter in scrambled.parameters():
        parameter.data.fill_(7)
    fastconv.load_into(scrambled, source)
    check_same_weights(scrambled, specimen.model)


def build(specimen, source, _):
    for dtype in (torch.float32, torch.bfloat16):
        got, want = fastconv.from_pretrained(source, dtype=dtype), load(specimen, source, dtype)
        check_same_model(got, want)
    got = fastconv.from_pretrained(source)
    if not torch.equal(specimen.logits(got), specimen.logits(load(specimen, source))):
        raise Wrong("a logit differs")


def check_same_model(got, want):
    """With its ties, dtypes and buffers."""
    got_tensors, want_tensors = (dict([*m.named_parameters(), *m.named_buffers()]) for m in (got, want))
    if type(got) is not type(want) or got_tensors.keys() != want_tensors.keys():
        raise Wrong(f"it is a {type(got).__name__}, and differs in {got_tensors.keys() ^ want_tensors.keys()}")
    for name, tensor in want_tensors.items():
        if got_tensors[name].dtype != tensor.dtype or not torch.equal(got_tensors[name], tensor):
            raise Wrong(f"{name} differs")


def merge(specimen, source, out, embedding=False):
    with making_the_reference():
        base = load(specimen, source)
        embedded = [name for name, module in base.named_modules() if module is base.get_input_embeddings()]
        adapted = peft.get_peft_model(
            base, peft.LoraConfig(r=4, target_modules=embedded if embedding else "all-linear")
        )
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.data.normal_(std=0.05)
        adapted.save_pretrained(adapter := out.with_suffix(".adapter"), save_embedding_layers=False)
        want = specimen.logits(adapted)
        if not embedding:  # Some models read a weight without calling its layer, and so bypass its adapter.
            check_close("peft's own merge", specimen.logits(adapted.merge_and_unload()), want, 1e-3)
    fastconv.convert(source, out, "hf", lora=adapter, sync=False)
    check_close("a logit", specimen.logits(load(specimen, out)), want, 1e-3)


def dequantized_weights(model):
    """Call the model first: compressed-tensors unpacks them then."""
    from bitsandbytes.functional import dequantize_4bit

    weights = dict(model.named_parameters(remove_duplicate=False))
    packed = {name: weight for name, weight in weights.items() if getattr(weight, "quant_state", None) is not None}
    return weights | {name: dequantize_4bit(weight.data, weight.quant_state) for name, weight in packed.items()}


def weight_like(name, weights):
    """transformers holds Llama 4's experts apart when they are quantized."""
    if name in weights:
        return weights[name]
    experts, _, stacked = name.rpartition(".")
    parts = ("gate_proj", "up_proj") if stacked == "gate_up_proj" else (stacked,)
    count = sum(key.startswith(f"{experts}.") and key.endswith("down_proj.weight") for key in weights)
    if not count:
        raise Wrong(f"{name} is gone")
    return torch.stack([torch.cat([weights[f"{experts}.{e}.{p}.weight"] for p in parts]).T for e in range(count)])


def check_quantized(specimen, loaded, plain):
    """Every weight must be near the original, and the logits near those of a plain model with the same weights."""
    got, weights = specimen.logits(loaded), dequantized_weights(loaded)
    for name, parameter in plain.named_parameters():
        check_close(name, weight := weight_like(name, weights), parameter.data, WEIGHT_ERROR)
        parameter.data.copy_(weight)
    check_close("a logit", got, specimen.logits(plain), LOGIT_ERROR)


def quantize(specimen, source, out, scheme, skip=None):
    dtype = torch.bfloat16 if scheme in ONLY_BF16 else torch.float32
    report = fastconv.convert(source, out, "hf", dtype=dtype, quant=scheme, skip=skip, sync=False)
    with making_the_reference():
        plain = load(specimen, source, dtype)
        specimen.logits(plain)
    warned = any(warning.startswith("transformers") for warning in report.warnings)
    is_ragged = any("where transformers dequantizes" in warning for warning in report.warnings)
    try:
        check_quantized(specimen, load(specimen, out, dtype), plain)
    except Exception as error:
        if warned or is_ragged:
            raise Warned(str(error)) from error
        raise
    if warned:
        raise Wrong("it loads, against the warning")


def jobs_for(specimen, number):
    """One scheme of each loader for every model. The others, and those with --skip, take turns."""
    usual = ("fp8", "fp8-block", "nf4")
    others = [name for name in SCHEMES if name not in usual]
    in_turn, skipping = others[number % len(others)], list(SCHEMES)[number % len(SCHEMES)]
    skip = "vis(ion|ual)" if specimen.sees_images else r"\.1\."
    return {
        "cast": cast,
        "load_into": fill,
        "from_pretrained": build,
        "adapter": merge,
        "adapter on the embedding": partial(merge, embedding=True),
        **{scheme: partial(quantize, scheme=scheme) for scheme in (*usual, in_turn)},
        f"{skipping} --skip": partial(quantize, scheme=skipping, skip=skip),
    }
