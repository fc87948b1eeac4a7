"""Every error that Bevel raises on purpose. Each message gives the cause and the remedy."""


class BevelError(Exception):
    """The base of all Bevel errors."""


class ModelError(BevelError):
    """The model cannot be read, or is not a valid model."""


class UnsupportedError(ModelError):
    """The model is valid, but uses something that Bevel does not handle."""


class InputError(BevelError):
    """An input or an argument is not what the model or the call expects."""


class ArtifactError(BevelError):
    """The artifact is damaged, too new, cannot be written, or does not suit this machine."""


class OutOfMemoryError(BevelError):
    """The job needs more memory than there is."""


class CompileError(BevelError):
    """The toolchain could not build the generated code."""


class DeviceError(BevelError):
    """The device cannot be reached, or cannot run the model."""

    samples: tuple[float, ...] = ()  # In seconds: those that a measurement had already taken.
    kernel: str | None = None  # The one that was running, if that is known.
    nodes: tuple[str, ...] = ()  # That kernel's source nodes.


class DeviceCrashed(DeviceError):
    """The process that ran the model on a device died."""

    signal: int | None = None
    out_of_memory: bool = False  # Whether there is evidence that it was killed for memory.


class DeviceTimeout(DeviceError):
    """The device did not answer in time."""


class DeviceDisconnected(DeviceError):
    """The link to the device was cut, or garbled what went through it."""
