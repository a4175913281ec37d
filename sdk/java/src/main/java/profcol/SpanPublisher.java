package profcol;

import io.opentelemetry.api.trace.Span;
import io.opentelemetry.api.trace.SpanContext;
import io.opentelemetry.context.Context;
import io.opentelemetry.context.ContextStorage;
import io.opentelemetry.context.Scope;
import java.io.IOException;
import java.util.logging.Level;
import java.util.logging.Logger;

/** Publishes the active span, so that an eBPF profiler can link its samples to it. */
public final class SpanPublisher implements ContextStorage {
    private static final ThreadLocal<ThreadRecord> RECORDS = ThreadLocal.withInitial(ThreadRecord::new);
    private static boolean isInstalled;

    private final ContextStorage inner;

    private SpanPublisher(ContextStorage inner) {
        this.inner = inner;
    }

    /** Call it before anything uses a context. It does nothing on systems other than Linux. */
    public static synchronized void install() {
        if (isInstalled || !System.getProperty("os.name").equals("Linux")) {
            return;
        }
        isInstalled = true;
        try {
            ThreadRecord.loadLibrary();
            ContextStorage.addWrapper(SpanPublisher::new);
        } catch (IOException | UnsatisfiedLinkError error) {
            Logger.getLogger("profcol").log(Level.WARNING, "cannot publish the active span", error);
        }
    }

    @Override
    public Scope attach(Context context) {
        Scope scope = inner.attach(context);
        publish(context == null ? inner.current() : context);
        return () -> {
            scope.close();
            // The storage ignores a scope that is closed twice or out of turn, so it is asked what holds.
            publish(inner.current());
        };
    }

    private static void publish(Context context) {
        Span span = context == null ? Span.getInvalid() : Span.fromContext(context);
        // A task can keep the context of a span that has ended.
        boolean hasEnded = span.getSpanContext().isSampled() && !span.isRecording();
        RECORDS.get().publish(hasEnded ? SpanContext.getInvalid() : span.getSpanContext());
    }

    @Override
    public Context current() {
        return inner.current();
    }

    @Override
    public Context root() {
        return inner.root();
    }
}
