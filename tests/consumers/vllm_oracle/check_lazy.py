"""The plug-in's lazy path against vLLM's default loader, at TP 2. Run it with `make test-vllm`."""

import shutil
import traceback
from importlib import import_module
from unittest import mock

import pytest
import torch
import transformers

import fastconv
from fastconv.lazy_tensors.contents import Contents
from tests.consumers.vllm_oracle import building, kernels, ranks
from tests.support.checkpoints import assert_same_tensors, edit_json, read_hf, read_json
from tests.support.families import FAMILIES, tiny_model
from tests.support.models import save_hf, write_with_transformers

SIZES = {"hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 256, "max_position_embeddings": 64}
WIDE = SIZES | {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128}  # For whole blocks of 128 in each rank.
EXPERTS = {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
ONE_TO_ONE = {"num_key_value_heads": 4}
WITH_TABLE = {
    "mixtral": EXPERTS,
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "phi3": {},
    "bloom": {"n_head": 4, "hidden_size": 128},
}
WITHOUT_TABLE = {
    "cohere": {},
    "exaone4": {},
    "falcon": {"new_decoder_architecture": True, "num_kv_heads": 2},
    "gemma": {"head_dim": 32},
    "glm4": {"head_dim": 32},
    "gpt2": {"activation_function": "gelu", **ONE_TO_ONE},
    "gpt_neox": ONE_TO_ONE,
    "granitemoe": EXPERTS,
    "mamba2": {"num_heads": 8, "head_dim": 32, "n_groups": 2, "state_size": 16},
    "olmo2": {},
    "olmoe": EXPERTS,
    "opt": {"ffn_dim": 256, "word_embed_proj_dim": 128, **ONE_TO_ONE},
    "phi": ONE_TO_ONE,
    "stablelm": {},
    "starcoder2": {},
}
SCHEMES = ("fp8", "fp8-block", "int8", "int4", "nvfp4", "mxfp4", "mxfp8")
QUANTIZED = [f"qwen3 {scheme}" for scheme in SCHEMES] + [f"qwen3_moe {scheme}" for scheme in SCHEMES[:4]]
EXPERT_PARALLEL = ["mixtral ep", "gpt_oss ep", "deepseek_v3 ep"]
EQUAL = [*sorted({*WITH_TABLE, *FAMILIES}), *WITHOUT_TABLE, *QUANTIZED, *EXPERT_PARALLEL, "bge_m3", "llama online"]
# A tensor that a checkpoint lacks, and the parameter that the plug-in must then name.
SHORT = {
    "olmo2 short": ("model.layers.1.self_attn.k_proj.weight", "model.layers.1.self_attn.qkv_proj.weight"),
    "stablelm short": ("model.layers.0.self_attn.o_proj.weight", "model.layers.0.self_attn.o_proj.weight"),
    "olmoe short": ("model.layers.1.mlp.experts.2.up_proj.weight", "w13_weight"),
}


def write_bge_m3(folder):
    """Its heads are `secondary_weights`, in files of their own."""
    config = transformers.XLMRobertaConfig(**SIZES, num_hidden_layers=1, vocab_size=104)
    transformers.XLMRobertaModel(config).bfloat16().save_pretrained(folder)
    edit_json(folder / "config.json", architectures=["BgeM3EmbeddingModel"])
    for name, rows in (("sparse", 1), ("colbert", 128)):
        torch.save(torch.nn.Linear(128, rows).state_dict(), folder / f"{name}_linear.pt")


def write(case, folder):
    family, _, variant = case.partition(" ")
    saved = folder.with_name("saved")
    if case in QUANTIZED:
        write_with_transformers(saved, family, **WIDE, **EXPERTS if family.endswith("moe") else {})
        fastconv.convert(saved, folder, "hf", quant=variant, sync=False)
    elif family in FAMILIES and family not in WITH_TABLE:
        tiny_model(family).save_pretrained(saved)
        fastconv.convert(saved, folder, "hf", sync=False)  # vLLM cannot load every folder that transformers saves.
    elif family == "bge_m3":
        write_bge_m3(folder)
    else:
        sizes = {} if family == "bloom" else SIZES
        write_with_transformers(folder, family, **sizes | (WITH_TABLE | WITHOUT_TABLE)[family])
    if case in SHORT:
        tensors = read_hf(folder)
        del tensors[SHORT[case][0]]
        save_hf(folder, read_json(folder / "config.json"), tensors)


def configs(case, folder):
    """For the default loader; for the plug-in on the same folder; and for the plug-in with the `src` setting."""
    options = {"enable_expert_parallel": case in EXPERT_PARALLEL}
    if case.endswith("online"):
        options["quantization"] = "fp8"
    found = [ranks._config(2, 1, folder, load_format=how, **options) for how in ("auto", "fastconv")]
    if case not in QUANTIZED and case not in SHORT:
        base = shutil.copytree(folder, folder.with_name("base"), ignore=shutil.ignore_patterns("*.safetensors", "*.pt"))
        settings = {"model_loader_extra_config": {"src": str(folder)}}
        found.append(ranks._config(2, 1, base, load_format="fastconv", **options, **settings))
    return found


def scaled_fp8_quant(weight, scale):
    """Stands in for the kernel with which the server quantizes a layer as soon as it has been filled."""
    return (weight / scale).to(torch.float8_e4m3fn), scale


def check(case, default, others):
    if case in SHORT:
        with pytest.raises(fastconv.FastconvError, match=f"{SHORT[case][1]} wholly or partly unfilled"):
            building.loaded(others[0])
        return
    want = building.loaded(default).state_dict()
    for config in others:
        with mock.patch.object(Contents, "_allocate", autospec=True, side_effect=Contents._allocate) as allocate:
            assert_same_tensors(building.loaded(config).state_dict(), want)
        read = [call.args[0].recipe.output for call in allocate.call_args_list]
        assert [output.key for output in read if output.size > 4096] == [], "these were read, not just copied"


@pytest.fixture(scope="module")
def errors(request, tmp_path_factory):
    """A folder with the tracebacks of each chosen case."""
    root, jobs = tmp_path_factory.mktemp("lazy"), {}
    kernels.accept_any_scheme()
    chosen = [item.callspec.params["case"] for item in request.session.items if item.module is request.module]
    for case in dict.fromkeys(["mixtral", *chosen]):
        (root / case).mkdir()
        try:
            write(case, root / case / "hf")
            jobs[case] = configs(case, root / case / "hf")
            building.utils.get_model_architecture(jobs[case][0].model_config)  # Imported once, for both ranks.
        except Exception:
            (root / case / "error-start").write_text(traceback.format_exc())

    def work(rank):
        import_module("fastconv.integrations.vllm.loading").load_by_table = lambda *_: "this is a test."
        import_module("vllm._custom_ops").scaled_fp8_quant = scaled_fp8_quant
        for case, (default, *others) in jobs.items():
            try:
                check(case, default, others)
            except (Exception, pytest.fail.Exception):
                (root / case / f"error-{rank}").write_text(traceback.format_exc())

    building.in_ranks(work, jobs["mixtral"][0], root)
    return lambda case: [path.read_text() for path in (root / case).glob("error-*")]


@pytest.mark.parametrize("case", EQUAL)
def test_a_model_gets_exactly_the_parameters_of_the_default_loader(case, errors):
    assert errors(case) == []


@pytest.mark.parametrize("case", SHORT)
def test_a_checkpoint_that_lacks_a_tensor_stops_the_server(case, errors):
    assert errors(case) == []
