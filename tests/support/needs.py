"""Skips a test, with the reason, where this machine lacks what it needs."""

import functools
import os
import sys
import tempfile
from pathlib import Path

import pytest

IS_LINUX, IS_WINDOWS = sys.platform == "linux", sys.platform == "win32"
__tracebackhide__ = True  # So that a skip is reported where it was asked for.


def require(is_present, what):
    """For a tool. It fails under .ci/run, which has to install them all."""
    if not is_present and IS_LINUX and os.environ.get("BEVEL_REQUIRE_TOOLS"):
        pytest.fail(f"this needs {what}")
    _skip_unless(is_present, what)


def require_linux(what):
    _skip_unless(IS_LINUX, f"Linux, for {what}")


def require_posix(what):
    _skip_unless(not IS_WINDOWS, f"{what}, which Windows lacks")


def require_links():
    _skip_unless(can_link(), "symbolic links, which Windows allows in Developer Mode")


def require_hub(repository, *names):
    """Returns the folder with those files. Even CI may be cut off from the Hub."""
    import huggingface_hub

    try:
        paths = [Path(huggingface_hub.hf_hub_download(repository, name)) for name in names]
    except Exception as error:  # The Hub's errors and its HTTP client's share no base.
        _skip_unless(False, f"{repository} from the Hugging Face Hub ({type(error).__name__})")
    return paths[0].parents[names[0].count("/")]


def needs_linux(what):
    return pytest.mark.skipif(not IS_LINUX, reason=f"this needs Linux, for {what}")


def needs_posix(what):
    return pytest.mark.skipif(IS_WINDOWS, reason=f"this needs {what}, which Windows lacks")


needs_litert_s_linux_bytes = pytest.mark.skipif(
    IS_WINDOWS, reason="here LiteRT's build for Windows gives other bytes than its build for Linux"
)


def _skip_unless(is_present, what):
    if not is_present:
        pytest.skip(f"this needs {what}", allow_module_level=True)


@functools.cache
def can_link():
    with tempfile.TemporaryDirectory() as folder:
        try:
            Path(folder, "link").symlink_to("target")
        except OSError:
            return False
        return Path(folder, "link").is_symlink()  # Wine reports success, and makes none.
