"""What `tune run` becomes."""

import pytest

from tests.builders import GPU, ask, template
from tests.training.builders import (
    CLAIMS,
    container,
    container_in,
    env_in,
    plan,
    rendered,
    replicated,
    runtime,
    train_job,
)

PATHS = ["output_dir=/work/out", "tokenizer.path=/work/t", "checkpointer.checkpoint_dir=/work/m"]
OWN = ["tune", "run", "recipe", "--config", "config", "dataset.source=parquet", *PATHS]
LORA, QUANTIZE, DORA = "model.lora_attn_modules=[q_proj]", "model.quantize_base=True", "model.use_dora=True"
PEERS = "--rdzv_endpoint=job-node-0-0.job:29500"


def tuning(model="llama3.2-1b", gpus=0, **trainer):
    of = runtime(replicated(containers=[container(command=OWN)]), name=f"torchtune-{model}")
    trainer = {"command": ["tune", "run"]} | ({"resourcesPerNode": {"limits": {GPU: gpus}}} if gpus else {}) | trainer
    return *CLAIMS, template("one", ask(1)), of, train_job(of=f"torchtune-{model}", **trainer)


@pytest.mark.parametrize(
    "job, words",
    [
        ({"gpus": 1}, "full_finetune_single_device --config llama3_2/1B_full_single_device"),
        ({}, "full_finetune_single_device --config llama3_2/1B_full_single_device"),
        ({"gpus": 2}, f"{PEERS} full_finetune_distributed --config llama3_2/1B_full"),
        ({"claims": {"gpu": "two"}, "args": [LORA]}, f"{PEERS} lora_finetune_distributed --config llama3_2/1B_lora"),
        (
            {"claims": {"gpu": "one"}, "args": [LORA, QUANTIZE]},
            "lora_finetune_single_device --config llama3_2/1B_qlora_single_device",
        ),
        (
            {"model": "qwen2.5-1.5b", "gpus": 4, "numProcPerNode": 1, "args": [LORA, QUANTIZE, DORA]},
            "lora_finetune_single_device --config qwen2_5/1.5B_lora_single_device",
        ),
        (
            {"model": "llama3.2-3b", "gpus": 2, "args": [LORA, "model.quantize_base=False"]},
            f"{PEERS} lora_finetune_distributed --config llama3_2/3B_lora",
        ),
        (
            {"model": "llama3.3-70b", "gpus": 8, "args": [QUANTIZE]},
            f"{PEERS} lora_finetune_distributed --config llama3_3/70B_qlora",
        ),
        (
            {"model": "llama3.3-70b", "gpus": 1, "nodes": 2},
            f"{PEERS} full_finetune_distributed --config llama3_3/70B_full_multinode",
        ),
    ],
)
def test_the_recipe_and_config_follow_from_the_devices_and_the_args(job, words):
    job_set = rendered(*tuning(**job))
    assert container_in(job_set)["command"] == ["tune", "run", *words.split(), *PATHS]
    assert container_in(job_set).get("args") == job.get("args")
    assert list(env_in(job_set)) == ["PET_NNODES", "PET_NPROC_PER_NODE", "PET_NODE_RANK"]


@pytest.mark.parametrize(
    "job, field",
    [
        ({"model": "mistral-7b"}, "spec.runtimeRef.name"),
        ({"model": "my-llama3.2-1b"}, "spec.runtimeRef.name"),
        ({"nodes": 2}, "spec.trainer.numNodes"),
        ({"model": "llama3.3-70b", "nodes": 2, "args": [LORA]}, "spec.trainer.numNodes"),
        ({"model": "qwen2.5-1.5b", "gpus": 1, "args": [QUANTIZE]}, "spec.trainer.args"),
        ({"claims": {"gpu": "two"}, "args": [QUANTIZE]}, "spec.trainer.resourcesPerNode"),
        ({"model": "llama3.3-70b", "gpus": 1}, "spec.trainer.resourcesPerNode"),
        ({"args": ["epochs=1", "output_dir=/tmp"]}, "spec.trainer.args[1]"),
    ],
)
def test_what_torchtune_has_no_config_for_is_refused(job, field):
    assert [each["field"] for each in plan(*tuning(**job))["rejected"]] == [field]


def test_any_other_command_is_a_plain_torch_job():
    *others, _ = tuning("anything")
    job_set = rendered(*others, train_job(of="torchtune-anything"))
    assert (container_in(job_set)["command"], env_in(job_set)["PET_MASTER_PORT"]) == (OWN, "29500")


def test_it_waits_for_the_template_that_decides_the_recipe():
    (row,) = plan(*tuning(claims={"gpu": "later"}, args=[QUANTIZE]))["jobs"]
    assert (row["state"], row["action"]) == ("waiting", None)
