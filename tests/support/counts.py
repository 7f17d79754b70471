"""What Linux counts of this process's reads."""

from pathlib import Path

# One layer of the benchmark's reference model.
REFERENCE_LAYER = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 1,
}


def _counters():
    return {
        name: int(count)
        for name, count in (line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    }


def bytes_per_read(work):
    before = _counters()
    work()
    after = _counters()
    return (after["rchar"] - before["rchar"]) / (after["syscr"] - before["syscr"])


def bytes_read(function, *args, **keywords):
    before = _counters()
    function(*args, **keywords)
    return _counters()["rchar"] - before["rchar"]
