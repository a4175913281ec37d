"""The extension exists on Linux alone. Elsewhere the package does nothing."""

import sys

from setuptools import Extension, setup

native = Extension(
    "profcol_otel._native",
    ["native/module.c", "native/process_context.c"],
    depends=["native/process_context.h"],
    extra_link_args=["-Wl,-z,now"],
)
setup(ext_modules=[native] if sys.platform == "linux" else [])
