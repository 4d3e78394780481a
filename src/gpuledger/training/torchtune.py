"""TorchTune: a Torch job whose command is just `tune run` gets a recipe and a config chosen from its size and args."""

from collections.abc import Iterator
from typing import Literal

from gpuledger.workloads.train_checks import NODE, STEP_LABEL
from gpuledger.workloads.train_specs import Problem, refuse
from gpuledger.workloads.trainjob import Merged, pods_in

_COMMAND = ("tune", "run")
_SMALL_LLAMAS, _LARGE_LLAMA, _QWEN = ("llama3_2/1B", "llama3_2/3B"), "llama3_3/70B", "qwen2_5/1.5B"
_MODELS = (*_SMALL_LLAMAS, _LARGE_LLAMA, _QWEN)
# They name the folders that the runtime's initializers fill and its volume keeps.
_RUNTIMES_KEYS = ("output_dir", "tokenizer.path", "tokenizer.merges_file", "checkpointer.checkpoint_dir")


def is_torchtune(merged: Merged) -> bool:
    return bool(merged.policy.torch) and merged.spec.trainer.command == _COMMAND


def problems(merged: Merged) -> Iterator[Problem]:
    """All that need no count of GPUs."""
    model, method, nodes = _model(merged), _method(merged), pods_in(merged.nodes[0])
    if model not in _MODELS:
        endings = ", ".join(each.replace("_", ".").replace("/", "-").lower() for each in _MODELS)
        yield Problem("spec.runtimeRef.name", f"for `tune run` it must be a word, a hyphen and one of {endings}")
    elif nodes > 1 and model != _LARGE_LLAMA:
        yield Problem("spec.trainer.numNodes", f"it must be 1: TorchTune has no config for {model} on several nodes")
    elif nodes > 1 and method != "full":
        yield Problem("spec.trainer.numNodes", "it must be 1: TorchTune has no recipe for LoRA on several nodes")
    if (model, method) == (_QWEN, "qlora"):
        yield Problem("spec.trainer.args", f"TorchTune has no QLoRA config for {model}")
    for at, arg in enumerate(merged.spec.trainer.args or ()):
        if _key(arg) in _RUNTIMES_KEYS:
            yield Problem(f"spec.trainer.args[{at}]", f"only the runtime may set {_key(arg)}")


def command(merged: Merged, endpoint: str, *, on_one_device: bool) -> list[str]:
    """For a job with no `problems`. Raises InvalidError if there is no config for its number of devices."""
    model, method, has_peers = _model(merged), _method(merged), pods_in(merged.nodes[0]) > 1
    is_single = on_one_device and not has_peers
    if method == "qlora" and model in _SMALL_LLAMAS and not is_single:
        message = f"QLoRA for {model} runs on one device; ask for one GPU, or set numProcPerNode to 1"
        refuse([Problem("spec.trainer.resourcesPerNode", message)])
    if model == _LARGE_LLAMA and is_single:
        refuse([Problem("spec.trainer.resourcesPerNode", f"TorchTune has no config for {model} on one device")])
    recipe = f"{method.removeprefix('q')}_finetune_{'single_device' if is_single else 'distributed'}"
    config = f"{model}_{method}{'_single_device' if is_single else '_multinode' if has_peers else ''}"
    rendezvous = [] if is_single else [f"--rdzv_endpoint={endpoint}"]
    paths = [word for word in _runtimes_command(merged) if _key(word) in _RUNTIMES_KEYS]
    return [*_COMMAND, *rendezvous, recipe, "--config", config, *paths]


def _model(merged: Merged) -> str:
    """`llama3_2/1B` for the runtime `torchtune-llama3.2-1b`."""
    match merged.spec.runtime_ref.name.split("-"):
        case [_, family, size]:
            return f"{family.replace('.', '_')}/{size.upper()}"
    return ""


def _method(merged: Merged) -> Literal["full", "lora", "qlora"]:
    settings = {_key(arg): arg.partition("=")[2].strip().lower() for arg in merged.spec.trainer.args or ()}
    if settings.get("model.quantize_base") == "true" != settings.get("model.use_dora"):
        return "qlora"
    return "lora" if "model.lora_attn_modules" in settings else "full"


def _key(arg: str) -> str:
    return arg.partition("=")[0]


def _runtimes_command(merged: Merged) -> tuple[str, ...]:
    jobs = merged.runtime.template.spec.replicated_jobs
    trainer = next(job for job in jobs if job.template.metadata.labels.get(STEP_LABEL) == "trainer")
    return next(each.command for each in trainer.template.spec.template.spec.containers if each.name == NODE)
