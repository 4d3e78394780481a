from pathlib import Path

import pytest

from gpuledger.cli.scale_nodes_foreign_flags import IGNORED, REFUSED

EXAMPLE = Path(__file__).parents[2] / "examples/scale-nodes.yaml"


def test_cluster_autoscalers_other_flags_change_nothing_or_are_refused_with_a_reason(run):
    words = "scale-nodes", "-f", EXAMPLE, "--now=2026-01-15T12:00:00Z"
    harmless = [f"--{name}={each.harmless}" for name, each in REFUSED.items() if each.harmless is not None]
    assert run(*words, *(f"--{name}=1" for name in IGNORED), *harmless).stdout == run(*words).stdout != ""
    result = run(*words, "--enable-proactive-scaleup")
    assert (result.exit_code, REFUSED["enable-proactive-scaleup"].reason in " ".join(result.stderr.split())) == (
        2,
        True,
    )


def test_the_manual_lists_every_flag(run):
    text = (EXAMPLE.parents[1] / "docs/scale-nodes-flags.md").read_text()
    assert [name for name in (*IGNORED, *REFUSED) if f"`{name}`" not in text] == []


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--cloud-provider=aws", "--nodes"),
        ("--cloud-provider=aws --nodes=3:1:a", "MIN:MAX"),
        ("--cloud-provider=aws --nodes=a", "MIN:MAX:NAME"),
        ("--cloud-provider=aws --node-group-auto-discovery=asg:tag=", "asg:tag=k8s.io"),
        ("--node-group-auto-discovery=asg:tag=a", "--cloud-provider=aws"),
        ("--nodes=0:1:a", "--cloud-provider=aws"),
        ("--cloud-provider=externalgrpc", "--cloud-config"),
        ("--cloud-provider=gce", "externalgrpc"),
    ],
)
def test_bad_provider_flags_are_named(run, words, cause):
    result = run("scale-nodes", "-f", EXAMPLE, *words.split())
    assert (result.exit_code, cause in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize("flag", ["--vmodule=core=4", "--skip-headers", "--log-file=x", "--feature-gates=A=true"])
def test_the_flags_that_cluster_autoscaler_has_from_its_libraries_are_known(run, flag):
    result = run("scale-nodes", "-f", EXAMPLE, flag)
    assert result.exit_code == 0 or "is not taken" in result.stderr, result.stderr
