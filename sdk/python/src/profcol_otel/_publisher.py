"""Tells the extension whenever the SDK attaches or detaches a context."""

from __future__ import annotations

import logging
import os
import sys
import threading
from typing import Any

from opentelemetry import context, trace

from . import _native, _payload

_installing = threading.Lock()
_this_thread = threading.local()
_is_installed = False


def _publish_span(current: context.Context) -> None:
    record = None
    if current:
        # Each of its properties would be a call.
        trace_id, span_id, is_remote, flags = trace.get_current_span(current).get_span_context()[:4]
        # A remote parent's span runs in another process.
        if 0 < trace_id < 1 << 128 and 0 < span_id < 1 << 64 and not is_remote:
            record = (trace_id << 72 | span_id << 8 | flags).to_bytes(25, "big")
    _native.set_span(record)


def _publish_resource() -> None:
    resource = getattr(trace.get_tracer_provider(), "resource", None)
    try:
        _native.publish_process(_payload.encode(resource.attributes if resource else {}))
    except OSError as error:
        logging.getLogger(__name__).warning("cannot publish the process context: %s", error)


def _watch_greenlets() -> None:
    """Greenlets swap contexts without entering them."""
    greenlet = sys.modules.get("greenlet")
    if greenlet is None or getattr(_this_thread, "watches_greenlets", False):
        return
    _this_thread.watches_greenlets = True

    def on_switch(event: str, greenlets: object) -> None:
        _native.refresh()
        if earlier is not None:
            earlier(event, greenlets)

    earlier = greenlet.settrace(on_switch)


def _start_anew_in_child() -> None:
    global _installing
    _installing = threading.Lock()
    _native.set_span(None)
    _publish_resource()


def _wrap_runtime_context() -> None:
    # The API looks this object's methods up at each call, so it can be wrapped at any time.
    runtime: Any = context._RUNTIME_CONTEXT
    attach, detach, get_current = runtime.attach, runtime.detach, runtime.get_current

    def attach_and_publish(new: context.Context) -> object:
        token = attach(new)
        _publish_span(new)
        return token

    def detach_and_publish(token: object) -> None:
        detach(token)
        _publish_span(get_current())

    runtime.attach, runtime.detach = attach_and_publish, detach_and_publish


def install() -> None:
    global _is_installed
    with _installing:
        if not _is_installed:
            _native.start(_watch_greenlets)
            _wrap_runtime_context()
            os.register_at_fork(after_in_child=_start_anew_in_child)
            _is_installed = True
        _publish_resource()
    _publish_span(context.get_current())
