"""Publishes the active OpenTelemetry span and the process's resource, so that a profiler can link to them."""

import sys

__all__ = ["install"]


def install() -> None:
    """Call it after setting the tracer provider. A second call publishes that provider's resource anew.

    It does nothing on systems other than Linux.
    """
    if sys.platform == "linux":
        from . import _publisher

        _publisher.install()
