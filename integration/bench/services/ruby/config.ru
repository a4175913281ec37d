# frozen_string_literal: true

require 'json'
require 'sinatra/base'

# Renders an order, as the services in the other languages do.
class Shop < Sinatra::Base
  def items_of(order)
    Array.new(60) { |number| { name: "item #{number * order % 61}", price: number * 7 % 13 } }
  end

  get '/orders/:id' do
    items = JSON.parse(JSON.generate(items_of(params[:id].to_i))).sort_by { |item| item['name'] }
    erb '<% items.each do |item| %><li><%= Rack::Utils.escape_html(item["name"]) %></li><% end %>', locals: { items: }
  end
end

run Shop
