package spanlabels

import (
	"context"
	"runtime/pprof"
	"testing"

	sdk "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
)

var tracer = sdk.NewTracerProvider(sdk.WithBatcher(tracetest.NewNoopExporter())).Tracer("test")

func TestLabelsAreTheIdsInHex(t *testing.T) {
	ctx, span := tracer.Start(context.Background(), "span")
	ctx, leave := Enter(ctx)
	defer leave()
	ids := span.SpanContext()
	for key, expected := range map[string]string{"trace_id": ids.TraceID().String(), "span_id": ids.SpanID().String()} {
		if value, _ := pprof.Label(ctx, key); value != expected {
			t.Errorf("%s is %q and not %q", key, value, expected)
		}
	}
}

func BenchmarkPlain(b *testing.B) {
	for i := 0; i < b.N; i++ {
		_, span := tracer.Start(context.Background(), "span")
		span.End()
	}
}

func BenchmarkPublish(b *testing.B) {
	for i := 0; i < b.N; i++ {
		ctx, span := tracer.Start(context.Background(), "span")
		_, leave := Enter(ctx)
		leave()
		span.End()
	}
}
