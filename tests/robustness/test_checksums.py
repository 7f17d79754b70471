"""A torch file's records are checked against their CRC32s as they are read."""

import random
import zlib

import pytest
import torch
import torch.distributed.checkpoint as dcp

import fastconv
from fastconv import _native
from tests.support.checkpoints import assert_same_tensors
from tests.support.command import refusal
from tests.support.models import write_llama

DOWN, QUERY = "model.layers.1.mlp.down_proj.weight", "model.layers.1.self_attn.q_proj.weight"


def flip_a_bit(folder, tensor):
    start = tensor[3, :8].view(torch.uint8).numpy().tobytes()
    (file,) = [path for path in folder.rglob("*") if path.is_file() and start in path.read_bytes()]
    file.write_bytes(file.read_bytes().replace(start, bytes([start[0] ^ 1]) + start[1:]))
    return file


@pytest.mark.parametrize("key", [DOWN, QUERY, "model.embed_tokens.weight"])
@pytest.mark.parametrize("format", ["meta", "megatron-dist", "dcp"])
def test_one_wrong_bit_is_refused_however_its_record_is_cut(format, key, tmp_path):
    tensors = write_llama(tmp_path / "hf", vocab_size=125)  # Megatron pads it.
    source, keywords = tmp_path / "source", {"config": tmp_path / "hf/config.json"}
    if format == "dcp":  # torch puts a checksum after its record, and fastconv before.
        dcp.save(tensors, checkpoint_id=source, no_dist=True)
    else:
        fastconv.convert(tmp_path / "hf", source, format)
    assert_same_tensors(fastconv.load(source, threads=3, **keywords), tensors)
    file = flip_a_bit(source, tensors[key])

    assert f"{file}: archive/data/" in refusal(source, "vllm", tp=2, threads=3, **keywords)
    with pytest.raises(fastconv.FastconvError, match="fails its CRC32"):
        fastconv.load(source, **keywords)


def test_a_file_that_was_saved_without_checksums_is_read(tmp_path):
    tensors = write_llama(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(tensors, tmp_path / "pytorch_model.bin")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same_tensors(fastconv.load(tmp_path), tensors)


@pytest.mark.parametrize("seed", range(20))
def test_reads_may_overlap_and_come_in_any_order(seed):
    chance = random.Random(seed)
    data = chance.randbytes(3000)
    spans = [(10, 990), (1000, 1), (1100, 1800)]
    records = [(start, size, zlib.crc32(data[start : start + size]) ^ (start == 1100)) for start, size in spans]
    checksums, unread = _native.Checksums(records, accelerated=bool(seed % 2)), set(range(3000))
    while unread:
        assert checksums.failures() == ([] if unread & set(range(1100, 2900)) else [1100])
        start = chance.randrange(-300, 3000)
        span = range(3000)[max(start, 0) : max(start + chance.randrange(600), 0)]
        checksums.add(span.start, data[span.start : span.stop])
        unread -= set(span)
    assert checksums.failures() == [1100]
