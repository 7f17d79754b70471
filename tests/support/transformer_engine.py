"""Plain-torch stand-ins for Transformer Engine, which needs a GPU, so that megatron-core can build its default spec.

They have its parameters' names and its `_extra_state`. The layer spec, and so every key, is megatron-core's own.
"""

import torch
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt import experimental_attention_variant_module_specs, gpt_layer_specs
from megatron.core.ssm import gated_delta_net
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.dot_product_attention import DotProductAttention


class HasExtraState:
    def get_extra_state(self):
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state):
        pass


def normalized(x, weight, config):
    scale = weight + 1 if config.layernorm_zero_centered_gamma else weight
    return torch.nn.functional.rms_norm(x, weight.shape, scale, config.layernorm_epsilon)


class Norm(HasExtraState, torch.nn.Module):
    def __init__(self, config, hidden_size, eps):
        super().__init__()
        self.config, self.weight = config, torch.nn.Parameter(torch.zeros(hidden_size))

    def forward(self, x):
        return normalized(x, self.weight, self.config)


class NormThenLinear(ColumnParallelLinear):
    def __init__(self, *args, **keywords):
        super().__init__(*args, **keywords)
        self.layer_norm_weight = torch.nn.Parameter(torch.zeros(self.input_size))

    def forward(self, x):
        return super().forward(normalized(x, self.layer_norm_weight, self.config))


class WholeLinear(HasExtraState, torch.nn.Linear):
    def __init__(self, inputs, outputs, **_):
        super().__init__(inputs, outputs, bias=False)

    def forward(self, x):
        return super().forward(x), None


class Attention(HasExtraState, DotProductAttention):
    def __init__(self, *args, k_channels=None, v_channels=None, **keywords):
        super().__init__(*args, **keywords)


class Provider(LocalSpecProvider):
    def __init__(self, **_):
        pass

    def fuse_layernorm_and_linear(self):
        return True

    def column_parallel_layer_norm_linear(self):
        return NormThenLinear

    def linear(self):
        return WholeLinear

    def layer_norm(self, rms_norm=False, for_qk=False):
        return Norm

    def core_attention(self):
        return Attention


def install():
    gpt_layer_specs.TESpecProvider = experimental_attention_variant_module_specs.TESpecProvider = Provider
    gpt_layer_specs.TENorm = Norm
    LocalSpecProvider.core_attention = Provider.core_attention  # Its own rejects the sizes of latent attention.
    multi_latent_attention.TELinear = WholeLinear
    gated_delta_net.HAVE_FLA = True
    gated_delta_net.l2norm = lambda x: x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
