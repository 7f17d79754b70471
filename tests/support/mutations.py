"""Damages one file of a checkpoint at random: its bytes, or one value of what it encodes."""

import contextlib
import io
import json
import zipfile

from fastconv.io.pickle_reader import Global, Instance, Persistent, read_pickle
from fastconv.io.pickle_writer import pickle_bytes

ODD_VALUES = (
    None, True, False, 0, -1, 1, 2, 3, 7, 64, 10_000, 2**20, 2**31, 2**61, 2**64, 10**400, 0.5, -2.0, 1e308,
    float("nan"), float("inf"), "", "x", "8", "llama3", "linear", "../x", "\0", "\ud800", [], [0], [1, 1], [[]],
    ["x"], [2**61, 2**61], {}, {"x": 1}, {"type": []}, {"rope_type": "llama3"}, {"rope_type": "linear"},
)  # fmt: skip
ODD_OBJECTS = (
    *ODD_VALUES, (), (0,), (0, 0), (1, 1), (2**40, 2**40), Global("torch", "FloatStorage"), Global("torch", "int8"),
    Instance(Global("torch", "Size")), Instance(Global("collections", "OrderedDict")), Persistent(None),
)  # fmt: skip


def scrambled(rng, data, places=None):
    """`places` are the offsets to aim at."""
    data = bytearray(data)
    at = rng.choice(places or range(len(data)))
    kind = rng.choice(["bit", "bit", "bit", "byte", "byte", "digit", "field", "cut", "insert", "delete"])
    if kind == "cut":
        del data[at:]
    elif kind in ("insert", "delete"):
        data[at : at + (kind == "delete")] = b"" if kind == "delete" else rng.randbytes(rng.randint(1, 4))
    elif kind == "field":
        data[at : at + 4] = rng.choice([b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", bytes(4)])
    else:
        data[at] = {"bit": data[at] ^ 1 << rng.randrange(8), "byte": rng.randrange(256), "digit": rng.randint(48, 57)}[
            kind
        ]
    return bytes(data)


def altered(rng, value, odd=ODD_VALUES, depth=0):
    """A copy in which one value, somewhere, is replaced, removed or exchanged for its neighbour."""
    if depth and rng.random() < 0.06:
        return rng.choice(odd)
    if isinstance(value, dict) and value:
        key, roll = rng.choice(list(value)), rng.random()
        if roll < 0.06:
            return {name: item for name, item in value.items() if name is not key}
        return value | {
            key: rng.choice(list(value.values())) if roll < 0.1 else altered(rng, value[key], odd, depth + 1)
        }
    if isinstance(value, list | tuple) and value:
        at = rng.randrange(len(value))
        middle = [altered(rng, value[at], odd, depth + 1)] * rng.choice([1] * 12 + [0, 2])
        return type(value)([*value[:at], *middle, *value[at + 1 :]])
    if isinstance(value, Persistent):
        return Persistent(altered(rng, value.key, odd, depth + 1))
    if isinstance(value, Instance):
        fields = {"kind": value.kind, "args": value.args, "state": value.state, "items": value.items}
        name = rng.choice([name for name in ("args", "state", "items") if fields[name]] * 9 + ["kind"])
        fields[name] = altered(rng, fields[name], odd, 0 if name in ("args", "items") else depth + 1)
        return Instance(**fields, called=value.called)
    if type(value) is int and rng.random() < 0.3:
        return rng.choice([value + 1, value - 1, value * 2, value // 2, float(value), str(value)])
    return rng.choice(odd)


def json_values(rng, data):
    return json.dumps(altered(rng, json.loads(data))).encode()


def json_settings(rng, data):
    """Also adds settings that the file does not have."""
    names = (
        "rope_scaling rope_parameters rope_theta partial_rotary_factor sliding_window use_sliding_window head_dim "
        "architectures dtype quantization_config transformers_weights _class_name model_type hidden_act eos_token_id "
        "max_position_embeddings n_kv_heads ffn_dim_multiplier multiple_of vocab_size model rope_interleaved"
    )
    if rng.random() < 0.6:
        return json_values(rng, data)
    return json.dumps(json.loads(data) | {rng.choice(names.split()): rng.choice(ODD_VALUES)}).encode()


def safetensors_bytes(rng, data):
    return scrambled(rng, data, range(8 + int.from_bytes(data[:8], "little")))


def safetensors_values(rng, data):
    end = 8 + int.from_bytes(data[:8], "little")
    header = json_values(rng, data[8:end])
    return len(header).to_bytes(8, "little") + header + data[end:]


def zip_bytes(rng, data):
    """Aims at the headers and the directory."""
    marks = [at for at in range(len(data)) if data.startswith((b"PK\1\2", b"PK\3\4"), at)]
    start = rng.choice([*marks, *[len(data) - 98] * 5])
    return scrambled(rng, data, range(start, min(start + (30 if data[start + 2] == 3 else 98), len(data))))


def pickle_values(rng, data):
    return pickle_bytes(altered(rng, read_pickle(data, "sample").value, ODD_OBJECTS))


def in_pickle(mutate):
    """Applies a mutation to an archive's pickle, and gives it a true checksum so that it reaches the parser."""

    def apply(rng, data):
        output = io.BytesIO()
        with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(output, "w") as new:
            for name in old.namelist():
                new.writestr(name, mutate(rng, old.read(name)) if name.endswith("data.pkl") else old.read(name))
        return output.getvalue()

    return apply


def head_bytes(rng, data):
    return scrambled(rng, data, range(min(len(data), 3000)))


@contextlib.contextmanager
def mutated(path, mutate, rng):
    original = path.read_bytes()
    path.write_bytes(mutate(rng, original))
    try:
        yield
    finally:
        path.write_bytes(original)
