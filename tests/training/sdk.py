"""Programs that tests run and that must stay out of the project's own environment, each installed once into .cache."""

import os
import subprocess
import sys

from tests.control_plane.install import CACHE
from tests.needs import lacking

# The SDK needs an older Kubernetes client than gpuledger does.
_SDK = ("kubeflow==0.5.0", "kubeflow-trainer-api==2.3.0", "kubernetes==35.0.0")
_CLIENT = """
import json, os, kubernetes
from kubeflow.trainer import KubernetesBackendConfig, TrainerClient
settings = kubernetes.client.Configuration()
kubernetes.config.load_kube_config(os.environ["KUBECONFIG"], client_configuration=settings)
client = TrainerClient(KubernetesBackendConfig(namespace="ml", client_configuration=settings))
"""


def python_with(name, *packages):
    """The interpreter of an environment that has them."""
    folder = CACHE / name
    python, stamp = folder / "bin/python", folder / "installed"
    if not (stamp.exists() and stamp.read_text() == " ".join(packages)):
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        done = subprocess.run([python, "-m", "pip", "install", "-q", *packages], capture_output=True, text=True)
        if done.returncode:
            lacking(f"{packages[0]} could not be installed: {done.stderr[-300:]}")
        stamp.write_text(" ".join(packages))
    return python


def run_with_sdk(plane, script):
    """The script has a `client` for the namespace `ml`. Returns what it prints."""
    env = os.environ | {"KUBECONFIG": str(plane.admin_kubeconfig)}
    done = subprocess.run([python_with("kubeflow-sdk", *_SDK), "-c", _CLIENT + script], env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout
