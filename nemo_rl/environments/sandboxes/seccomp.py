"""A seccomp filter for bubblewrap. It denies the system calls that hold memory outside a process's address space."""

import errno
import platform
import struct

_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_DENIED = {  # The numbers on each of the architectures above.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "mq_open": (240, 180),
    "io_uring_setup": (425, 425),
    # In a user namespace of its own, a program could mount a tmpfs of any size.
    "mount": (165, 40),
    "fsopen": (430, 430),
}
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_ALLOW, _DENY = 0x7FFF0000, 0x00050000 | errno.ENOSYS
_X32 = 0x40000000
"""The first number of x86-64's second set of system calls."""


def program() -> bytes | None:
    """Return the filter in classic BPF, or None on a processor whose system calls are not listed here."""
    if (machine := platform.machine()) not in _ARCHITECTURES:
        return None
    column = list(_ARCHITECTURES).index(machine)
    # An instruction is its code, how many to skip if true, how many to skip if false, and its operand.
    deny = (_RETURN, 0, 0, _DENY)
    steps = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _ARCHITECTURES[machine]), deny]
    steps += [(_LOAD, 0, 0, 0), (_IF_AT_LEAST, 0, 1, _X32), deny]
    for numbers in _DENIED.values():
        steps += [(_IF_EQUAL, 0, 1, numbers[column]), deny]
    return b"".join(struct.pack("HBBI", *step) for step in [*steps, (_RETURN, 0, 0, _ALLOW)])
