"""What each framework needs to find its peers and to know how many processes to start."""

import math
from collections.abc import Callable
from typing import NamedTuple

from gpuledger.cluster.quantity import parse_quantity
from gpuledger.ledger.demand import Amount
from gpuledger.training import flux, torchtune
from gpuledger.training.keys import PRIVATE_KEY, PUBLIC_KEY, curve_certificate, ssh_keys
from gpuledger.workloads.json_types import Json
from gpuledger.workloads.train_patches import named, put_entries
from gpuledger.workloads.train_specs import Flux, Mpi, Problem, Torch, refuse
from gpuledger.workloads.trainjob import RENDEZVOUS_PORT, Merged, container_of, pod_spec, pods_in

_RANK = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
_TORCH = ("PET_NNODES", "PET_NPROC_PER_NODE", "PET_NODE_RANK", "PET_MASTER_ADDR", "PET_MASTER_PORT")
_JAX = ("JAX_NUM_PROCESSES", "JAX_PROCESS_ID", "JAX_COORDINATOR_ADDRESS")
_XGBOOST = ("DMLC_TRACKER_URI", "DMLC_TRACKER_PORT", "DMLC_TASK_ID", "DMLC_NUM_WORKER")
_MPI = tuple(
    f"OMPI_MCA_{name}"
    for name in ("orte_default_hostfile", "orte_keep_fqdn_hostnames", "orte_set_default_slots", "plm_rsh_args")
)
_HOSTFILE_FOLDER = "/etc/mpi"
_SHARED_MEMORY = "/dev/shm"


class NewSecret(NamedTuple):
    name: str
    # Keys are made only when they are written.
    make: Callable[[], Json]


def refuse_misuse(merged: Merged) -> None:
    """Hold a job to its framework's rules, as far as they need no count of GPUs."""
    policy = merged.policy
    reserved = _TORCH if policy.torch else _XGBOOST if policy.xgboost else _MPI if policy.mpi else ()
    refuse(
        Problem(f"spec.trainer.env[{at}].name", f"{variable.name} is reserved: it is set from the job's size")
        for at, variable in enumerate(merged.spec.trainer.env)
        if variable.name in reserved
    )
    if policy.flux:
        refuse(flux.problems(merged))
    if torchtune.is_torchtune(merged):
        refuse(torchtune.problems(merged))


class Wiring:
    """It changes the template of `merged`, and adds to its warnings. `gpus` has those of each of `merged.nodes`."""

    def __init__(self, merged: Merged, gpus: list[Amount]) -> None:
        self._merged = merged
        self._name = merged.job.metadata.name
        self._asked = merged.spec.trainer.num_proc_per_node
        # On each node, as the framework is told.
        self.processes = ""
        # Why a number that was written is only a guess, and could be known later.
        self.unknown = ""
        # By name, the data of each.
        self.config_maps: dict[str, dict[str, str]] = {}
        self.secret: NewSecret | None = None
        policy, trainer = merged.policy, merged.trainer
        if self._asked and not (policy.torch or policy.mpi or policy.flux):
            merged.warnings.append("spec.trainer.numProcPerNode has no effect: only Torch, MPI and Flux read it")
        if trainer is None:
            return
        if policy.torch:
            self._torch(policy.torch, trainer, gpus[0])
        elif policy.mpi:
            self._mpi(policy.mpi, trainer, gpus)
        elif policy.flux:
            self._flux(policy.flux, trainer, gpus[0])
        elif policy.jax:
            self.processes = "1"
            self._set(container_of(trainer), _JAX, pods_in(trainer), _RANK, f"{self._host(trainer)}:{RENDEZVOUS_PORT}")
        elif policy.xgboost:
            each = self._one_per_gpu(gpus[0])
            self.processes = str(each)
            values = self._host(trainer), RENDEZVOUS_PORT, _RANK, pods_in(trainer) * each
            self._set(container_of(trainer), _XGBOOST, *values)

    def _torch(self, torch: Torch, trainer: Json, gpus: Amount) -> None:
        # With `auto`, torchrun counts the GPUs that it sees, so it is right even where we cannot count them.
        self.processes = str(self._asked or ("auto" if gpus.gpus or gpus.doubt else _cpus(container_of(trainer))))
        jobs = {job["name"]: job for job in self._merged.jobs}
        targets = [(jobs[each.job_name], name) for each in torch.env_injection.targets for name in each.container_names]
        values = pods_in(trainer), self.processes, _RANK, self._host(trainer), RENDEZVOUS_PORT
        main = container_of(trainer)
        if torchtune.is_torchtune(self._merged):
            self._torchtune(trainer, gpus)
            # It is told of the first node in its command.
            self._set(main, _TORCH[:3], *values[:3])
        else:
            self._set(main, _TORCH, *values)
        for job, name in targets:
            self._set(container_of(job, name), _TORCH, *values)

    def _torchtune(self, trainer: Json, gpus: Amount) -> None:
        if gpus.unresolved and self._asked != 1:
            self.unknown = gpus.doubt
            return
        # A claim for all of a node's devices is taken for several.
        is_one = self.processes == "1" or (0 < gpus.gpus <= 1 and not gpus.doubt)
        endpoint = f"{self._host(trainer)}:{RENDEZVOUS_PORT}"
        container_of(trainer)["command"] = torchtune.command(self._merged, endpoint, on_one_device=is_one)

    def _flux(self, policy: Flux, trainer: Json, gpus: Amount) -> None:
        main, pod, tasks = container_of(trainer), pod_spec(trainer), self._asked or policy.num_proc_per_node
        self.processes = str(tasks)
        if gpus.unresolved:
            self.unknown = gpus.doubt
        elif gpus.doubt:
            self._merged.warnings.append(f"Flux is told only of the GPUs that can be counted: {gpus.doubt}")
        scripts, self.secret = f"{self._name}-flux-entrypoint", NewSecret(f"{self._name}-flux-curve", curve_certificate)
        self.config_maps[scripts] = flux.files(main, self._host(trainer), pods_in(trainer), tasks, math.ceil(gpus.gpus))
        main["command"] = [*flux.ENTRYPOINT, *main.get("command", []), *main.pop("args", [])]
        pod.setdefault("initContainers", []).append(flux.installer(main))
        sources: dict[tuple[str, str], Json] = {
            flux.VIEW: {"emptyDir": {}},
            flux.SOFTWARE: {"emptyDir": {}},
            flux.SCRIPTS: {"configMap": {"name": scripts}},
            # Root owns the file, and the container may run as any user.
            flux.CURVE: {"secret": {"secretName": self.secret.name, "defaultMode": 0o444}},
        }
        if not named(main.get("volumeMounts", []), _SHARED_MEMORY, "mountPath"):
            sources["shared-memory", _SHARED_MEMORY] = {"emptyDir": {"medium": "Memory"}}
        for (name, path), source in sources.items():
            self._mount(trainer, {"name": name, **source}, path)

    def _mpi(self, mpi: Mpi, launcher: Json, gpus: list[Amount]) -> None:
        fixed = self._asked or (mpi.num_proc_per_node if mpi.num_proc_per_node > 1 else 0)
        slots = [fixed or self._one_per_gpu(each) for each in gpus]
        hosts = list(zip(self._merged.nodes, slots, strict=True))
        hostfile = "".join(f"{self._host(job, at)} slots={n}\n" for job, n in hosts for at in range(pods_in(job)))
        hostfile_name, self.secret = f"{self._name}-mpi-hostfile", NewSecret(f"{self._name}-mpi-ssh-auth", ssh_keys)
        self.config_maps[hostfile_name] = {"hostfile": hostfile}
        self.processes = str(min(slots))
        # Root owns the file. ssh refuses its own user's key if a group may read it, and other users need just that.
        private_mode = 0o600 if mpi.ssh_auth_mount_path.startswith("/root/") else 0o640
        keys = [
            (PRIVATE_KEY, "id_rsa", private_mode),
            (PUBLIC_KEY, "id_rsa.pub", 0o644),
            (PUBLIC_KEY, "authorized_keys", 0o644),
        ]
        for job in self._merged.jobs:
            if job is launcher or job in self._merged.nodes:
                secret = {"secretName": self.secret.name, "items": _items(*keys)}
                self._mount(job, {"name": "mpi-ssh-auth", "secret": secret}, mpi.ssh_auth_mount_path)
        config_map = {"name": hostfile_name, "items": _items(("hostfile", "hostfile", 0o444))}
        self._mount(launcher, {"name": "mpi-hostfile", "configMap": config_map}, _HOSTFILE_FOLDER)
        values = f"{_HOSTFILE_FOLDER}/hostfile", "true", self.processes, "-o ConnectionAttempts=10"
        self._set(container_of(launcher), _MPI, *values)

    def _one_per_gpu(self, gpus: Amount) -> int:
        """A part of a card is worth a process."""
        count = max(1, math.ceil(gpus.gpus))
        if gpus.unresolved:
            self.unknown = gpus.doubt
        elif gpus.doubt:
            self._merged.warnings.append(f"the count of {count} process on each node is a guess: {gpus.doubt}")
        return count

    def _host(self, job: Json, index: int = 0) -> str:
        subdomain = self._merged.runtime.template.spec.network.subdomain or self._name
        return f"{self._name}-{job['name']}-0-{index}.{subdomain}"

    def _set(self, container: Json, names: tuple[str, ...], *values: object) -> None:
        """Ours go first, because `$(NAME)` is filled in only from an earlier variable."""
        env, by_job = container.get("env", []), {each.name for each in self._merged.spec.trainer.env}
        ours: list[Json] = [
            {"name": name, "valueFrom": value} if value is _RANK else {"name": name, "value": str(value)}
            for name, value in zip(names, values, strict=True)
            if name not in by_job
        ]
        for each in ours:
            if (old := named(env, each["name"])) and old != each:
                self._merged.warnings.append(f"the value that {each['name']} had in {container['name']} is replaced")
        container["env"] = ours + [each for each in env if not named(ours, each["name"])]

    def _mount(self, job: Json, volume: Json, path: str) -> None:
        container = container_of(job)
        if named(pod_spec(job).get("volumes", []), volume["name"]) or named(
            container.get("volumeMounts", []), path, "mountPath"
        ):
            self._merged.warnings.append(
                f"in job {job['name']}, the volume {volume['name']} replaces what was at {path}"
            )
        put_entries(pod_spec(job), "volumes", [volume])
        put_entries(container, "volumeMounts", [{"name": volume["name"], "mountPath": path}], "mountPath")


def _items(*items: tuple[str, str, int]) -> list[Json]:
    return [{"key": key, "path": path, "mode": mode} for key, path, mode in items]


def _cpus(container: Json) -> int:
    resources = container.get("resources", {})
    amounts = [parse_quantity(resources.get(key, {}).get("cpu", "0")) for key in ("requests", "limits")]
    return max(1, math.ceil(amounts[0] or amounts[1]))
