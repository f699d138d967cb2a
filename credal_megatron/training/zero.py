"""The DeepSpeed engine of one rank. Every DeepSpeed name that is not public is used here and only here."""

import io
from collections.abc import Callable, Iterator
from contextlib import nullcontext, redirect_stdout
from functools import partial
from types import SimpleNamespace
from typing import Any, override

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from megatron.core import parallel_state
from torch import Tensor, nn

from ..checkpoint.blocks import MOMENTS, WEIGHT, Shard
from ..checkpoint.placements import placements
from ..checkpoint.weight_map import EMBEDDING
from ..config import Config, TrainConfig
from ..mcore.model import build_chunks
from ..sizes import bucket_elements
from .freezing import frozen_weights

_QUICK_HEAD = ("choice_head.score", "choice_head.doubt")

# DeepSpeed reads this only to compile its shared-memory collectives, which takes over a minute on a CPU.
# Assigning it also skips the probe of every op, which prints a warning for each on a GPU without nvcc.
deepspeed.ops.__compatible_ops__ = {}


class _Anchor(nn.Module):
    """A zero for each parameter group, which keeps a rank in step with the others when it has no such weight to train.

    DeepSpeed takes no empty group, and reduces gradients only at the end of a backward pass that reaches a weight.
    """

    def __init__(self, groups: int) -> None:
        super().__init__()
        for group in range(groups):
            self.register_parameter(f"zero_{group}", nn.Parameter(torch.zeros(1)))

    @override
    def forward(self, output: Tensor) -> Tensor:
        return output + 0 * torch.cat(list(self.parameters())).sum()


class _Chunks(nn.ModuleList):
    """The engine's one module. It runs whatever it is given, so the schedule can choose the chunk."""

    @override
    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()


class ZeroEngine:
    """Builds the rank's model and optimizer. Fill `shards` and call `restore` before the first step."""

    def __init__(self, config: Config) -> None:
        self._stage = config.parallel.zero
        groups = _deepspeed_groups()
        deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)
        settings = _deepspeed_config(config)
        settings_by_group = _parameter_groups(config)
        # Under ZeRO-3 each module is sharded as soon as it is made.
        building = nullcontext()
        if self._stage == 3:
            building = deepspeed.zero.Init(
                data_parallel_group=groups.get_data_parallel_group(), mpu=groups, config_dict_or_path=settings
            )
        with building:
            self.chunks = build_chunks(config)
            self._anchor = _Anchor(len(settings_by_group)) if config.train.freeze or _has_head_rate(config) else None
        frozen = {weight.name for weight in frozen_weights(config)}
        self._placements = dict(placements(self.chunks))
        for parameter, place in self._placements.items():
            parameter.requires_grad_(place.name not in frozen)
            # These tell the gradient norm to count every part of a split weight, and one of a set of copies.
            vars(parameter).update(tensor_model_parallel=place.split, ds_pipe_replicated=place.split and place.copy)

        self._adam = self._make_adam(config.train, settings_by_group)
        with redirect_stdout(io.StringIO()):  # memory reports that no setting turns off
            self._engine, self._zero, *_ = deepspeed.initialize(
                model=_Chunks([*self.chunks, *filter(None, [self._anchor])]),
                optimizer=self._adam,
                config=settings,
                mpu=groups,
            )
        if isinstance(self._zero, BF16_Optimizer):
            self._sum_gradients_as_they_come()
        for flat in self._master_weights():
            # Adam would make its state in the first step, too late for a checkpoint to be read into it.
            flat.data.zero_()
            self._adam.state[flat] = {"step": flat.new_zeros(())} | {key: torch.zeros_like(flat) for key in MOMENTS}
        trained, fixed = list(self._trained_shards()), list(self._frozen_shards())
        self.shards = trained + fixed
        self.shards_to_save = trained + (fixed if self._stage == 3 else [_own_share(shard) for shard in fixed])

        self._backwards_left = 0
        tied = config.model.tied and config.parallel.pipeline > 1 and EMBEDDING not in frozen
        self._tied = [_TiedWeight(p) for p, place in self._placements.items() if tied and place.name == EMBEDDING]

    def restore(self, updates: int) -> None:
        """Make the model's weights those in `shards`, after `updates` steps of Adam."""
        for flat in self._master_weights():
            self._adam.state[flat]["step"].fill_(updates)
        if self._stage < 3:
            self._zero.update_lp_params()
            return
        self._zero._partition_all_parameters()  # drops gathered copies, which would now be stale
        for group in range(len(self._zero.fp16_groups)):
            self._zero._reassign_or_swap_out_partitioned_parameters(group)

    def begin(self, micro_batches: int, training: bool) -> None:
        self._engine.train(training)
        self._backwards_left = micro_batches * len(self.chunks) + len(self._tied)
        self._engine.set_gradient_accumulation_boundary(False)

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        """Run a forward pass whose result the caller will call `backward` on."""

        def hooked() -> Tensor:
            output = self._anchor(compute()) if self._anchor else compute()
            if output.requires_grad:  # before the engine adds its own hook, so that ours runs first
                output.register_hook(self._before_backward)
            return output

        return self._engine(hooked)

    def step(self, lr: float) -> float | None:
        """Clip and apply the gradients. Returns their norm, or None if it is not finite and nothing changed."""
        for tied in self._tied:
            self.forward(tied.release).backward()
        assert self._backwards_left == 0, "the gradients were not reduced"
        if not self._engine.enable_backward_allreduce:
            self._engine.allreduce_gradients(bucket_size=1)  # each buffer in place; a larger bucket copies them all
        for group in self._adam.param_groups:
            group["lr"] = lr * group["lr_scale"]
        self._engine.step()
        return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else None

    def _sum_gradients_as_they_come(self) -> None:
        """For ZeRO-1 in bf16, which would keep every gradient in bf16 too, and zero, add and widen it in each pass."""

        def add(group: int, index: int, parameter: Tensor) -> None:
            self._zero.fp32_groups_gradients[group][index].add_(parameter.grad.view(-1))  # type: ignore[union-attr]
            self._zero.fp32_groups_has_gradients[group][index] = True
            parameter.grad = None

        for group, parameters in enumerate(self._zero.bf16_groups):
            for index, parameter in enumerate(parameters):
                parameter.register_post_accumulate_grad_hook(partial(add, group, index))
        self._engine.enable_backward_allreduce = False

    def _before_backward(self, _grad: Tensor) -> None:
        # DeepSpeed expects a forward pass before each backward pass; a pipeline runs several in a row.
        self._zero.clear_backward_seen_flag()
        self._backwards_left -= 1
        self._engine.set_gradient_accumulation_boundary(self._backwards_left == 0)

    def _make_adam(self, train: TrainConfig, groups: list[dict[str, Any]]) -> torch.optim.AdamW:
        # A group becomes one buffer. Offsets go last, as their odd sizes would put every weight after them
        # at an address that the fast kernels refuse.
        ordered = sorted(self._placements.items(), key=lambda item: "evidence_offset" in item[1].name)
        for parameter, place in ordered:
            if parameter.requires_grad:
                is_quick = train.offset_lr and "evidence_offset" in place.name
                group = 0 if len(place.shape) == 2 else 2 if place.name in _QUICK_HEAD else -1 if is_quick else 1
                groups[group]["params"].append(parameter)
        for settings, zero in zip(groups, self._anchor.parameters() if self._anchor else [], strict=False):
            settings["params"].append(zero)
        return torch.optim.AdamW(groups, train.lr, (train.adam_beta1, train.adam_beta2), train.adam_eps, fused=True)

    def _master_weights(self) -> list[Tensor]:
        """This rank's fp32 partitions, flat."""
        if self._stage == 3:
            return self._zero.fp32_partitioned_groups_flat
        return [group["params"][0] for group in self._adam.param_groups]

    def _frozen_shards(self) -> Iterator[Shard]:
        """These have no fp32 copy, and only ZeRO-3 splits them."""
        parameter: Any
        for parameter, place in self._placements.items():
            if parameter.requires_grad:
                continue
            values, offset = getattr(parameter, "ds_tensor", parameter).detach().view(-1).zero_(), 0
            if self._stage == 3:
                offset = len(values) * parallel_state.get_data_parallel_rank(with_context_parallel=True)
                values = values[: max(parameter.ds_numel - offset, 0)]
            yield Shard(place, offset, {WEIGHT: values})

    def _trained_shards(self) -> Iterator[Shard]:
        parameter: Any
        for parameter, place in self._placements.items():
            if not parameter.requires_grad:
                continue
            if self._stage == 3:
                group, start, size = self._zero.grad_position[self._zero.get_param_id(parameter)]
                offset = size * parallel_state.get_data_parallel_rank(with_context_parallel=True)
                size = min(size, parameter.ds_numel - offset)  # the last ranks' parts are padded
            elif (mapping := parameter._hp_mapping) is not None:
                group, start = mapping.param_group_index, mapping.hp_fragment_address.start
                offset, size = mapping.lp_fragment_address.start, mapping.lp_fragment_address.numel
            else:
                continue
            if size > 0:
                flat = self._master_weights()[group]
                state = {WEIGHT: flat.detach()} | {key: self._adam.state[flat][key] for key in MOMENTS}
                yield Shard(place, int(offset), {key: x.narrow(0, int(start), int(size)) for key, x in state.items()})


class _TiedWeight:
    """One of the two copies of a tied embedding, on the first and last pipeline stages.

    Its gradient is held back from DeepSpeed, summed with the other copy's, and then handed over in one
    more backward pass. Every kind of ZeRO optimizer thus sees an ordinary gradient; editing it afterwards
    would miss the fp32 sums and the norms that some of them have by then cached.
    """

    def __init__(self, weight: nn.Parameter) -> None:
        self._weight = weight
        self._total = torch.zeros_like(weight, dtype=torch.float32)
        self._releasing = False
        weight.register_hook(self._intercept)

    def release(self) -> Tensor:
        """A number whose backward pass delivers the summed gradient."""
        # One data-parallel rank delivers it all. Adding zeros is exact in any order, so the copies stay equal.
        data = parallel_state.get_data_parallel_group(with_context_parallel=True)
        dist.reduce(self._total, group=data, group_dst=0)
        if data.rank() == 0:
            dist.all_reduce(self._total, group=parallel_state.get_embedding_group())
        else:
            self._total.zero_()
        self._releasing = True
        return self._weight.sum()

    def _intercept(self, grad: Tensor) -> Tensor:
        if not self._releasing:
            self._total += grad
            return torch.zeros_like(grad)
        self._releasing = False
        grad = self._total.to(grad.dtype, copy=True)
        self._total.zero_()
        return grad


def _parameter_groups(config: Config) -> list[dict[str, Any]]:
    """For matrices, for vectors and, if they have a rate of their own, for a multiple-choice head and the offsets."""
    train = config.train
    kinds = [(train.weight_decay, 1.0), (0.0, 1.0)]
    if _has_head_rate(config):
        kinds.append((0.0, train.head_lr / train.lr))
    if train.offset_lr and config.model.offset != "none":
        kinds.append((0.0, train.offset_lr / train.lr))
    return [{"params": [], "weight_decay": decay, "lr_scale": scale} for decay, scale in kinds]


def _has_head_rate(config: Config) -> bool:
    return config.model.choice_head in ("random_set", "softmax")


def _own_share(shard: Shard) -> Shard:
    """This rank's part in saving a weight that every data-parallel rank holds."""
    data, values = parallel_state.get_data_parallel_group(with_context_parallel=True), shard.state[WEIGHT]
    start, stop = (len(values) * rank // data.size() for rank in (data.rank(), data.rank() + 1))
    return Shard(shard.placement, start, {WEIGHT: values[start:stop]})


def _deepspeed_groups() -> Any:
    """Megatron's groups under the names that DeepSpeed asks for. Context ranks share weights as data ranks do."""
    names = {}
    for name, group in {
        "data": parallel_state.get_data_parallel_group(with_context_parallel=True),
        "model": parallel_state.get_model_parallel_group(),
        "tensor_model": parallel_state.get_tensor_model_parallel_group(),
    }.items():
        names[f"get_{name}_parallel_group"] = lambda group=group: group
        names[f"get_{name}_parallel_world_size"] = group.size
        names[f"get_{name}_parallel_rank"] = group.rank
    return SimpleNamespace(**names)


def _deepspeed_config(config: Config) -> dict[str, Any]:
    parallel = config.parallel
    bucket = bucket_elements(config.model)
    zero: dict[str, Any] = {"stage": parallel.zero, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
    if parallel.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    return {
        "train_micro_batch_size_per_gpu": config.train.micro_batch_size,
        "gradient_accumulation_steps": 1,  # Megatron's schedule accumulates
        "gradient_clipping": config.train.clip,
        "bf16": {"enabled": config.train.precision == "bf16"},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
        "timers": {"throughput": {"enabled": False}},
    }
