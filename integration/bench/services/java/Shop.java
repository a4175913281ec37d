package shop;

import java.nio.charset.StandardCharsets;
import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.util.Comparator;
import java.util.HexFormat;
import java.util.List;
import java.util.stream.IntStream;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.web.bind.annotation.GetMapping;
import org.springframework.web.bind.annotation.PathVariable;
import org.springframework.web.bind.annotation.RestController;

/** A service that prices, sorts and signs the items of an order. */
@SpringBootApplication
@RestController
public class Shop {
  record Item(String name, long cents) {}

  record Order(List<Item> items, String signature) {}

  static Item price(int order, int position) {
    String name = "item " + (order * 31 + position) % 977;
    return new Item(name.replaceAll("\\s+", "-"), Math.floorMod(name.hashCode(), 10_000));
  }

  @GetMapping("/orders/{order}")
  Order order(@PathVariable("order") int order) throws NoSuchAlgorithmException {
    List<Item> items =
        IntStream.range(0, 200)
            .mapToObj(position -> price(order, position))
            .sorted(Comparator.comparingLong(Item::cents))
            .toList();
    byte[] text = items.toString().getBytes(StandardCharsets.UTF_8);
    return new Order(items, HexFormat.of().formatHex(MessageDigest.getInstance("SHA-256").digest(text)));
  }

  public static void main(String[] arguments) {
    SpringApplication.run(Shop.class, arguments);
  }
}
