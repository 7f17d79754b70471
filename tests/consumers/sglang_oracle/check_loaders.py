"""fastconv against the real SGLang, whose default loader gives the answer. Run it with `make test-sglang`."""

import traceback

import pytest

import fastconv
from fastconv.cli.stub import stub
from fastconv.consumers.sglang import Sglang
from tests.consumers.sglang_oracle import ranks
from tests.support.checkpoints import assert_same_tensors, edit_json, read_hf, read_json
from tests.support.families import tiny_model
from tests.support.models import save_hf, write_with_transformers

SIZES = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 512, "head_dim": 64}
EXPERTS = {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
# For each family: SGLang's module, and the settings of a model that is not a `tiny_model`.
FAMILIES = {
    "llama": ("llama", {}),
    "mistral": ("mistral", {}),
    "phi3": ("llama", {}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {}),
    "mixtral": ("mixtral", EXPERTS),
    "qwen3_moe": ("qwen3_moe", EXPERTS),
    "olmo2": ("olmo2", {}),
    "qwen2_moe": ("qwen2_moe", None),
    "qwen3_next": ("qwen3_next", None),
    "deepseek_v3": ("deepseek_v2", None),
    "glm4_moe": ("glm4_moe", None),
    "gpt_oss": ("gpt_oss", None),
    "gemma2": ("gemma2", None),
    "gemma3_text": ("gemma3_causal", None),
    "ministral3": ("ministral3", None),
    "granite": ("granite", None),
}
# SGLang reads these, and transformers 5 does not write them.
FIELDS = {
    "deepseek_v3": {"moe_layer_freq": 1},
    "gemma2": {"hidden_act": "gelu_pytorch_tanh"},
    "qwen3_next": {"full_attention_interval": 2},
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 32}
# SGLang has no dense layers in the first, and on a CPU no plain rope in the second.
CHANGES = {"qwen2_moe": {"decoder_sparse_step": 1}, "deepseek_v3": {"rope_parameters": YARN}}
WITHOUT_MEGATRON = ("olmo2", "gemma2", "gemma3_text", "ministral3", "granite")
QUANTIZED = [f"qwen3 {scheme}" for scheme in ("fp8", "fp8-block", "int8", "int4")] + ["qwen3_moe fp8-block"]
SHORT = "olmo2 short"


def write(case, root):
    """`hf` is for the default loader, and `stub` for the plug-in."""
    family, _, scheme = case.partition(" ")
    saved, hf = root / "saved", root / "hf"
    if (settings := FAMILIES[family][1]) is None:
        tiny_model(family, **CHANGES.get(family, {})).save_pretrained(saved)
    else:
        write_with_transformers(saved, family, **SIZES | settings | ({"head_dim": 128} if case in QUANTIZED else {}))
    edit_json(saved / "config.json", **FIELDS.get(family, {}))
    if case == SHORT:
        tensors = {key: tensor for key, tensor in read_hf(saved).items() if "1.self_attn.k_proj" not in key}
        save_hf(hf, read_json(saved / "config.json"), tensors)
        return
    fastconv.convert(saved, hf, "hf", quant=scheme or None, sync=False)
    if family not in WITHOUT_MEGATRON:
        fastconv.convert(saved, saved := root / "megatron", "megatron", sync=False)
    stub(str(saved), str(root / "stub"), quant=scheme or None)
    for tp in (1, 2) if case in Sglang.loads_rank_files_of else ():
        fastconv.convert(hf, root / f"tp{tp}", "vllm", tp=tp, options={"version": "sglang"}, sync=False)


def check(case, root, tp):
    if case == SHORT:
        with pytest.raises(fastconv.FastconvError, match=r"1\.self_attn\.qkv_proj\.weight wholly or partly unfilled"):
            ranks.start(root / "hf", "fastconv")
        return
    want = ranks.tensors_of(ranks.start(root / "hf", "auto")[1])
    for name, load_format in (("hf", "fastconv"), ("stub", "fastconv"), (f"tp{tp}", "sharded_state")):
        if load_format == "fastconv" or (root / name).exists():
            assert_same_tensors(ranks.tensors_of(ranks.start(root / name, load_format)[1]), want)
    if tp > 1:
        assert_same_tensors(ranks.tensors_of(ranks.start(root / "stub", "fastconv", share_reads=True)[1]), want)


@pytest.fixture(scope="module")
def errors(request, tmp_path_factory):
    """The tracebacks of each chosen case. All share their ranks, which take longer to start than a model to load."""
    root = tmp_path_factory.mktemp("sglang")
    chosen = [item.callspec.params for item in request.session.items if item.module is request.module]

    def noting_errors(case, name, function, *arguments):
        try:
            function(case, root / case, *arguments)
        except (Exception, pytest.fail.Exception):
            (root / case / f"error-{name}").write_text(traceback.format_exc())

    cases = dict.fromkeys(params["case"] for params in chosen)
    for case in cases:
        (root / case).mkdir()
        ranks.add_models(FAMILIES[case.partition(" ")[0]][0])
        noting_errors(case, "of-writing", write)
    for tp in {params["tp"] for params in chosen}:
        ranks.in_ranks(lambda rank, tp=tp: [noting_errors(case, f"{tp}-{rank}", check, tp) for case in cases], tp, root)
    return lambda case, tp: [path.read_text() for path in (root / case).glob(f"error-[o{tp}]*")]


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("case", [*FAMILIES, *QUANTIZED])
def test_a_folder_a_stub_and_any_rank_files_give_the_parameters_of_the_default_loader(case, tp, errors):
    assert errors(case, tp) == []


@pytest.mark.parametrize(("case", "tp"), [(SHORT, 2)])
def test_a_checkpoint_that_lacks_a_tensor_stops_the_server(case, tp, errors):
    assert errors(case, tp) == []
