package profcol;

import io.opentelemetry.api.trace.SpanContext;
import java.io.IOException;
import java.io.InputStream;
import java.lang.invoke.VarHandle;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;

/** The record of OpenTelemetry's thread context, for one thread. */
final class ThreadRecord {
    private static final int VALID = 24;
    private static final int TRACE_FLAGS = 25;

    // The record belongs to a thread of the kernel, which a virtual thread leaves without notice.
    private final ByteBuffer bytes =
            Thread.currentThread().getClass().getName().endsWith("VirtualThread") ? null : ofThisThread();
    private SpanContext active;
    private SpanContext written;

    private static native ByteBuffer ofThisThread();

    @SuppressWarnings("restricted")
    static void loadLibrary() throws IOException {
        Path directory = Files.createTempDirectory("profcol");
        Path library = directory.resolve("libprofcol_otel.so");
        try (InputStream packed = ThreadRecord.class.getResourceAsStream("libprofcol_otel.so")) {
            Files.copy(packed, library);
            System.load(library.toString());
        } finally {
            Files.deleteIfExists(library);
            Files.delete(directory);
        }
    }

    private static long number(String digits, int start) {
        long number = 0;
        for (int at = start; at < start + 16; at++) {
            char digit = digits.charAt(at);
            number = number << 4 | (digit & 15) + 9 * (digit >> 6);
        }
        return number;
    }

    void publish(SpanContext span) {
        if (bytes == null || span == active) {
            return;
        }
        active = span;
        bytes.put(VALID, (byte) 0);
        VarHandle.storeStoreFence();
        // A remote parent's span runs in another process.
        if (!span.isValid() || span.isRemote()) {
            return;
        }
        if (span != written) {
            bytes.putLong(0, number(span.getTraceId(), 0)).putLong(8, number(span.getTraceId(), 16));
            bytes.putLong(16, number(span.getSpanId(), 0)).put(TRACE_FLAGS, span.getTraceFlags().asByte());
            written = span;
            VarHandle.storeStoreFence();
        }
        bytes.put(VALID, (byte) 1);
    }
}
