// Prints the nanoseconds of starting, entering and ending a span with one `await`, once the code is compiled.
if (process.argv[2] === "publish") require("profcol-otel");
const { trace } = require("@opentelemetry/api");
const { NodeSDK } = require("@opentelemetry/sdk-node");

const SPANS = 200000;
const traceExporter = { export: (_, done) => done({ code: 0 }), shutdown: async () => {} };
new NodeSDK({ traceExporter, autoDetectResources: false }).start();
const tracer = trace.getTracer("cost");

async function time() {
  const start = performance.now();
  for (let turn = 0; turn < SPANS; turn++) await tracer.startActiveSpan("span", async (span) => span.end());
  return ((performance.now() - start) * 1e6) / SPANS;
}

time().then(time).then(console.log);
