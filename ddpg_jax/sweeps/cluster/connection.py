"""Finding the other processes through `jax.distributed`, and linking each to the first.

Members never communicate, so JAX's runtime is needed only to meet and to start the devices. When
the first process dies it aborts the others before they can save, even with
`jax_enable_recoverability`. So the sweep talks over links of its own.
"""

import ipaddress
import os
import secrets
import signal
import socket
import sys
from multiprocessing import connection
from typing import Any

import jax

from ddpg_jax.backends import jax_internals, signals
from ddpg_jax.backends.devices import available_devices
from ddpg_jax.config.fields import whole_number
from ddpg_jax.errors import InputError
from ddpg_jax.sweeps.cluster.messaging import Link, ProcessGroup

_KEY = "ddpg_jax/leader"
_WAIT_SECONDS = 300
_LOOPBACK = "127.0.0.1"
# A machine that has gone down closes no connection. The kernel gives up on it after 30 s.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 30_000}
_process_group: ProcessGroup | None = None


def connect(
    coordinator: str | None = None, processes: int | None = None, process_id: int | None = None
) -> int:
    """Joins the other processes of a job, so that `sweep` shares its members among them all.

    Call it before JAX computes anything. Without arguments it finds a Slurm step or a TPU pod by
    itself, and does nothing anywhere else.

    Args:
        coordinator: `HOST:PORT`, at which process 0 is to listen.
        processes: How many there are. 1 keeps this one alone, whatever job it is in.
        process_id: This one's number, from 0.

    Returns:
        This process's number.
    """
    global _process_group
    if _process_group or jax.distributed.is_initialized():
        return process_group().rank
    given = coordinator, processes, process_id
    settings = _detected_settings() if given == (None, None, None) else _settings_from(*given)
    if not settings:
        return 0
    host, _, port = (address := settings["coordinator_address"]).rpartition(":")
    if not settings["process_id"]:
        _check_is_free(host, int(port))
        waiting = f"Waiting up to {_WAIT_SECONDS} s for {settings['num_processes']} processes"
        print(f"{waiting} at {address}.", file=sys.stderr)
    # The first would take over SIGTERM, and the second would listen on every interface.
    jax.config.update("jax_enable_preemption_service", False)
    jax.config.update("jax_cpu_collectives_implementation", None)
    try:
        # Python's handlers would not run until JAX had finished waiting.
        with signals.handling(signal.SIG_DFL, signal.SIGINT, signal.SIGTERM):
            jax.distributed.initialize(
                **settings,
                cluster_detection_method="deactivate",
                coordinator_bind_address=address if _is_loopback(host) else None,
                initialization_timeout=_WAIT_SECONDS,
            )
    except RuntimeError as error:
        hint = "Call `connect` first of all: even `import gymnax` starts JAX."
        raise InputError(f"Cannot join the other processes: {error} {hint}") from None
    _process_group = _open_links()
    try:
        available_devices()  # Back ends tell each other of their devices as they start.
    finally:
        jax.distributed.shutdown()
    return _process_group.rank


def process_group() -> ProcessGroup:
    """Returns the processes that `connect`, or the user's `jax.distributed.initialize`, joined."""
    global _process_group
    if _process_group is None and jax.distributed.is_initialized():
        _process_group = _open_links()
    return _process_group or ProcessGroup()


def _settings_from(
    coordinator: str | None, processes: Any, process_id: int | None
) -> dict[str, Any] | None:
    """Checks `connect`'s arguments. Returns JAX's settings, or None for a lone process."""
    if processes is not None and whole_number("processes", processes, 1, 2**16) == 1:
        return None
    if None in (coordinator, processes, process_id):
        raise InputError("coordinator, processes and process_id go together: give all three.")
    host, _, port = str(coordinator).rpartition(":")
    if not host or ":" in host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise InputError(f"coordinator must be HOST:PORT, as in node1:7000; got {coordinator!r}.")
    return {
        "coordinator_address": f"{_LOOPBACK if host == 'localhost' else host}:{port}",
        "num_processes": processes,
        "process_id": whole_number("process_id", process_id, 0, processes - 1),
    }


def _detected_settings() -> dict[str, Any] | None:
    """Detects a Slurm step or a TPU pod. Returns JAX's settings, or None for a lone process."""
    job, variables = jax_internals.detected_cluster(), os.environ
    # An interactive shell is a step of one task, in a job that may have many.
    if not job or job.get_process_count() == 1 or variables.get("SLURM_STEP_NUM_TASKS") == "1":
        return None
    address = job.get_coordinator_address(_WAIT_SECONDS, variables.get("JAX_COORDINATOR_PORT"))
    count, nodes = job.get_process_count(), variables.get("SLURM_STEP_NUM_NODES")
    if nodes == "1":
        address = f"{_LOOPBACK}:{address.rpartition(':')[2]}"
    # JAX would give each task one GPU. A task that is alone on its node, or bound, takes all.
    is_bound = (
        "SLURM_GPUS_PER_TASK" in variables
        or "gpu" in variables.get("SLURM_TRES_PER_TASK", "")
        or "," not in variables.get("CUDA_VISIBLE_DEVICES", ",")
    )
    takes_all = is_bound or nodes == str(count) or "JAX_LOCAL_DEVICE_IDS" in variables
    return {
        "coordinator_address": address,
        "num_processes": count,
        "process_id": job.get_process_id(),
        "local_device_ids": None if takes_all else job.get_local_process_id(),
    }


def _open_links() -> ProcessGroup:
    """Opens an authenticated connection between process 0 and each of the others."""
    state = jax_internals.distributed_state()
    rank, size = state.process_id, state.num_processes
    host = state.coordinator_address.rpartition(":")[0]
    if rank:
        port, secret = state.client.blocking_key_value_get(_KEY, 1000 * _WAIT_SECONDS).split()
        try:
            leader = connection.Client((host, int(port)), authkey=secret.encode())
        except OSError as error:
            raise InputError(
                f"Cannot reach process 0 at {host}:{port}, a port that its system chose: "
                f"{error.strerror}. No firewall may stand between the machines."
            ) from None
        leader.send_bytes(str(rank).encode())
        return ProcessGroup(rank, size, {0: _link(leader, 0)})
    links, secret = dict[int, Link](), secrets.token_hex()
    where = host if _is_loopback(host) else ""
    with connection.Listener((where, 0), backlog=size, authkey=secret.encode()) as listener:
        state.client.key_value_set(_KEY, f"{listener.address[1]} {secret}")
        while len(links) < size - 1:
            peer = int((follower := listener.accept()).recv_bytes())
            links[peer] = _link(follower, peer)
    return ProcessGroup(0, size, dict(sorted(links.items())))


def _link(opened: connection.Connection, peer: int) -> Link:
    with socket.fromfd(opened.fileno(), socket.AF_INET, socket.SOCK_STREAM) as same:
        same.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        same.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name in _KEEPALIVE.keys() & vars(socket).keys():
            same.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])
    # A simulator's forked worker would otherwise keep the link open when this process dies.
    os.register_at_fork(after_in_child=opened.close)
    return Link(opened, peer)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _check_is_free(host: str, port: int) -> None:
    """Refuses a port that is in use, on which JAX would crash."""
    try:
        socket.create_server((host if _is_loopback(host) else "", port)).close()
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise InputError(f"The coordinator cannot listen on port {port}: {cause}.") from None
