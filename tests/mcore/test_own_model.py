"""`with_credal_attention` and `observe` on a stock GPTModel, against one with the reference attention."""

import sys
import zlib
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from megatron.core import parallel_state
from megatron.core.inference.contexts import StaticInferenceContext
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from credal_megatron import reference_attention
from credal_megatron.mcore import Alpha0Statistics, CredalCoreAttention, observe, with_credal_attention
from credal_megatron.mcore.spec import with_core_attention, with_submodules
from examples import own_loop
from tests.ranks import megatron, run_ranks

RECOMPUTE = {
    "none": {},
    "full": {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
    "selective": {"recompute_granularity": "selective"},
}


class PlainAttention(torch.nn.Module):
    def __init__(self, **_):
        super().__init__()
        self.offset = None

    def forward(self, q, k, v, *_, **__):
        result = reference_attention(*(x.permute(1, 2, 0, 3) for x in (q, k, v)), offset=self.offset)
        self.vacuity = result.vacuity
        return result.output.permute(2, 0, 1, 3).flatten(2)


def seeded(name, shape):
    return 0.2 * torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))


def local_parameters(model):
    """Each parameter, its name in the whole model, and a function from the whole tensor to this rank's part."""
    rank, ranks = parallel_state.get_tensor_model_parallel_rank(), parallel_state.get_tensor_model_parallel_world_size()
    for name, parameter in model.named_parameters():
        words, shape = name.split("."), list(parameter.shape)
        if words[1] == "layers":
            words[2] = str(model.decoder.layers[int(words[2])].layer_number - 1)
        parts, axis = (ranks, parameter.partition_dim) if getattr(parameter, "tensor_model_parallel", 0) else (1, 0)
        shape[axis] *= parts
        yield parameter, ".".join(words), shape, lambda x, n=parts, axis=axis: x.chunk(n, axis)[rank % n]


def make_model(config, spec):
    model = own_loop.make_model(config, spec)
    for parameter, name, shape, part in local_parameters(model):
        parameter.data.copy_(part(seeded(name, shape)))
    return model


def save_expected(path, offset):
    with megatron() as device:
        model = make_model(own_loop.make_config(1, 1), with_core_attention(get_gpt_layer_local_spec(), PlainAttention))
        parameters = dict(model.named_parameters())
        for i, layer in enumerate(model.decoder.layers):
            prefix = f"decoder.layers.{i}.self_attention.evidence_offset."
            bias, weight = (
                seeded(prefix + name, shape).to(device).requires_grad_()
                for name, shape in (("bias", 4), ("weight", (4, 32)))
            )
            parameters |= {prefix + "bias": bias, prefix + "weight": weight}

            def set_offset(attention, inputs, bias=bias, weight=weight):
                by_query = bias[:, None] + (inputs[0] @ weight.T).permute(1, 2, 0)
                attention.core_attention.offset = {"none": None, "head": bias[:, None], "query": by_query}[offset]

            layer.self_attention.register_forward_pre_hook(set_offset)
        seen = []
        for tokens, labels, real in own_loop.random_batches(3):
            losses = model(tokens, None, None, labels=labels)
            vacuity = torch.stack([layer.self_attention.core_attention.vacuity for layer in model.decoder.layers])
            (((losses + 0.5 * vacuity.mean((0, 2))) * real).mean() / 3).backward()
            seen.append(vacuity.detach().transpose(1, 2)[:, :, real])
        torch.save(({name: x.grad for name, x in parameters.items()}, torch.cat(seen, -1).cpu()), path)


def compare(path, offset, tensor, pipeline, recompute):
    with megatron(tensor_model_parallel_size=tensor, pipeline_model_parallel_size=pipeline):
        config = own_loop.make_config(tensor, pipeline, **RECOMPUTE[recompute])
        model = make_model(config, with_credal_attention(get_gpt_layer_local_spec(), offset))
        statistics = Alpha0Statistics(config)
        own_loop.forward_backward(model, own_loop.random_batches(3), statistics)
        gradients, vacuity = torch.load(path)
        for parameter, name, _, part in local_parameters(model):
            torch.testing.assert_close(
                parameter.grad.cpu(), part(gradients[name]).cpu(), rtol=1e-4, atol=1e-7, msg=name
            )
        summary = statistics.reduce()
        assert (summary.tokens == vacuity.size(-1)).all()
        torch.testing.assert_close(summary.vacuity.float(), vacuity.mean(-1))
        assert not statistics.reduce().tokens.any()


@pytest.mark.parametrize(
    ("offset", "tensor", "pipeline", "recompute"),
    [
        ("none", 1, 1, "none"),
        ("none", 1, 2, "selective"),
        ("head", 2, 1, "selective"),
        ("query", 1, 1, "full"),
        pytest.param("query", 2, 2, "full", marks=pytest.mark.gpu_check),
    ],
)
def test_gradients_and_statistics_in_the_example_loop(tmp_path, offset, tensor, pipeline, recompute):
    run_ranks(1, save_expected, tmp_path / "expected.pt", offset)
    run_ranks(tensor * pipeline, compare, tmp_path / "expected.pt", offset, tensor, pipeline, recompute)


def run_example():
    sys.argv = ["own_loop.py", "--tensor", "2", "--pipeline", "2"]
    own_loop.main()


def test_the_example_lowers_vacuity():
    lines = [line for line in run_ranks(4, run_example).log.splitlines() if line.startswith("step")]
    vacuities = [float(line.split()[-1]) for line in lines]
    assert len(vacuities) == 5
    assert vacuities[-1] < vacuities[0] - 0.01


def decode():
    with megatron(), torch.no_grad():
        spec = with_credal_attention(get_gpt_layer_local_spec(), "query")
        model = make_model(own_loop.make_config(1, 1), spec).eval()
        tokens = own_loop.random_batches(1)[0][0]
        context = StaticInferenceContext(len(tokens), own_loop.LENGTH)
        context.materialize_only_last_token_logits = False
        pieces = []
        for piece in tokens.split([20, 1, 3], 1):
            pieces.append(model(piece, None, None, inference_context=context, runtime_gather_output=True))
            context.sequence_len_offset += piece.size(1)
        torch.testing.assert_close(torch.cat(pieces, 1), model(tokens, None, None))


@pytest.mark.gpu_check
def test_cached_decoding_equals_one_pass():
    run_ranks(1, decode)


def offset_without_a_separate_norm():
    with megatron() as device:
        spec = with_submodules(get_gpt_layer_local_spec(), input_layernorm=IdentityOp)
        attention = (
            make_model(own_loop.make_config(1, 1), with_credal_attention(spec, "query"))
            .decoder.layers[0]
            .self_attention
        )
        inputs = []
        attention.evidence_offset.register_forward_pre_hook(lambda _, x: inputs.append(x[0]))
        attention(100 * torch.randn(5, 2, 32, device=device), None)
        torch.testing.assert_close(inputs[0].square().mean(-1).cpu(), torch.ones(5, 2))


def test_the_query_offset_normalises_when_the_layer_has_no_norm_of_its_own():
    run_ranks(1, offset_without_a_separate_norm)


def backward_inside_the_block():
    with megatron():
        tokens, _, real = own_loop.random_batches(1)[0]
        spec, gradients = with_credal_attention(get_gpt_layer_local_spec()), []
        for options in RECOMPUTE.values():
            model = make_model(own_loop.make_config(1, 1, **options), spec)
            with observe(model, real, uncertainty=True) as seen:
                model(tokens, None, None)
                seen.uncertainty.sum().backward()
                with pytest.raises(RuntimeError, match="one forward pass"):
                    model(tokens, None, None)
            gradients.append(model.embedding.word_embeddings.weight.grad)
        assert gradients[0].any()
        torch.testing.assert_close(gradients[1:], [gradients[0]] * 2)
        with observe(model, real[:1]), pytest.raises(ValueError, match="real must be"):
            model(tokens, None, None)


def test_a_backward_pass_inside_observe_keeps_its_gradient():
    run_ranks(1, backward_inside_the_block)


class OwnAttention(SelfAttention):
    pass


def dynamic_batching():
    with megatron():
        stock = get_gpt_layer_local_spec()
        own = with_submodules(stock, self_attention=replace(stock.submodules.self_attention, module=OwnAttention))
        for spec in (stock, own):
            model = make_model(own_loop.make_config(1, 1), with_credal_attention(spec))
            assert model(own_loop.random_batches(1)[0][0], None, None).isfinite().all()
            context = SimpleNamespace(is_static_batching=lambda: False)
            with pytest.raises(ValueError, match="dynamic batching"):
                model.decoder.layers[0].self_attention(None, attention_mask=None, inference_context=context)


def test_the_inference_path_that_would_run_softmax_is_refused():
    run_ranks(1, dynamic_batching)


def observe_softmax():
    with megatron(), pytest.raises(ValueError, match="with_credal_attention"):
        observe(
            own_loop.make_model(own_loop.make_config(1, 1), get_gpt_layer_local_spec()), torch.ones(1, 1)
        ).__enter__()


def test_observing_a_softmax_model_is_refused():
    run_ranks(1, observe_softmax)


def test_specs_are_copied_and_blocks_are_followed():
    spec = get_gpt_layer_local_spec()
    block = with_credal_attention(TransformerBlockSubmodules([spec, spec]), "head", length_exponent=1.0)
    builders = [x.submodules.self_attention.submodules.core_attention for x in block.layer_specs]
    assert [(x.func, x.keywords) for x in builders] == [(CredalCoreAttention, {"length_exponent": 1.0})] * 2
    assert spec.submodules.self_attention.submodules.core_attention not in builders
    with pytest.raises(ValueError, match="part of the offset"):
        with_credal_attention(spec, length_exponent=1.0)
    with pytest.raises(ValueError, match="not a GPT layer spec"):
        with_credal_attention(replace(spec, submodules=None))
    with pytest.raises(ValueError, match="evidence_offset"):
        with_credal_attention(spec, "heads")
