import io.opentelemetry.api.trace.Span;
import io.opentelemetry.api.trace.Tracer;
import io.opentelemetry.context.Scope;
import io.opentelemetry.sdk.trace.SdkTracerProvider;
import io.opentelemetry.sdk.trace.export.BatchSpanProcessor;
import io.opentelemetry.sdk.trace.export.SpanExporter;

/** Prints the nanoseconds of starting, entering and ending a span, once the code is compiled. */
@SuppressWarnings("try")
public final class SpanCost {
    private static final int SPANS = 5_000_000;

    private SpanCost() {}

    static double time(Tracer tracer) {
        long start = System.nanoTime();
        for (int turn = 0; turn < SPANS; turn++) {
            Span span = tracer.spanBuilder("span").startSpan();
            try (Scope scope = span.makeCurrent()) {
                span.end();
            }
        }
        return (System.nanoTime() - start) / (double) SPANS;
    }

    public static void main(String[] arguments) {
        if (arguments[0].equals("publish")) {
            profcol.SpanPublisher.install();
        }
        BatchSpanProcessor processor = BatchSpanProcessor.builder(SpanExporter.composite()).build();
        Tracer tracer = SdkTracerProvider.builder().addSpanProcessor(processor).build().get("cost");
        time(tracer);
        System.out.println(time(tracer));
    }
}
