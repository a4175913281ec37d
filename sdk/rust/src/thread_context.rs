//! One record for each thread, which a reader sees only while that thread is interrupted.
#![allow(unsafe_code)]

use std::arch::{asm, global_asm};
use std::cell::UnsafeCell;
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};
use std::sync::{Arc, Once};

use opentelemetry::Context;
use opentelemetry::context::{ContextObserver, GlobalContextObserver};
use opentelemetry::trace::{SpanContext, TraceContextExt};

// Stable Rust cannot give a thread-local variable a name.
global_asm!(
    ".pushsection .tbss.otel_thread_ctx_v1,\"awT\",@nobits",
    ".globl otel_thread_ctx_v1",
    ".type otel_thread_ctx_v1, @tls_object",
    ".size otel_thread_ctx_v1, 8",
    ".balign 8",
    "otel_thread_ctx_v1: .zero 8",
    ".popsection",
);

#[repr(C)]
struct Record {
    trace_id: [u8; 16],
    span_id: [u8; 8],
    valid: u8,
    trace_flags: u8,
    attribute_bytes: u16,
}

thread_local! {
    /// It has no destructor, so it lasts as long as the pointer to it.
    static RECORD: UnsafeCell<Record> =
        const { UnsafeCell::new(Record { trace_id: [0; 16], span_id: [0; 8], valid: 0, trace_flags: 0, attribute_bytes: 0 }) };
}

fn pointer_variable() -> *mut *mut Record {
    let address;
    // SAFETY: this is the TLS descriptor sequence, in the exact form that linkers rewrite.
    unsafe {
        #[cfg(target_arch = "aarch64")]
        asm!(
            "adrp x0, :tlsdesc:otel_thread_ctx_v1",
            "ldr x1, [x0, :tlsdesc_lo12:otel_thread_ctx_v1]",
            "add x0, x0, :tlsdesc_lo12:otel_thread_ctx_v1",
            ".tlsdesccall otel_thread_ctx_v1",
            "blr x1",
            "mrs x1, tpidr_el0",
            "add x0, x0, x1",
            out("x0") address,
            clobber_abi("C")
        );
        #[cfg(target_arch = "x86_64")]
        asm!(
            "leaq otel_thread_ctx_v1@tlsdesc(%rip), %rax",
            "call *otel_thread_ctx_v1@tlscall(%rax)",
            "addq %fs:0, %rax",
            out("rax") address,
            clobber_abi("C"),
            options(att_syntax)
        );
    }
    address
}

fn publish(span: Option<&SpanContext>) {
    let record = RECORD.with(UnsafeCell::get);
    // SAFETY: both are this thread's own, and no reference to either exists.
    unsafe {
        (&raw mut (*record).valid).write_volatile(0);
        let Some(span) = span else { return };
        compiler_fence(SeqCst);
        ((*record).trace_id, (*record).span_id) = (span.trace_id().to_bytes(), span.span_id().to_bytes());
        (*record).trace_flags = span.trace_flags().to_u8();
        pointer_variable().write_volatile(record);
        compiler_fence(SeqCst);
        (&raw mut (*record).valid).write_volatile(1);
    }
}

struct Observer;

impl ContextObserver for Observer {
    fn on_context_enter(&self, _: &Context, to: &Context) {
        // A remote parent's span runs in another process.
        publish(Some(to.span().span_context()).filter(|span| span.is_valid() && !span.is_remote()));
    }

    fn on_context_exit(&self, from: &Context, to: &Context) {
        self.on_context_enter(from, to);
    }
}

extern "C" fn forget_the_parents_span() {
    publish(None);
}

pub(crate) fn observe() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        GlobalContextObserver::set(Arc::new(Observer));
        // SAFETY: the handler writes one thread-local byte, which is safe after a fork.
        unsafe { libc::pthread_atfork(None, None, Some(forget_the_parents_span)) };
    });
}
