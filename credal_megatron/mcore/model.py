"""A Llama-style language model or classifier on Megatron's `GPTModel`, for packed documents."""

from dataclasses import replace
from functools import partial
from typing import Any, override

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    gather_from_tensor_model_parallel_region,
    model_parallel_cuda_manual_seed,
)
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from torch import Tensor

from ..config import Config, ModelConfig
from ..core.heads import ChoiceHead
from ..core.rope import rotations
from ..sizes import chunk_layers, padded_rows
from .branches import Branches, BranchingDocuments
from .core_attention import CredalCoreAttention, GatedCoreAttention, SoftmaxCoreAttention
from .cpu_layers import adapt_layer
from .environment import hide_attention_backend_variables
from .llama import RMSNorm, RotaryAttention
from .output import OutputLayer
from .spec import with_core_attention, with_submodules


class LanguageModel(GPTModel):
    """One pipeline chunk. Its weights are uninitialised: see `checkpoint.initial`.

    A classifier differs only in its output layer, which has a row for each class. A multiple-choice model adds a head,
    which `options.choose` applies.
    """

    @hide_attention_backend_variables()
    def __init__(self, model: ModelConfig, config: TransformerConfig, vp_stage: int | None) -> None:
        assert model.vocab_size is not None
        credal = GatedCoreAttention if model.head_gating else CredalCoreAttention
        layer = with_core_attention(
            get_gpt_layer_local_spec(normalization="RMSNorm"),
            partial(credal, length_exponent=model.effective_length_exponent)
            if model.attention == "credal"
            else SoftmaxCoreAttention,
        )
        attention = layer.submodules.self_attention
        options = {"model": model, "attn_mask_type": AttnMaskType.causal if model.causal else AttnMaskType.no_mask}
        attention = replace(attention, module=RotaryAttention, params=attention.params | options)
        layer = with_submodules(layer, input_layernorm=RMSNorm, self_attention=attention, pre_mlp_layernorm=RMSNorm)
        super().__init__(
            config,
            TransformerBlockSubmodules([layer] * get_num_layers_to_build(config, vp_stage), RMSNorm),
            vocab_size=padded_rows(model.vocab_size, config.tensor_model_parallel_size),
            max_sequence_length=1,  # only learned positions have one
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=vp_stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=vp_stage),
            share_embeddings_and_output_weights=model.tied,
            position_embedding_type="none",  # RotaryAttention has its own
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
            vp_stage=vp_stage,
        )
        self.settings = model
        if not torch.cuda.is_available():
            for built in self.decoder.layers:
                adapt_layer(built)
        if not self.post_process:
            return
        if model.classes:
            rows = padded_rows(model.outputs, config.tensor_model_parallel_size)
            self.output_layer = ColumnParallelLinear(
                model.hidden_size, rows, config=config, init_method=config.init_method, bias=False
            )
        weight = self.output_layer.weight
        self.output_layer = OutputLayer(weight, model.outputs, self.pg_collection.tp, config.sequence_parallel)
        if model.choice_head:
            self.choice_head = ChoiceHead(model.choice_head, model.hidden_size, model.vacuities, config.params_dtype)
            if not model.has_output_layer:
                del self.output_layer

    @override
    def forward(self, tokens: Tensor, positions: Tensor, bounds: Tensor, labels: Tensor | None = None) -> Tensor:
        """The hidden states; on the last stage, each token's loss [S] or, without labels, this rank's logits."""
        hidden = self.hidden_states(tokens, positions, bounds)
        if not self.post_process:
            return hidden
        return self.logits(hidden) if labels is None else self.token_losses(hidden, labels)

    def hidden_states(
        self, tokens: Tensor, positions: Tensor, bounds: Tensor, branches: Branches | None = None
    ) -> Tensor:
        """This chunk's output.

        Args:
            tokens: [S], this context-parallel rank's part of the packed sequence.
            positions: [S], each token's place in its document.
            bounds: The documents' bounds in the whole sequence, on the host.
            branches: The documents that continue the first tokens of others.
        """
        hidden = self.embedding(tokens[None], None) if self.pre_process else None
        if hidden is not None and self.config.recompute_granularity and not hidden.requires_grad:
            # The embedding is frozen, and a recomputed layer gets gradients only if its input wants one.
            hidden = hidden.detach().requires_grad_()
        documents = BranchingDocuments(qkv_format="sbhd", cu_seqlens_q=bounds, branches=branches)
        turns = rotations(positions, self.settings.head_dim, self.settings.rope_theta, self.settings.rope_scaling)
        return self.decoder(hidden, None, rotary_pos_emb=turns, packed_seq_params=documents)

    def logits(self, hidden: Tensor) -> Tensor:
        """This rank's columns."""
        return self._output(hidden)

    def summed_loss(self, hidden: Tensor, labels: Tensor, scored: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The sum of the tokens' losses, and each of them [S] without a gradient. See `OutputLayer`."""
        return self._output(hidden, labels, scored, "sum")

    def token_losses(self, hidden: Tensor, labels: Tensor, scored: Tensor | None = None) -> Tensor:
        """[S], for a loss that weighs them unequally."""
        return self._output(hidden, labels, scored, "each")[1]

    @torch.no_grad()
    def predictions(self, hidden: Tensor) -> Tensor:
        """Each token's likeliest class. It gathers the logits, which a vocabulary's would be too large for."""
        return gather_from_tensor_model_parallel_region(self.logits(hidden), self.pg_collection.tp).argmax(1)

    def _output(self, hidden: Tensor, *arguments: Any) -> Any:
        tied = self.shared_embedding_or_output_weight() if self.share_embeddings_and_output_weights else None
        return self.output_layer(hidden, tied, *arguments)


def start_megatron(config: Config) -> None:
    """Make Megatron's process groups, once the default one exists."""
    parallel = config.parallel
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=parallel.tensor,
        pipeline_model_parallel_size=parallel.pipeline,
        virtual_pipeline_model_parallel_size=parallel.virtual_stages,
        context_parallel_size=parallel.context,
        distributed_timeout_minutes=config.run.timeout_minutes + 1,  # the watchdog names a hung rank first
        create_gloo_process_groups=False,
    )
    model_parallel_cuda_manual_seed(0)  # Megatron wants its generators, though the model draws nothing


def build_chunks(config: Config) -> list[LanguageModel]:
    """This rank's part of the model: one chunk, or several on an interleaved pipeline."""
    megatron = transformer_config(config)
    stages = range(config.parallel.interleave) if config.parallel.interleave > 1 else [None]
    return [LanguageModel(config.model, megatron, stage) for stage in stages]


def transformer_config(config: Config) -> TransformerConfig:
    model, parallel = config.model, config.parallel
    dtype = torch.bfloat16 if config.train.precision == "bf16" else torch.float32
    recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return TransformerConfig(
        num_layers=model.layers,
        hidden_size=model.hidden_size,
        ffn_hidden_size=model.ffn_size,
        num_attention_heads=model.heads,
        num_query_groups=model.kv_heads,
        kv_channels=model.head_dim,
        window_size=None if model.window is None else (model.window - 1, 0),
        window_attn_skip_freq=[int(window is not None) for window in model.windows],
        normalization="RMSNorm",
        layernorm_epsilon=model.norm_eps,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        add_qkv_bias=model.qkv_bias,
        attention_dropout=0.0,
        hidden_dropout=0.0,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        perform_initialization=False,
        tensor_model_parallel_size=parallel.tensor,
        sequence_parallel=parallel.sequence and parallel.tensor > 1,
        context_parallel_size=parallel.context,
        pipeline_model_parallel_size=parallel.pipeline,
        virtual_pipeline_model_parallel_size=parallel.virtual_stages,
        pipeline_model_parallel_layout=_pipeline_layout(config) if parallel.pipeline > 1 else None,
        # Batched, the two directions of an interleaved two-stage pipeline swap their tensors.
        batch_p2p_comm=parallel.interleave == 1,
        # The schedule then leaves the loss's scale to us.
        calculate_per_token_loss=True,
        bias_activation_fusion=torch.cuda.is_available(),  # on a CPU, compiling it takes longer than it saves
        **(recompute if config.train.recompute else {}),
    )


def _pipeline_layout(config: Config) -> list[list[str]]:
    layout = [["decoder"] * layers for layers in chunk_layers(config)]
    layout[0].insert(0, "embedding")
    layout[-1].append("loss")
    return layout
