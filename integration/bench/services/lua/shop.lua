-- Renders an order, as the services in the other languages do.
local json = require("cjson")

local function items_of(order)
  local items = {}
  for number = 1, 60 do
    items[number] = { name = "item " .. number * order % 61, price = number * 7 % 13 }
  end
  return items
end

local function by_name(first, second)
  return first.name < second.name
end

local items = json.decode(json.encode(items_of(tonumber(ngx.var.uri:match("%d+")))))
table.sort(items, by_name)
for index, item in ipairs(items) do
  items[index] = "<li>" .. ngx.re.gsub(item.name, "[<&]", "?", "jo") .. "</li>"
end
ngx.say(items)
