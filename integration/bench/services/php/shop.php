<?php

// Renders an order, as the services in the other languages do.
require 'Slim/autoload.php';
require 'Twig/autoload.php';

function items_of(int $order): array
{
    return array_map(fn ($number) => ['name' => 'item ' . $number * $order % 61, 'price' => $number * 7 % 13], range(0, 59));
}

// Slim 3 is older than this PHP.
error_reporting(E_ALL & ~E_DEPRECATED);
$shop = new Slim\App();
$shop->get('/orders/{id}', function ($request, $response, array $path) {
    $items = json_decode(json_encode(items_of((int) $path['id'])), true);
    usort($items, fn ($first, $second) => strcmp($first['name'], $second['name']));
    $pages = new Twig\Loader\ArrayLoader(['order' => '{% for item in items %}<li>{{ item.name }}</li>{% endfor %}']);
    return $response->write((new Twig\Environment($pages))->render('order', ['items' => $items]));
});
$shop->run();
