package spanlabels

import (
	"context"
	"runtime/pprof"
	"testing"

	sdk "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"
)

var plain = sdk.NewTracerProvider(sdk.WithBatcher(tracetest.NewNoopExporter()))

func TestLabelsAreTheIdsInHex(t *testing.T) {
	ctx, span := Wrap(plain).Tracer("test").Start(context.Background(), "span")
	defer span.End()
	ids := span.SpanContext()
	for key, expected := range map[string]string{"trace_id": ids.TraceID().String(), "span_id": ids.SpanID().String()} {
		if value, _ := pprof.Label(ctx, key); value != expected {
			t.Errorf("%s is %q and not %q", key, value, expected)
		}
	}
}

func TestEndingRestoresOnlyAGoroutineThatIsInTheSpan(t *testing.T) {
	tracer := Wrap(plain).Tracer("test")
	_, other := tracer.Start(context.Background(), "other")
	ctx, _ := tracer.Start(context.Background(), "outer")
	ofOuter := goroutineLabels()
	inner, _ := tracer.Start(ctx, "inner")
	trace.SpanFromContext(inner).End()
	other.End()
	if ofOuter == nil || goroutineLabels() != ofOuter {
		t.Error("the goroutine is not in the outer span")
	}
}

func benchmark(b *testing.B, provider trace.TracerProvider) {
	tracer := provider.Tracer("test")
	for i := 0; i < b.N; i++ {
		_, span := tracer.Start(context.Background(), "span")
		span.End()
	}
}

func BenchmarkPlain(b *testing.B) { benchmark(b, plain) }

func BenchmarkPublish(b *testing.B) { benchmark(b, Wrap(plain)) }
