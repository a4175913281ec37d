// Package spanlabels puts the active span into the goroutine's pprof labels, where profilers read it.
package spanlabels

import (
	"context"
	"encoding/hex"
	"runtime/pprof"
	"unsafe"

	"go.opentelemetry.io/otel/trace"
)

// Only these two tell which labels a goroutine has. The runtime keeps them for packages such as this one.

//go:linkname goroutineLabels runtime/pprof.runtime_getProfLabel
func goroutineLabels() unsafe.Pointer

//go:linkname setGoroutineLabels runtime/pprof.runtime_setProfLabel
func setGoroutineLabels(unsafe.Pointer)

// Wrap gives a provider whose spans label the goroutine that starts them, until it ends them.
func Wrap(inner trace.TracerProvider) trace.TracerProvider {
	return provider{inner}
}

type provider struct{ trace.TracerProvider }

func (p provider) Tracer(name string, options ...trace.TracerOption) trace.Tracer {
	return tracer{p.TracerProvider.Tracer(name, options...)}
}

type tracer struct{ trace.Tracer }

func (t tracer) Start(parent context.Context, name string, options ...trace.SpanStartOption) (context.Context, trace.Span) {
	ctx, inner := t.Tracer.Start(parent, name, options...)
	ids := inner.SpanContext()
	if !ids.IsValid() || ids.IsRemote() {
		return ctx, inner
	}
	traceID, spanID := ids.TraceID(), ids.SpanID()
	// Allocations are most of the cost, so the labels' text lies in the span.
	labelled := &span{Span: inner, before: goroutineLabels()}
	hex.Encode(labelled.digits[:32], traceID[:])
	hex.Encode(labelled.digits[32:], spanID[:])
	text := unsafe.String(&labelled.digits[0], len(labelled.digits))
	ctx = pprof.WithLabels(ctx, pprof.Labels("span_id", text[32:], "trace_id", text[:32]))
	pprof.SetGoroutineLabels(ctx)
	labelled.own = goroutineLabels()
	return trace.ContextWithSpan(ctx, labelled), labelled
}

type span struct {
	trace.Span
	before, own unsafe.Pointer
	digits      [48]byte
}

// A goroutine that ends the span of another keeps its own labels.
func (s *span) End(options ...trace.SpanEndOption) {
	s.Span.End(options...)
	if goroutineLabels() == s.own {
		setGoroutineLabels(s.before)
	}
}

func (s *span) TracerProvider() trace.TracerProvider {
	return provider{s.Span.TracerProvider()}
}
