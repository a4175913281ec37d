// Keeps the thread's record equal to the span in the SDK's `AsyncLocalStorage`.
const { AsyncLocalStorage, createHook } = require("node:async_hooks");

const SPAN_KEY = Symbol.for("OpenTelemetry Context Key SPAN");
const VALID = 24;
const TRACE_FLAGS = 25;

const digit = (text, at) => {
  const code = text.charCodeAt(at);
  return (code & 15) + 9 * (code >> 6);
};

function install() {
  const record = new Uint8Array(require("./build/Release/record.node"));
  const { run } = AsyncLocalStorage.prototype;
  const outerStores = [];
  let storage;
  let activeStore;
  let written;

  function write(text, start, bytes) {
    for (let at = 0; at < bytes; at++) record[start + at] = (digit(text, 2 * at) << 4) | digit(text, 2 * at + 1);
  }

  function publish(store) {
    if (store === activeStore) return;
    activeStore = store;
    const active = store?.getValue?.(SPAN_KEY);
    const span = active?.spanContext();
    record[VALID] = 0;
    // A remote parent's span runs in another process, and a timer can keep the context of one that has ended.
    if (!span || span.isRemote || active.ended) return;
    if (span !== written) {
      write(span.traceId, 0, 16);
      write(span.spanId, 16, 8);
      record[TRACE_FLAGS] = span.traceFlags;
      written = span;
    }
    record[VALID] = 1;
  }

  const switches = createHook({
    before() {
      outerStores.push(activeStore);
      publish(storage.getStore());
    },
    after: () => publish(outerStores.pop()),
  });

  // The SDK's storage is the one that is given a context with a span. So any copy of the API will do.
  const holdsSpan = (store) => typeof store?.deleteValue === "function" && store.getValue?.(SPAN_KEY);

  AsyncLocalStorage.prototype.run = function (store, ...rest) {
    if (this !== storage) {
      if (storage || !holdsSpan(store)) return run.call(this, store, ...rest);
      storage = this;
      switches.enable();
    }
    const outer = activeStore;
    publish(store);
    try {
      return run.call(this, store, ...rest);
    } finally {
      publish(outer);
    }
  };
}

if (process.platform === "linux") install();
