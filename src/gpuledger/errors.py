"""The errors that gpuledger raises on purpose. A dependency's errors are translated into these at the boundary."""


class GpuledgerError(Exception):
    """The base of every error below. Its text is one line, written for the user."""


class InputError(GpuledgerError):
    """A file, option or name is wrong. Trying again does not help."""


class ClusterError(GpuledgerError):
    """The cluster could not be read. Trying again may help."""


class NoClusterError(ClusterError):
    """There is no kubeconfig, and this is not a pod."""
