"""clang and lld, from the ziglang wheel, behind a build cache."""

from bevel.toolchain.build import INCLUDE_FOLDER, Unit, build_library

__all__ = ["INCLUDE_FOLDER", "Unit", "build_library"]
