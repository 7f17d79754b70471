"""Records how vLLM builds each architecture, in fastconv/consumers/vllm_models.json.

    python -m tests.consumers.vllm_zoo.observe [--check] [TYPES]

TYPES is a regular expression for the model types whose records are renewed. With --check nothing is written, and the
exit status is 1 if a record is out of date.

Every stored tensor is filled with its own number, so vLLM's parameters show which went where. Then the model is built
quantized, with and without an ignore list, to see which layers hold codes.
"""

import json
import re
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from unittest import mock

from tests.consumers.vllm_oracle import building, kernels, ranks

# isort: split
import torch
import vllm
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear

from fastconv.consumers.server import usually_fused
from fastconv.consumers.vllm_models import FILE, numbers_in, outline, pattern_for
from fastconv.io.dtypes import BF16
from fastconv.pipeline import ignore_lists, stacked_experts
from fastconv.pipeline.source import open_checkpoint
from fastconv.quant.schemes import SCHEMES
from fastconv.structure import Kind, module_of, structure_of
from fastconv.structure.from_names import in_block
from tests.consumers.vllm_zoo import specimens
from tests.support.checkpoints import read_hf
from tests.zoo.children import answers

# A scheme for each `format` of compressed-tensors, and one for `quant_method` fp8.
LAYOUTS = {getattr(scheme, "layout", scheme.method): scheme for scheme in specimens.SERVED.values()}
ONE = 0x3F80  # The bits of 1 in bf16. The numbers count up from there.


def numbered(number, shape):
    return torch.full(shape, ONE + number, dtype=torch.int16).view(torch.bfloat16)


def numbers(tensor):
    return set((tensor.detach().bfloat16().view(torch.int16).flatten().unique_consecutive() - ONE).tolist())


def layers_of(model):
    """Those that vLLM can quantize, by their paths."""
    return {path: layer for path, layer in model.named_modules() if isinstance(layer, LinearBase | RoutedExperts)}


class Specimen:
    def __init__(self, name, folder):
        specimens.write(name, folder, numbered)
        self.folder, self.config = folder, json.loads((folder / "config.json").read_text())
        self.tensors = read_hf(folder)
        self.weights = open_checkpoint(folder, None, None, {}, None).weights
        self.structure = structure_of(self.weights.model, ask=True)
        self.engine = specimens.engine(folder)
        with ranks.set_current_vllm_config(self.engine):
            ranks.distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            ranks.distributed.ensure_model_parallel_initialized(1, 1)
        self.model = building.loaded(self.engine)
        self.layers = layers_of(self.model)
        self._keys = {number: key for key, t in self.tensors.items() if t.ndim > 1 for number in numbers(t)}
        self.keys = {path: self.keys_in(layer) for path, layer in self.layers.items()}

    def keys_in(self, module):
        """The stored matrices that it was loaded from."""
        found = set().union(*(numbers(tensor) for tensor in module.parameters() if tensor.ndim > 1))
        return sorted(self._keys[number] for number in found & self._keys.keys())

    def with_codes(self, scheme, ignored):
        """The prefix of each layer that holds codes under this list, by its path."""
        settings = scheme.config(BF16, ignored)
        (self.folder / "config.json").write_text(json.dumps(self.config | {"quantization_config": settings}))
        model = building.built(specimens.engine(self.folder))
        prefixes = {}
        for path, layer in layers_of(model).items():
            if any("weight_scale" in name for name, _ in layer.named_parameters()):
                prefixes[path] = layer.prefix if isinstance(layer, LinearBase) else layer.layer_name
        return prefixes

    def module(self, key):
        """What an ignore list must name."""
        return self.structure.experts_holding(key) or module_of(key)


def fusions(specimen):
    """Unusual layers of several stored matrices, and stored matrices that vLLM loads in several parts."""
    fused, parts = [], {}
    for path, keys in specimen.keys.items():
        layer = specimen.layers[path]
        modules = sorted({outline(module_of(key)) for key in keys if specimen.tensors[key].ndim == 2})
        sizes = getattr(layer, "output_partition_sizes", ())
        usual = {usually_fused(module) for module in modules}
        if isinstance(layer, RoutedExperts) or not modules:
            continue
        if len(modules) > 1:
            fused += [modules] if None in usual or len(usual) > 1 else []
        elif isinstance(layer, QKVParallelLinear):
            parts[modules[0]] = "qkv"
        elif len(sizes) > 1:
            parts[modules[0]] = "halves" if sizes == [sizes[0]] * 2 else "other"
    return {"fused": fused, "parts": parts}


def template(prefix, module, config):
    """The prefix, with fields for the numbers that it takes from the stored name, and * for any others."""
    own, depth = numbers_in(module), config.get("text_config", config).get("num_hidden_layers", 0)
    fields = iter(range(len(own)))

    def field(found):
        position = next(fields, None)
        if position is not None and int(found[0]) == own[position]:
            return f"{{{position}}}"
        return "{after_last}" if own and int(found[0]) == own[0] + depth else "*"

    return re.sub(r"(?<![^.])[0-9]+(?![^.])", field, prefix)


def missed(specimen, scheme, more=()):
    """The prefix of each layer that holds codes although every module is listed, by its path."""
    usual = ignore_lists.entries(replace(specimen.structure, basis="table"), (), scheme.method, ())
    with_codes = specimen.with_codes(scheme, [*usual, *more])
    return {path: prefix for path, prefix in with_codes.items() if specimen.keys.get(path)}


def renames_block_scales(model):
    mappers = [module.hf_to_vllm_mapper for module in model.modules() if getattr(module, "hf_to_vllm_mapper", None)]
    names = [mapper.map_name("layers.0.linear.weight_scale_inv") for mapper in mappers]
    return any(name and not name.endswith("weight_scale_inv") for name in names)


def prefixes(specimen):
    """Those of the layers that an ignore list misses by the names in the files, and whether `fp8` has a way."""
    by_path = missed(specimen, SCHEMES["fp8"])
    if by_path and missed(specimen, SCHEMES["fp8"], map(pattern_for, by_path.values())):
        raise LookupError("no entry makes vLLM ignore some layers")
    in_fp8 = missed(specimen, SCHEMES["fp8-block"])
    by_path |= in_fp8
    is_unlisted = in_fp8 and missed(specimen, SCHEMES["fp8-block"], filter(None, by_path.values()))
    modules = {specimen.module(key): prefix for path, prefix in by_path.items() for key in specimen.keys[path]}
    templates = {outline(module): template(prefix, module, specimen.config) for module, prefix in modules.items()}
    needs_patterns = bool(is_unlisted) or any("*" in prefix for prefix in templates.values())
    return {"prefixes": templates, "misreads_fp8": needs_patterns or renames_block_scales(specimen.model)}


def plain(specimen):
    """For each module that is not always quantized, the formats under which it is plain."""
    kinds, loaded = specimen.structure.kinds, specimen.keys_in(specimen.model)
    wanted = {key for key in loaded if kinds.get(key) in (Kind.LINEAR, Kind.EXPERT) and in_block(module_of(key))}
    # Some constructors fail on packed layers which no scheme would choose.
    wanted = {key for key in wanted if specimen.tensors[key].shape[-1] >= 16}
    others = sorted(
        {module_of(key) for key in loaded if kinds.get(key) is not Kind.STACKED_EXPERTS} - set(map(module_of, wanted))
    )
    found = defaultdict(list)
    for layout, scheme in LAYOUTS.items():
        # A layer whose prefix has no number cannot be told from those outside the blocks, so it stays plain too.
        paths = [path for path, prefix in specimen.with_codes(scheme, others).items() if in_block(prefix)]
        taken = {key for path in paths for key in specimen.keys.get(path, ())}
        for module in sorted({outline(specimen.module(key)) for key in wanted - taken}):
            found[module].append(layout)
    return {"plain": dict(found)}


def experts(specimen):
    """Whether it loads a matrix for each expert under the usual names, and how the releases stack them if they do."""
    if any(re.search(r"\.experts\.0\.gate_proj\.weight$", key) for key in specimen.tensors):
        return {"experts_apart": True}
    shapes = {key: tuple(tensor.shape) for key, tensor in specimen.tensors.items()}
    matrices = list(stacked_experts.matrices_in(shapes))
    if not matrices:
        return {}
    stacks = {matrix.stack for matrix in matrices}
    tensors = {key: tensor for key, tensor in specimen.tensors.items() if key not in stacks}
    tensors |= {matrix.key: numbered(len(shapes) + n, matrix.shape) for n, matrix in enumerate(matrices)}
    try:
        with ranks.set_current_vllm_config(specimen.engine):
            specimen.model.load_weights(iter(tensors.items()))
    except Exception:
        return {}
    routed = [layer for layer in specimen.layers.values() if isinstance(layer, RoutedExperts)]
    found = set().union(*(numbers(tensor) for layer in routed for tensor in (layer.w13_weight, layer.w2_weight)))
    if not found.issuperset(range(len(shapes), len(shapes) + len(matrices))):
        return {}
    first = matrices[0]
    return {"experts_apart": True, "stacked_as": ".".join(first.stack.split(".")[-2:]), "transposed": first.transposed}


def observe(name):
    """Its record, or why there is none."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            specimen = Specimen(name, Path(scratch))
            record = {"model_type": name.partition("/")[0]}
            for look in (fusions, plain, prefixes, experts):
                record |= look(specimen)
            return record
        except Exception as error:
            return specimens.described(error)


def joined(first, second):
    """Two records of one architecture, or a field of both."""
    if isinstance(first, dict):
        return first | {name: joined(first[name], new) if name in first else new for name, new in second.items()}
    return first + [item for item in second if item not in first] if isinstance(first, list) else first or second


def tidied(record):
    """Without what is empty, and with the fused layers that overlap made one."""
    layers = []
    for layer in map(set, record["fused"]):
        layers = [other for other in layers if not other & layer] + [layer.union(*(o for o in layers if o & layer))]
    always = sorted(module for module, layouts in record["plain"].items() if len(layouts) == len(LAYOUTS))
    sometimes = {module: layouts for module, layouts in record["plain"].items() if module not in always}
    record = record | {"fused": sorted(map(sorted, layers)), "plain": always, "plain_under": sometimes}
    return {name: value for name, value in record.items() if value}


def tolerant(is_ignored):
    """vLLM stops at a fused layer of which the list names only some modules. Here that is a list that misses it."""

    def answer(*arguments, **keywords):
        try:
            return is_ignored(*arguments, **keywords)
        except ValueError:
            return False

    return answer


def main(*arguments):
    specimens.prepare()
    for module in (f"{kernels.SCHEMES}_w8a8_fp8", f"{kernels.LAYERS}.quantization.fp8"):
        import_module(module).validate_fp8_block_shape = mock.Mock()  # fastconv looks at the real shapes.
    kernels.replace(f"{kernels.SCHEMES}_wNa16.verify_group_size_divides_partition", mock.Mock())
    fp8, compressed = map(
        import_module, (f"{kernels.LAYERS}.quantization.fp8", f"{kernels.COMPRESSED}.compressed_tensors")
    )
    fp8.is_layer_skipped = tolerant(fp8.is_layer_skipped)
    compressed.should_ignore_layer = tolerant(compressed.should_ignore_layer)
    types = next((argument for argument in arguments if argument != "--check"), "")
    names = [name for name in specimens.NAMES if re.search(types, name.partition("/")[0]) and "ragged" not in name]
    observed = {}
    for name, record in answers(observe, names, "it died or hung"):
        architecture = specimens.CLASSES[name.partition("/")[0]][1]
        if isinstance(record, str):
            print(f"{name} is left out. {record}", flush=True)
        else:
            observed[architecture] = joined(observed.get(architecture, {}), record)
    shipped = json.loads(FILE.read_text())["architectures"]
    renewed = {specimens.CLASSES[name.partition("/")[0]][1] for name in names}
    records = {name: record for name, record in shipped.items() if name not in renewed}
    records |= {name: tidied(record) for name, record in observed.items()}
    changed = sorted(name for name in renewed if shipped.get(name) != records.get(name))
    print(f"{len(observed)} of {len(renewed)} architectures were observed. Changed: {', '.join(changed) or 'none'}.")
    if "--check" in arguments:
        return bool(changed)
    lines = [f"{json.dumps(name)}: {json.dumps(records[name])}" for name in sorted(records)]
    FILE.write_text(f'{{"vllm": "{vllm.__version__}", "architectures": {{\n' + ",\n".join(lines) + "\n}}\n")
    return False


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
