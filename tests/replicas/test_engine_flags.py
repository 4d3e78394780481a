import pytest

from gpuledger.cluster.pods import EnvVar, Port, TemplateContainer
from gpuledger.workloads.engine_flags import EngineFlags, engine_flags, only_engine_flags

SCRIPT = """# --max-num-seqs 1
export HF_TOKEN=hunter2
exec vllm serve big --api-key hunter2 --served-model-name a org/b \\
  --max-num-seqs "$SEQS" --port ${PORT:-8200}
echo hunter2
"""


def started(*args, image="example.invalid/server", ports=(), **env):
    variables = tuple(EnvVar(name, value) for name, value in env.items())
    return TemplateContainer(image=image, args=args, env=variables, ports=tuple(map(Port, ports)))


@pytest.mark.parametrize(
    ("containers", "expected"),
    [
        ([], {}),
        ([started("--max-num-seqs", "64", "--max_num_batched_tokens=2K")], {"sequences": 64, "batched_tokens": 2048}),
        ([started("--max-num-seqs=$(N)", N="32", KEY="hunter2")], {"sequences": 32}),
        ([started("--max-num-seqs", "$(KEY)", "--block-size", "0", "--port", KEY="hunter2")], {}),
        ([started("--num-gpu-blocks-override=100", "--block-size=32")], {"kv_tokens": 3200}),
        ([started("-c", SCRIPT, SEQS="8")], {"sequences": 8, "port": 8200, "served_names": ("a", "org/b")}),
        ([started("--max-total-tokens", "9000", image="lmsysorg/sglang")], {"kv_tokens": 9000, "port": 30000}),
        ([started("python3 -m sglang.launch_server --max-running-requests 9")], {"sequences": 9, "port": 30000}),
        ([started("--port=8000"), started(image="vllm/vllm-openai", ports=[8200])], {"port": 8200}),
    ],
)
def test_flags_are_read_and_survive_the_removal_of_secrets(containers, expected):
    bare = [only_engine_flags(each) for each in containers]
    assert engine_flags(containers) == engine_flags(bare) == EngineFlags(**expected)
    assert "hunter2" not in repr(bare)
    assert "example.invalid" not in repr(bare)
