"""Choosing a device map for the options of `load` and this process's GPUs, or saying what would fit."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from loadmaster.config.errors import InputError, LoadmasterError, Log, first_line
from loadmaster.config.plan import Loop, Overrides
from loadmaster.integration import messages
from loadmaster.integration.arguments import UNEVEN_STRATEGIES, WrittenMap
from loadmaster.integration.launcher import Launcher, OwnGpus
from loadmaster.integration.load_options import LoadOptions
from loadmaster.models.quantization import nf4_config
from loadmaster.models.skeleton import build_on_meta, find_stacks
from loadmaster.parallel.device_map.dispatch import DeviceMap, describe
from loadmaster.parallel.device_map.hooks import held_by
from loadmaster.planner.advice import MIN_LENGTH, shorter_lengths
from loadmaster.planner.cost.cuts import even_cuts, range_sums
from loadmaster.planner.partition import Partition, Scenario, apply_strategy, best_partition, hedge
from loadmaster.planner.planner import PlanRequest
from loadmaster.planner.profile.tracer import TraceError

_USUAL_MICRO_BATCH_TOKENS = 2048  # Taken for a script that does not say.
_MAX_ADVISED_GPUS = 16


@dataclass(frozen=True, kw_only=True)
class LoadRequest:
    load_options: LoadOptions
    overrides: Overrides
    launcher: Launcher
    gpus: OwnGpus
    returns_logits: bool
    strategy: str | None  # A `device_map` such as "auto".
    written: WrittenMap | None  # A `device_map` that names devices.


@dataclass(frozen=True)
class Decision:
    device_map: DeviceMap  # To CUDA's ordinals, in the order of the forward pass.
    recomputes: bool = False  # It fits only with gradient checkpointing, which the script did not speak of.


def decide(request: LoadRequest, log: Log) -> Decision:
    load_options = request.load_options
    try:
        partition = _best(request)
    except TraceError as error:
        if request.strategy in UNEVEN_STRATEGIES and len(request.gpus.machine.devices) > 1:
            raise InputError(
                f"device_map={request.strategy!r} fills GPUs by their training peaks, but {first_line(error)}",
                "leave device_map out, and choose the GPUs with `devices` and `reserve`.",
            ) from None
        log(f"{load_options.source.name} cannot be run without weights, so it is placed by its weights alone.")
        return Decision(_by_weights(request))
    except InputError:
        if load_options.states_method or load_options.bits:
            raise
        # peft cannot adapt this model in the usual way, and nobody said that it should.
        whole = replace(load_options, job=replace(load_options.job, method="full"), states_method=True)
        return decide(replace(request, load_options=whole), log)
    likeliest, *others = partition.scenarios
    matter = len(partition.gpus) > 1 or load_options.bits or not partition.fits(likeliest)
    partition = replace(partition, scenarios=[likeliest, *filter(Scenario.can_be_traced, others if matter else ())])
    real = {gpu.index: gpu for gpu in request.gpus.machine.devices}
    partition = replace(hedge(partition), gpus=tuple(real[gpu.index] for gpu in partition.gpus))
    if not any(map(partition.could_run, partition.scenarios)) and not _is_overstated(request):
        raise LoadmasterError(messages.refusal(partition), messages.advice(list(_advice(request, partition))))
    gpu_0 = next((index for index, ordinal in request.gpus.ordinals.items() if ordinal == 0), None)
    uneven = None
    if request.strategy in UNEVEN_STRATEGIES:
        uneven = apply_strategy(request.strategy, partition, list(real.values()), gpu_0)
        partition = uneven or partition
    alone = request.launcher.local_rank is None
    for line in messages.report(partition, request.overrides, alone, not uneven, load_options.hub_kernels):
        log(line)
    if request.strategy:
        log(messages.strategy(request.strategy, partition, gpu_0, applied=uneven is not None))
    places = {name: request.gpus.ordinals[index] for name, index in partition.places().items()}
    on_one = {"": next(iter(places.values()))} if len(partition.gpus) == 1 else None
    recomputes = request.overrides.recompute is None and likeliest.request.overrides.recompute == "all"
    return Decision(on_one or places, recomputes)


def _is_overstated(request: LoadRequest) -> bool:
    """Say whether the trace holds so much more than the real model that it is no ground to refuse."""
    load_options = request.load_options
    if getattr(load_options.source.config, "quantization_config", None) and not load_options.bits:
        return True  # FP8 and the like are planned at full width.
    if not load_options.hub_kernels:
        return False
    # Hub kernels fuse the scan of state-space and linear-attention blocks, which have a depthwise convolution.
    # That spares activations only, so the smallest micro-batch must still fit.
    modules = build_on_meta(load_options.source, load_options.dtype, media=True).modules()
    if not any(isinstance(module, nn.Conv1d) and module.groups > 1 for module in modules):
        return False
    short = replace(load_options, job=replace(load_options.job, max_length=MIN_LENGTH))
    smallest = _best(replace(request, load_options=short, overrides=replace(request.overrides, micro_batch=1)))
    return smallest.could_run(smallest.scenarios[0])


def check_sharded(request: LoadRequest, offload: bool = True) -> None:
    """Refuse only what would not fit under the engine's most frugal settings, since its real ones are unknown here."""
    with contextlib.suppress(TraceError):
        *_, size = _sizes(request)
        scenario, ranks = _scenarios(request, *size)[0], request.launcher.ranks
        peak_bytes = scenario.min_sharded_bytes(ranks, request.launcher.engine or "fsdp", offload)
        if peak_bytes > request.gpus.machine.devices[0].free_bytes:
            raise LoadmasterError(*messages.sharded_refusal(scenario, peak_bytes, ranks))


def _sizes(request: LoadRequest) -> Iterator[tuple[int, int, str | int]]:
    """Yield a length, a micro-batch and checkpointing as stated, or else the usual and then ever less."""
    source, job, overrides = request.load_options.source, request.load_options.job, request.overrides
    length = job.max_length or source.default_max_length
    length = min(length, source.position_limit or length)
    micro_batch = overrides.micro_batch or min(job.batch_size, max(1, _USUAL_MICRO_BATCH_TOKENS // length))
    recompute = overrides.recompute
    if recompute is None:
        yield length, micro_batch, "none"
        recompute = "all"
    yield length, micro_batch, recompute
    if overrides.micro_batch is None and micro_batch > 1:
        yield length, (micro_batch := 1), recompute
    while job.max_length is None and (length := length // 4) >= MIN_LENGTH:
        yield length, micro_batch, recompute


def _scenarios(request: LoadRequest, length: int, micro_batch: int, recompute: str | int) -> list[Scenario]:
    options, launcher = request.load_options, request.launcher
    batch_size = max(-(-options.job.batch_size // launcher.ranks), micro_batch)
    return [
        Scenario(
            request=PlanRequest(
                source=options.source,
                job=replace(job, max_length=length, batch_size=batch_size),
                machine=request.gpus.machine,
                overrides=Overrides(micro_batch=micro_batch, recompute=recompute),
                loop=Loop(stock=True, attention=options.attention),
                script=script,
            ),
            script=script,
            bits=options.bits,
            replicated=launcher.local_rank is not None,
            returns_logits=request.returns_logits,
            may_upcast=bool(options.bits) and options.upcast is None,
        )
        for job, script in options.scenarios()
    ]


def _best(request: LoadRequest) -> Partition:
    """Find the first partition that fits, or else the most modest. A rank takes a group only if it must."""
    real, common = request.gpus.machine.devices, request.gpus.common_bytes
    gpus = [replace(gpu, free_bytes=common or gpu.free_bytes) for gpu in real]
    is_rank = request.launcher.local_rank is not None
    one_first = is_rank and len(gpus) > 1 and not request.overrides.preset.device_mapped
    groups = [gpus[:1], gpus] if one_first else [gpus]
    for size in _sizes(request):
        scenarios = _scenarios(request, *size)
        for group in groups:
            if (partition := best_partition(scenarios, group, keep_order=is_rank)).fits(scenarios[0]):
                return partition
    return partition


def _advice(request: LoadRequest, refused: Partition) -> Iterator[str]:
    """Yield the smallest changes that would fit, each tried by itself."""
    load_options, overrides, size = request.load_options, request.overrides, refused.scenarios[0].request.overrides
    length = refused.scenarios[0].context.measures.width

    def fits(changed: LoadRequest) -> bool:
        best = _best(changed)
        return best.fits(best.scenarios[0])

    def with_options(**changes: object) -> LoadRequest:
        return replace(request, load_options=replace(load_options, **changes))  # type: ignore[arg-type]

    if size.recompute != "all" and fits(replace(request, overrides=replace(overrides, recompute="all"))):
        yield "recompute='all', with gradient checkpointing in the script"
    if size.micro_batch != 1 and fits(replace(request, overrides=replace(overrides, micro_batch=1))):
        yield "micro_batch=1, with more accumulation"
    if not (load_options.chunked_loss or request.returns_logits) and fits(with_options(chunked_loss=True)):
        yield "chunked_loss=True"
    adapted = replace(load_options.job, method="lora").with_defaults(lora_rank=16, lora_alpha=32.0, lora_dropout=0.0)
    if load_options.job.method == "full" and fits(with_options(job=adapted)):
        yield "method='lora'"
    elif load_options.bits != 4:
        half = load_options.autocast or load_options.dtype
        config = type(load_options.source.config).from_dict(load_options.source.config.to_dict())
        config.quantization_config = nf4_config(half).to_dict()
        if fits(with_options(job=adapted, dtype=half, source=replace(load_options.source, config=config))):
            yield "method='qlora'"

    def fits_at(max_length: int) -> bool:
        return fits(with_options(job=replace(load_options.job, max_length=max_length)))

    if fitting := list(itertools.takewhile(fits_at, shorter_lengths(length))):
        yield f"max_length={fitting[-1]}"
    if request.launcher.ranks > 1:
        with contextlib.suppress(LoadmasterError):
            check_sharded(request, offload=False)
            yield "FSDP or ZeRO-3, with layout='zero3' here if the script sets that up later"
    gpu = max(refused.gpus, key=lambda gpu: gpu.capacity_bytes)
    for count in range(len(refused.gpus), _MAX_ADVISED_GPUS + 1):
        gpus = [replace(gpu, index=index, free_bytes=gpu.capacity_bytes) for index in range(count)]
        if best_partition(refused.scenarios, gpus, keep_order=True).fits(refused.scenarios[0]):
            each = "" if request.launcher.local_rank is None else " for each process"
            yield f"{count} × {gpu.name} with nothing else on them{each}"
            return


def _by_weights(request: LoadRequest) -> dict[str, int]:
    """Place blocks in proportion to each GPU's room, and all else on the first."""
    gpus = request.gpus.machine.devices[: 1 if request.launcher.local_rank is not None else None]
    model = build_on_meta(request.load_options.source, request.load_options.dtype, media=True)
    blocks = {f"{name}.{at}": block for name, stack in find_stacks(model).items() for at, block in enumerate(stack)}
    ordinals = [request.gpus.ordinals[gpu.index] for gpu in gpus[: len(blocks) + 1]]
    if len(ordinals) == 1:
        return {"": ordinals[0]}
    sizes = [sum(tensor.nbytes for tensor in held_by(module)) for module in (model, *blocks.values())]
    sums = range_sums(np.array([max(sizes[0] - sum(sizes[1:]), 0), *sizes[1:]], dtype=np.float64))
    bounds = even_cuts([sums / max(gpu.free_bytes, 1) for gpu in gpus[: len(ordinals)]])
    assert bounds is not None
    places = dict(zip(blocks, np.repeat(ordinals, np.diff(bounds)).tolist()[1:], strict=True))
    return {name: places.get(name, ordinals[0]) for name in describe(model, apart=blocks)}
