// Package spanlabels puts the active span into the goroutine's pprof labels, where profilers read it.
package spanlabels

import (
	"context"
	"encoding/hex"
	"runtime/pprof"

	"go.opentelemetry.io/otel/trace"
)

// Enter labels this goroutine with the span of ctx. Defer the function that it returns, which restores the
// labels of ctx. Pass the returned context on, so that an inner span restores this one.
func Enter(ctx context.Context) (context.Context, func()) {
	span := trace.SpanContextFromContext(ctx)
	if !span.IsValid() {
		return ctx, func() {}
	}
	traceID, spanID := span.TraceID(), span.SpanID()
	var digits [48]byte
	hex.Encode(digits[:32], traceID[:])
	hex.Encode(digits[32:], spanID[:])
	ids := string(digits[:])
	labelled := pprof.WithLabels(ctx, pprof.Labels("span_id", ids[32:], "trace_id", ids[:32]))
	pprof.SetGoroutineLabels(labelled)
	return labelled, func() { pprof.SetGoroutineLabels(ctx) }
}
