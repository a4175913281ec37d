// A service that prices, sorts and signs the items of an order.
const { createHash } = require("node:crypto");
const express = require("express");

function hashOf(text) {
  let hash = 0;
  for (const letter of text) hash = (hash * 31 + letter.charCodeAt(0)) >>> 0;
  return hash;
}

function price(order, position) {
  const name = `item ${(order * 31 + position) % 977}`;
  return { name: name.replace(/\s+/g, "-"), cents: hashOf(name) % 10000 };
}

async function load(order) {
  return Array.from({ length: 200 }, (_, position) => price(order, position));
}

const shop = express();
shop.get("/orders/:order", async function order(request, response) {
  const items = (await load(Number(request.params.order))).sort((a, b) => a.cents - b.cents);
  const text = items.map((item) => item.name).join();
  response.json({ items, signature: createHash("sha256").update(text).digest("hex") });
});
shop.listen(8080, "127.0.0.1");
// `--cpu-prof` writes its file only on an orderly exit.
process.on("SIGTERM", () => process.exit());
