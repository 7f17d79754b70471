"""The real Megatron-Bridge judges what fastconv writes. Run it with `make test-bridge`.

The answer is the model that Bridge itself makes of the Hugging Face folder, with its own mapping of every tensor.
"""

import os
import traceback

import pytest
import torch

import fastconv
from tests.consumers.bridge.without_gpu import import_bridge
from tests.support.checkpoints import edit_json, load_torch
from tests.support.megatron_models import BRIDGE_MODELS, write_bridge_model

# Those that shape what a model computes, and that no tensor shows.
SETTINGS = """
    layernorm_epsilon layernorm_zero_centered_gamma normalization activation_func gated_linear_unit softmax_scale
    activation_func_clamp_value attention_output_gate rotary_base rotary_percent rotary_interleaved window_size
    position_embedding_type share_embeddings_and_output_weights num_query_groups vocab_size
"""
OF_EXPERTS = "moe_router_topk moe_router_score_function moe_router_enable_expert_bias moe_shared_expert_gate"
OWN_SETTINGS = {
    "dsa_indexer_topk": "dsa_indexer_topk dsa_indexer_rope_interleaved attention_latent_norm_epsilon",
    "csa_compress_ratios": "csa_compress_ratios csa_window_size csa_compress_rotary_base rotary_scaling_factor",
    "final_logit_softcapping": "final_logit_softcapping attention_k_eq_v",
    "num_moe_experts": OF_EXPERTS,
}
LAYOUTS = {  # Any other has TP 2.
    "qwen3_5_text": {"pp": 2},
    "qwen3_5_moe": {"pp": 2},
    "qwen3_5_moe_text": {"ep": 2},
    "glm_moe_dsa": {"pp": 2},
    "deepseek_v4": {"ep": 2},
}


@pytest.fixture(scope="module", autouse=True)
def bridge():
    torch.set_num_threads(1)  # Threads do not survive a fork.
    import_bridge()


def on_ranks(check, folder, tp=1, pp=1, ep=1):
    """Megatron keeps its groups in globals, so even one rank gets a process of its own."""
    from megatron.core import parallel_state

    count, children = tp * pp * ep, []
    for rank in range(count):
        children.append(os.fork())
        if children[-1] == 0:
            try:
                store = f"file://{folder}/store"
                torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=count)
                parallel_state.initialize_model_parallel(tp, pp, expert_model_parallel_size=ep)
                check(rank)
            except BaseException:
                (folder / f"failure{rank}").write_text(traceback.format_exc())
                os._exit(1)
            os._exit(0)
    statuses = [os.waitpid(child, 0)[1] for child in children]
    assert not any(statuses), "".join(path.read_text() for path in folder.glob("failure*"))


def imported(hf, tp=1, pp=1, ep=1):
    """Bridge's config of the model, and the model with its weights."""
    from megatron.bridge import AutoBridge

    bridge = AutoBridge.from_hf_pretrained(hf)
    has_builder = getattr(bridge._model_bridge, "USE_MODEL_CONFIG_FOR_CONVERSION", False)
    config = bridge.get_model_config() if has_builder else bridge.to_megatron_provider()
    config.tensor_model_parallel_size, config.pipeline_model_parallel_size = tp, pp
    config.expert_model_parallel_size, config.expert_tensor_parallel_size = ep, tp
    config.use_cpu_initialization, config.pipeline_dtype = True, torch.bfloat16
    if has_builder:
        return config, bridge.get_model(config, wrap_with_ddp=False, mixed_precision_wrapper=None)
    config.finalize()
    return config, config.provide_distributed_model(wrap_with_ddp=False, use_cpu_initialization=True)


def tensors_of(chunks):
    from megatron.core.utils import unwrap_model

    state = unwrap_model(chunks[0]).state_dict()
    return {key: tensor for key, tensor in state.items() if tensor is not None and "_extra_state" not in key}


def assert_holds(got, want):
    """The dtypes may differ, since Megatron casts as it loads."""
    assert sorted(want.keys() - got.keys()) == []
    assert [key for key, tensor in want.items() if not torch.equal(got[key].to(tensor.dtype), tensor)] == []


def settings_of(config):
    names = SETTINGS.split()
    names += [name for switch, own in OWN_SETTINGS.items() if getattr(config, switch, None) for name in own.split()]
    values = {name: getattr(config, name, None) for name in names}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def source_and_answer(name, folder):
    """Bridge has no DeepSeek-V3.2, but GLM-5 is the same model with another order in its indexer's rope."""
    source = write_bridge_model(name, folder / "hf")
    if name != "deepseek_v32":
        return source, source
    answer = write_bridge_model(name, folder / "answer")
    as_glm = {"model_type": "glm_moe_dsa", "architectures": ["GlmMoeDsaForCausalLM"], "indexer_rope_interleave": False}
    edit_json(answer / "config.json", **as_glm)
    return source, answer


@pytest.mark.parametrize("name", BRIDGE_MODELS)
def test_bridge_opens_torch_dist_unaided_and_gets_the_model_that_it_imports(name, tmp_path):
    source, answer = source_and_answer(name, tmp_path)
    report = fastconv.convert(source, tmp_path / "run", "megatron-dist", sync=False)

    def check(rank):
        from megatron.bridge.training.model_load_save import load_megatron_model, load_model_config

        config, model = imported(answer)
        for variable in [name for name in os.environ if name.startswith("NVTE_")]:  # The first model's kernels.
            del os.environ[variable]
        loaded = tensors_of(load_megatron_model(str(tmp_path / "run/release"), use_cpu_init=True))
        assert loaded.keys() == tensors_of(model).keys()
        assert_holds(loaded, tensors_of(model))
        own, _ = load_model_config(str(tmp_path / "run/release"))
        own.finalize()
        assert settings_of(own) == settings_of(config)

    assert not report.warnings
    on_ranks(check, tmp_path)


@pytest.mark.parametrize("name", BRIDGE_MODELS)
def test_each_rank_file_holds_what_bridge_gives_that_rank(name, tmp_path):
    source, answer = source_and_answer(name, tmp_path)
    layout, options = LAYOUTS.get(name, {"tp": 2}), {"make_vocab_size_divisible_by": 1}
    fastconv.convert(source, tmp_path / "run", "megatron", **layout, options=options, sync=False)
    files = sorted((tmp_path / "run").rglob("*.pt"))

    def check(rank):
        assert_holds(load_torch(files[rank])["model"], tensors_of(imported(answer, **layout)[1]))

    on_ranks(check, tmp_path, **layout)
